"""Turns the `data` of `evaluate` and `predict` into addresses: sources, records in memory, or questions."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from hp_base import InputError
from hp_data import looks_like_address, save_records
from hp_trainer.config.objects import stored_source
from hp_trainer.inference.target import Setting

_TAKES = "Give a file, a list of questions or of dicts, a DataFrame or a Dataset."


class GivenData(NamedTuple):
    """Where the records are, and the keys that they are to be read with."""

    addresses: list[str]
    settings: list[Setting]

    @classmethod
    def of(cls, data: Any) -> "GivenData":
        if _is_column(data):
            data = list(data)
        if isinstance(data, list | tuple) and not data:
            raise InputError("data holds no records.\nAdd some.")
        if isinstance(data, list | tuple) and any(map(_is_question, data)):
            rows = [_as_row(item, index) for index, item in enumerate(data)]
            # A question has none of the columns that the run's own data had.
            return cls([save_records(rows, "data")], [("data.columns", {})])
        if isinstance(data, str) and " " in data and not (looks_like_address(data) or os.sep in data):
            raise InputError(
                f"data is {data!r:.80}, which is no file.\nCheck the path, or put a question in a list."
            )
        stored = stored_source(data, "data", save_records)
        return cls([_address(one) for one in (stored if isinstance(stored, list) else [stored])], [])


def _is_column(data: Any) -> bool:
    """Return whether this is an iterator, a Series, an array, or a column of a `datasets.Dataset`."""
    return isinstance(data, Iterator) or getattr(data, "ndim", 0) == 1 or type(data).__name__ == "Column"


def _is_question(item: Any) -> bool:
    return not looks_like_address(item) if isinstance(item, str) else _is_turns(item)


def _is_turns(item: Any) -> bool:
    first = item[0] if isinstance(item, list) and item else None
    return isinstance(first, Mapping) and {"role", "content"} <= first.keys()


def _as_row(question: Any, index: int) -> Mapping[str, Any]:
    if _is_turns(question):
        return {"messages": question}
    if isinstance(question, Mapping):
        return question
    if not (isinstance(question, str) and question.strip()):
        raise InputError(
            f"data[{index}] is {question!r:.80}, among questions.\nWrite a question there, or leave it out."
        )
    return {"prompt": question}


def _address(source: Any) -> str:
    if isinstance(source, Mapping) and "source" not in source:
        raise InputError(
            "data is one dict.\nPut a record in a list. "
            'Set a key of the section data as in **{"data.columns.user": "text"}.'
        )
    address = source["source"] if isinstance(source, Mapping) else source
    if not (isinstance(address, str | os.PathLike) and address):
        raise InputError(f"data is {address!r:.80}.\n{_TAKES}")
    return str(os.fspath(address))
