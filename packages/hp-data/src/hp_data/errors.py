"""The errors that hp-data raises."""

from hp_data.schema.records import Origin


class DataError(ValueError):
    """The data cannot be trained on as it is. The message gives the place, the cause and the fix."""


class RecordError(DataError):
    """One record is bad, so `on_error=skip` can pass over it. Whoever catches the error adds the place."""


def bad_record(origin: Origin, problem: str) -> DataError:
    """Return the error for a RecordError's message at a known place."""
    return DataError(f"{origin}: {problem}\n(data.on_error=skip passes over such records, and lists them.)")
