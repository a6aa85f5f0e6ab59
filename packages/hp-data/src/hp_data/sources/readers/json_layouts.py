"""Finds the records in a JSON file that is one object: a wrapped list, splits, or a table from pandas."""

from collections.abc import Iterator
from typing import Any

from hp_data.errors import DataError, listed, setting
from hp_data.sources.rows import ReadOptions, Row
from hp_data.sources.selection import is_training, of_split

_WRAPPERS = ("data", "records", "examples", "instances", "rows", "items", "train")
_WHOLE_RECORDS = {"messages", "conversations", "conversation", "contents", "text"}


def rows_in(document: dict[str, Any], name: str, options: ReadOptions) -> Iterator[Row] | None:
    """Return the rows that an object holds, without their places, or None if it is itself a record."""
    if (records := _table(document, options)) is not None:
        return (Row(0, 0, record) for record in records)
    lists = {key: value for key, value in document.items() if _are_records(key, value, options)}
    own = _known(document.keys() - lists.keys(), options)
    if len(own) > 1 or own & _WHOLE_RECORDS:
        lists = {key: value for key, value in lists.items() if key in _WRAPPERS}
    if not lists:
        inside = [value for value in document.values() if isinstance(value, dict)]
        rows = rows_in(inside[0], name, options) if len(inside) == 1 and not own else None
        others = tuple(key for key, value in document.items() if not isinstance(value, dict))
        return rows and (row._replace(noted=row.noted + others) for row in rows)
    return _from_lists(document, lists, name, options)


def _from_lists(
    document: dict[str, Any], lists: dict[str, list[Any]], name: str, options: ReadOptions
) -> Iterator[Row]:
    keys = [key for key in lists if key.lower() not in options.ignored_columns]
    keys = [key for key in keys if _known(_columns(lists[key][0]), options)] or keys
    remark = ""
    if len(keys) > 1:
        if any(is_training(key) is None for key in keys):
            raise DataError(
                f"{name} holds several lists of records: {listed(keys)}.\n"
                f"Join them, or leave some out. To read {keys[0]} alone, set "
                + setting("ignore_columns", [*options.ignored_columns, *keys[1:]])
            )
        read = dict(zip(keys, of_split(keys, evaluation=options.evaluation), strict=True))
        if others := [key for key in keys if not read[key]]:
            remark = f"another split was left out: {listed(others)}"
        keys = [key for key in keys if read[key]]
    beside = {key: value for key, value in document.items() if key not in keys}
    shared = {k: v for k, v in beside.items() if k.lower() in options.shared_columns and k not in lists}
    noted = tuple(key for key in beside if key not in shared)
    for key in keys:
        for item in lists[key]:
            # A record's own column is judged as any other is, even if the wrapper has one of its name.
            names = tuple(n for n in noted if n not in item) if isinstance(item, dict) else noted
            yield Row(0, 0, shared | item if isinstance(item, dict) else item, noted=names, remark=remark)


def _table(document: dict[str, Any], options: ReadOptions) -> list[Any] | None:
    """Return the records of a table by columns or by keys, which is how pandas writes one."""
    values, known = list(document.values()), _known(document, options)
    if {"columns", "data"} <= document.keys() <= {"columns", "data", "index"}:
        names, rows = document["columns"], document["data"]
        is_grid = isinstance(names, list) and isinstance(rows, list)
        if is_grid and all(isinstance(row, list) and len(row) == len(names) for row in rows):
            return [dict(zip(map(str, names), row, strict=True)) for row in rows]
    if values and all(isinstance(value, dict) and value for value in values):
        inner = values[0].keys()
        numbered = all(key.isdigit() for key in inner) and not all(key.isdigit() for key in document)
        by_columns = not _known(inner, options) and (numbered or bool(known))
        if by_columns and all(value.keys() == inner for value in values):
            return [{column: cells[key] for column, cells in document.items()} for key in inner]
        is_wrapped = len(values) == 1 and (
            not _known(inner, options) or min(document) in options.shared_columns
        )
        if not known and not is_wrapped:
            return [{"key": key} | record for key, record in document.items()]
    if values and all(isinstance(value, list) and value for value in values):
        if not known and len(values) > 1 and all(_is_turn(value[0]) for value in values):
            return values if all(key[-1:].isdigit() for key in document) else None
        cells = [value[0] for value in values]
        is_table = len(set(map(len, values))) == 1 and not any(isinstance(cell, dict) for cell in cells)
        if is_table and any(isinstance(cell, str) or (known and isinstance(cell, list)) for cell in cells):
            return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return None


def _are_records(key: str, value: Any, options: ReadOptions) -> bool:
    if not isinstance(value, list) or not value:
        return False
    first = value[0]
    if isinstance(first, list):
        return bool(first) and _is_turn(first[0])
    if not isinstance(first, dict) or _is_turn(first):
        return False
    # A column of a single record may be a list of objects too, as its tools or its pairs of turns are.
    if key.lower() in options.shared_columns or key.lower() in ("functions", "candidates"):
        return bool(_columns(first) & _WHOLE_RECORDS - {"text"})
    return True


def _is_turn(item: Any) -> bool:
    keys = _columns(item)
    return keys >= {"from", "value"} or ("role" in keys and bool(keys & {"content", "parts", "tool_calls"}))


def _columns(item: Any) -> set[str]:
    return {key.strip().lower() for key in item} if isinstance(item, dict) else set()


def _known(names: Any, options: ReadOptions) -> set[str]:
    return {name.strip().lower() for name in names}.intersection(options.known_columns)
