class ModelError(ValueError):
    """A model that cannot be trained exactly as asked. The message gives the cause and the fix."""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
