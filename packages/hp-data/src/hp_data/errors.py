class DataError(ValueError):
    """Data that cannot be trained on as it is. The message gives the place, the cause and the fix."""


class RecordError(DataError):
    """One record's fault, which `on_error=skip` passes over. Whoever catches it adds the place."""
