"""Recognizes a table of texts and labels by its values, whatever its columns are called."""

import re
from collections.abc import Collection, Sequence
from itertools import islice
from statistics import fmean
from typing import Any

from hp_data.config import DataConfig
from hp_data.errors import DataError, PreferenceData
from hp_data.parsing.preferences import words_of
from hp_data.parsing.reading import source_rows
from hp_data.parsing.shapes import PROMPTS, RecordParser
from hp_data.parsing.unknown import SPEAKERS, UnknownShape
from hp_data.parsing.unused import is_bookkeeping
from hp_data.schema import Origin
from hp_data.sources.locate import locate

_ROWS_TRIED, _LONGEST_LABEL = 5000, 100
_LONGEST_TEXT = 1000  # in characters, on average. Longer ones that train as plain text are a corpus.
_LABELS = {"label", "class", "category", "intent", "sentiment"}
_FILING = {"category", "topic", "tag", "type", "kind", "genre"}  # bookkeeping that is worth predicting
_OF_A_TIME = {"date", "time", "timestamp"}
_OF_A_WRITER = {"employee", "customer", "client", "requester", "reporter", "sender", "author", "user", "name"}
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(?:[eE][-+]\d+)?|\d+([-/.:])\d+\1\d+[\d :.T+Z-]*")  # or a date
_CODE = re.compile(r"[A-Za-z#_./-]*\d[A-Za-z\d_./:-]*")  # as a ticket's


def label_columns(address: str, config: DataConfig, asked: Collection[str] = ()) -> list[tuple[str, str]]:
    """Return each pair of columns that could be a text and its label, in a table of no known shape.

    Numbers are labels only if they are among those `asked` for.
    """
    with locate(address, evaluation=False, old_rules=config.old_rules) as found:
        rows = [row.value for _, _, row in islice(source_rows(found, config), _ROWS_TRIED)]
    if not (rows := [row for row in rows if isinstance(row, dict)]):
        return []
    ignored = {name.strip().lower() for name in config.ignore_columns}
    columns = {
        name: [row[name] for row in rows if str(row.get(name, "")).strip() and row[name] is not None]
        for name in rows[0]
        if isinstance(name, str) and name.strip().lower() not in ignored
    }
    columns = {name: cells for name, cells in columns.items() if 2 * len(cells) > len(rows)}  # not remarks
    texts = [name for name, cells in columns.items() if not is_bookkeeping(name) and _are_texts(cells)]
    labels = [name for name, cells in columns.items() if _may_label(name) and _are_labels(cells, asked)]
    # A column that is named as the label is never passed over for another, even if it holds numbers.
    named = [name for name in columns if name not in texts and _LABELS.intersection(words_of(name))]
    labels = [name for name in labels if name in named or not named]
    labels = [name for name in labels if len(set(map(str, columns[name]))) > 1] or labels
    texts, labels = ([name for name in some if not _names_a_writer(name)] or some for some in (texts, labels))
    if not (texts and labels):
        return []
    is_short = fmean(len(str(cell)) for cell in columns[texts[0]]) <= _LONGEST_TEXT
    pairs = [(text, label) for text in texts for label in labels if text != label]
    return pairs if _has_no_other_shape(rows[0], config, is_short=is_short) else []


def _names_a_writer(name: str) -> bool:
    """Return whether a column says whose row it is, as "Customer name" and "Sent by" do."""
    words = set(words_of(name))
    return bool(words and words <= _OF_A_WRITER) or (
        "by" in words and bool(words & {"sent", "submitted", "reported", "raised"})
    )


def _has_no_other_shape(row: dict[str, Any], config: DataConfig, *, is_short: bool) -> bool:
    names = {str(name).strip().lower() for name in row}
    try:
        return RecordParser(config).parse(row, Origin(".")).text is not None and is_short
    except DataError as error:
        beside_text = "text" in names and names.isdisjoint((*PROMPTS, *SPEAKERS))
        return isinstance(error, UnknownShape) or (beside_text and not isinstance(error, PreferenceData))


def _may_label(name: str) -> bool:
    words = set(words_of(name))
    if name.strip().lower() in SPEAKERS or words & _OF_A_TIME:
        return False
    return not is_bookkeeping(name) or bool(words & _FILING) or "label" in words


def _are_texts(cells: Sequence[Any]) -> bool:
    worded = {cell for cell in cells if isinstance(cell, str) and any(map(str.isalpha, cell))}
    return 2 * sum(not (_CODE.fullmatch(cell) or _NUMBER.fullmatch(cell)) for cell in worded) > len(cells)


def _are_labels(cells: Sequence[Any], asked: Collection[str]) -> bool:
    if not cells or any(isinstance(cell, list | dict) for cell in cells):
        return False
    distinct = {str(cell).strip() for cell in cells}
    if any(_NUMBER.fullmatch(label) and label not in asked for label in distinct):
        return False
    return 2 * len(distinct) <= len(cells) and max(map(len, distinct)) <= _LONGEST_LABEL
