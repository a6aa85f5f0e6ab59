"""Follows the advice in an error, as a user who pastes it into a shell does."""

import shlex

import pytest
from loading import write

from hp_data import DataConfig, DataError, read_records


def first_record(row, folder, suffix=".jsonl", *, to_learn=True, **settings):
    return next(read_records(write(folder / f"d{suffix}", [row]), DataConfig(**settings), to_learn=to_learn))


def contents(record):
    return [turn.content for turn in record.messages]


def followed(row, folder, suffix=".jsonl", *, cause, **settings):
    """Return the record that each line of the error's advice on `data.columns` gives."""
    with pytest.raises(DataError, match=cause) as caught:
        first_record(row, folder, suffix, **settings)
    lines = [
        line.partition(", set ")[2] for line in str(caught.value).splitlines() if ", set data.col" in line
    ]
    advice = [
        dict(word.removeprefix("data.columns.").split("=", 1) for word in shlex.split(line)) for line in lines
    ]
    return [first_record(row, folder, suffix, **settings, columns=columns) for columns in advice]
