"""Reads records that are in memory: a list of dicts, a `datasets.Dataset` or a pandas DataFrame.

Each record is converted to the values that a JSON Lines file would give. Neither datasets, pandas nor Pillow
is imported here: an object of theirs can exist only if the caller has imported them.
"""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
import torch

from hp_data.errors import DataError, RecordError
from hp_data.sources.limits import MAX_DEPTH, TOO_DEEP

_ROWS_AT_ONCE = 512
_WRITTEN_AS_TEXT = (date, time, timedelta, Decimal, Fraction, PurePath, UUID)
_ACCEPTED = "Give a list of dicts, a datasets.Dataset or a pandas DataFrame."
_FIXES: dict[type, str] = {str: 'Write {"text": ...} for text.', list: 'Write {"messages": [...]} for turns.'}


def memory_rows(records: Any, name: str) -> Iterator[dict[str, Any]]:
    """Yield each record as a plain row. `name` is what errors call the collection."""
    if _is_instance(records, "datasets", "Dataset"):
        return _dataset_rows(records, name)
    if _is_instance(records, "pandas", "DataFrame"):
        return _frame_rows(records, name)
    if _is_instance(records, "datasets", "DatasetDict", "IterableDatasetDict"):
        split = "train" if "train" in records else next(iter(records), "train")
        raise DataError(
            f"{name} is a dict of the splits {', '.join(map(str, records)) or '(none)'}.\n"
            f'Give one of them, as in dataset["{split}"].'
        )
    if _is_instance(records, "datasets", "IterableDataset"):
        raise DataError(
            f"{name} is an IterableDataset, which may never end.\n"
            "Load it without streaming, or give a part of it, as in list(dataset.take(10_000))."
        )
    if isinstance(records, Mapping):
        raise DataError(
            f"{name} is one dict.\n"
            "Put a single record in a list, and give a dict of columns to pandas.DataFrame."
        )
    if isinstance(records, str | bytes) or not isinstance(records, Iterable):
        raise DataError(f"{name} is of type {type(records).__name__}.\n{_ACCEPTED}")
    return _dict_rows(records, name)


def plain_row(record: Mapping[Any, Any], *, drop_nulls: bool = False) -> dict[str, Any]:
    """Convert a record's cells. One that cannot be converted becomes its error, raised only if it is used.

    `drop_nulls` removes the null keys of nested dicts, which Arrow adds to give a column one schema.
    """
    row: dict[str, Any] = {}
    for column, value in record.items():
        try:
            row[str(column)] = _plain(value, 1, drop_nulls)
        except RecordError as error:
            row[str(column)] = RecordError(f"the column {column} cannot be read: {error}")
    return row


def _dict_rows(records: Iterable[Any], name: str, *, drop_nulls: bool = False) -> Iterator[dict[str, Any]]:
    for index, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise DataError(
                f"{name}[{index}] is of type {type(record).__name__}, and a record must be a dict.\n"
                + _FIXES.get(type(record), _ACCEPTED)
            )
        yield plain_row(record, drop_nulls=drop_nulls)


def _dataset_rows(dataset: Any, name: str) -> Iterator[dict[str, Any]]:
    from hp_data.sources.readers.arrow_rows import rows_of

    form = dataset.format
    if form["type"] == "custom":
        # A transform makes the records, so the table underneath does not hold them.
        return _dict_rows(dataset, name, drop_nulls=True)
    # The Arrow format follows `select` and `shuffle`, and leaves images encoded.
    view = dataset.with_format("arrow", columns=None if form["output_all_columns"] else form["columns"])
    batches = (batch for table in view.iter(_ROWS_AT_ONCE) for batch in table.to_batches())
    return _dict_rows((row.value for row in rows_of(batches)), name)


def _frame_rows(frame: Any, name: str) -> Iterator[dict[str, Any]]:
    # A named index is a column that `set_index` has moved.
    columns = [
        (str(level), frame.index.get_level_values(at))
        for at, level in enumerate(frame.index.names)
        if level is not None and level not in frame.columns
    ]
    columns += [(str(column), values) for column, values in frame.items()]
    names = [column for column, _ in columns]
    if repeated := [column for column, count in Counter(names).items() if count > 1]:
        raise DataError(f"{name} has two columns named {repeated[0]!r}.\nRename or drop one.")
    # Reading column by column keeps each one's type; `iterrows` would turn ints into floats.
    cells = zip(*(_frame_cells(values) for _, values in columns), strict=True)
    return (plain_row(dict(zip(names, row, strict=True))) for row in cells)


def _frame_cells(column: Any) -> Iterable[Any]:
    if not _is_instance(column.dtype, "pandas", "ArrowDtype"):
        return list(column.array)
    import pyarrow as pa

    from hp_data.sources.readers.arrow_rows import rows_of

    return (row.value["cell"] for row in rows_of(pa.table({"cell": pa.array(column)}).to_batches()))


def _plain(value: Any, depth: int, drop_nulls: bool) -> Any:
    if value is None or type(value) in (str, int, bool, bytes):
        return value
    if depth > MAX_DEPTH:
        raise RecordError(TOO_DEEP)
    if isinstance(value, Mapping):
        items = {_key(key): _plain(item, depth + 1, drop_nulls) for key, item in value.items()}
        return {key: item for key, item in items.items() if item is not None} if drop_nulls else items
    if isinstance(value, list | tuple | range):
        return [_plain(item, depth + 1, drop_nulls) for item in value]
    if isinstance(value, np.ndarray) and value.dtype.kind in "mM":
        return _plain(list(value) if value.ndim else value[()], depth, drop_nulls)
    if isinstance(value, np.ndarray | torch.Tensor):
        # pandas holds a list that came from Arrow as an array of objects.
        return _plain(value.tolist(), depth, drop_nulls or isinstance(value, np.ndarray))
    return _plain_scalar(value)


def _plain_scalar(value: Any) -> Any:
    if isinstance(value, RecordError):
        raise value
    if isinstance(value, Enum):
        value = value.value
    elif isinstance(value, np.floating):
        # Going through text keeps a float32's 0.1 from becoming 0.10000000149.
        value = float(str(value))
    elif isinstance(value, np.datetime64 | np.timedelta64):
        # Python has no nanoseconds, so numpy would give those as a bare int.
        value = (value.astype(f"{value.dtype.kind}8[us]") if type(value.item()) is int else value).item()
    elif isinstance(value, np.generic):
        value = value.item()
    pandas = sys.modules.get("pandas")
    if value is None or (pandas and (value is pandas.NA or value is pandas.NaT)):
        return None
    if isinstance(value, float):
        return None if value != value else value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, _WRITTEN_AS_TEXT) or _is_instance(value, "pandas", "Period", "Interval"):
        return str(value)
    if isinstance(value, str | int | bytes) or _is_instance(value, "PIL.Image", "Image"):
        return value
    raise RecordError(
        f"it holds a value of type {type(value).__name__}.\nConvert it to text, a list or a dict."
    )


def _key(key: Any) -> str:
    """Return a nested dict's key as JSON writes it."""
    if key is None or isinstance(key, bool):
        return {None: "null", True: "true", False: "false"}[key]
    return str(key.value if isinstance(key, Enum) else key)


def _is_instance(value: Any, module: str, *classes: str) -> bool:
    # A folder named `datasets` in the working directory imports as a module without these classes.
    loaded = sys.modules.get(module)
    return any(isinstance(value, getattr(loaded, name, ())) for name in classes)
