"""Parses the columns of a record that is already tokenized."""

from typing import Any

from hp_data.errors import RecordError
from hp_data.parsing.fields import as_data

ID_COLUMNS = ("prompt_ids", "completion_ids")
_MAX_ID = 2**31 - 1
_IF_EMPTY = {
    "prompt_ids": "so no token predicts the first target.\nGive at least one, such as BOS.",
    "completion_ids": "so the record has no target.\nGive at least one token, or leave the record out.",
}


def parse_token_ids(value: Any, column: str) -> tuple[int, ...]:
    """Return the ids in one of `ID_COLUMNS`, which may stand in a string as JSON."""
    ids = as_data(value, column)
    if ids is None:
        raise RecordError(
            f"the record has token ids, and no {column}.\nGive both {' and '.join(ID_COLUMNS)}."
        )
    if not isinstance(ids, list):
        raise RecordError(f"{column} is of type {type(ids).__name__}.\nGive a list of token ids.")
    if not ids:
        raise RecordError(f"{column} is empty, {_IF_EMPTY[column]}")
    for index, token in enumerate(ids):
        if isinstance(token, list):
            raise RecordError(
                f"{column} has more than one dimension.\nGive one sequence a record, as in {column}[0]."
            )
        if type(token) is not int or not 0 <= token <= _MAX_ID:
            raise RecordError(
                f"{column}[{index}] is {token!r:.40}, which is not a token id.\n"
                "Give the tokenizer's ids as integers, without padding or labels such as -100."
            )
    return tuple(ids)
