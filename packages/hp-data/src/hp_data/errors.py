"""The errors that hp-data raises."""

from collections.abc import Iterator
from contextlib import contextmanager

from hp_base import InputError, first_line, printable
from hp_data.schema.records import Origin

_LINE_LENGTH = 1000


class DataError(InputError):
    """The data cannot be trained on as it is. The message gives the place, the cause and the fix."""

    def __str__(self) -> str:
        # Messages quote the data, which may hold anything, at any length.
        lines = printable(super().__str__()).split("\n")
        return "\n".join(line if len(line) <= _LINE_LENGTH else f"{line[:_LINE_LENGTH]}..." for line in lines)


class RecordError(DataError):
    """One record is bad, so `on_error=skip` can pass over it. Whoever catches the error adds the place."""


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
