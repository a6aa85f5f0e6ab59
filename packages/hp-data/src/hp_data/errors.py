"""The errors that hp-data raises, and the way in which messages show names and settings."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from hp_base import InputError, first_line, printable
from hp_data.schema import Origin

_LINE_LENGTH = 1000
_NAMES_SHOWN, _NAME_LENGTH = 12, 100
_PLAIN_NAME = re.compile(r"(?!(true|false|yes|no|on|off)$)[^\W\d][\w.]*", re.I)


class DataError(InputError):
    """The data cannot be trained on as it is. The message gives the place, the cause and the fix."""

    def __str__(self) -> str:
        # Messages quote the data, which may hold anything, at any length.
        lines = printable(super().__str__()).split("\n")
        return "\n".join(line if len(line) <= _LINE_LENGTH else f"{line[:_LINE_LENGTH]}..." for line in lines)


class RecordError(DataError):
    """One record is bad, so `on_error=skip` can pass over it. Whoever catches the error adds the place."""


class UnreadMedia(RecordError):
    """The record has media that this parser cannot hand to a media reader."""


class Unsettled(RecordError):
    """The file needs a decision from the user. The parser adds the place, and raises it past `on_error`."""

    def __init__(self, message: str, raised_as: type[DataError] = DataError) -> None:
        super().__init__(message)
        self.raised_as = raised_as


class PreferenceData(DataError):
    """The file holds preferences or labels, and was read for its answers alone."""


def bad_record(origin: Origin, problem: str) -> DataError:
    """Return the error for a RecordError's message at a known place."""
    skipping = "(If only some records are like this, data.on_error=skip passes over them, and lists them.)"
    return DataError(f"{origin}: {problem}\n{skipping}")


@contextmanager
def as_data_error(
    errors: type[Exception] | tuple[type[Exception], ...], what: str, fix: str
) -> Iterator[None]:
    """Turn these errors of a library or of the system into a DataError: "`what` (cause)." and the `fix`."""
    try:
        yield
    except errors as error:
        raise DataError(f"{what} ({first_line(error)}).\n{fix}") from None


def listed(names: Iterable[str]) -> str:
    """Return names for one line of a message: the first dozen, each cut short, and a count of the rest."""
    names = list(names)
    shown = ", ".join(one_line(name[:_NAME_LENGTH]) for name in names[:_NAMES_SHOWN]) or "(none)"
    return shown + (f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else "")


def one_line(name: str) -> str:
    """Return a file's or a column's name as it is shown, where a newline must not start a line."""
    return printable(name).replace("\n", "\\n")


def setting(key: str, value: str | list[str]) -> str:
    """Return `data.KEY=VALUE` as it is typed in a shell. On the command line, a value is YAML."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    # Column names that YAML would read as something else, such as `no` or `0`, need its quotes in a list.
    plain = isinstance(value, str) and not re.search(r"""^(["'\[]|null$|~$)|[\x00-\x1f]|: """, value)
    if key == "ignore_columns" and not _PLAIN_NAME.fullmatch(str(value)):
        plain = False
    text = str(value) if plain else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return f"data.{key}=" + (text if re.fullmatch(r"[-./\w]+", text) else shlex.quote(text))


def pair_setting(user: str, assistant: str) -> str:
    """Return the two settings that map a question and its answer."""
    return f"{setting('columns.user', user)} {setting('columns.assistant', assistant)}"
