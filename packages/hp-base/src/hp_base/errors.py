"""The two kinds of error that hp raises on purpose, and the line of an error that a message quotes."""


class InputError(ValueError):
    """The input is bad, and a command exits with 2. The message gives the place, the cause and the fix."""


class TrainingError(RuntimeError):
    """Training cannot go on, and a command exits with 1. The run's checkpoints are intact."""


def first_line(error: BaseException, *, named: bool = False) -> str:
    """Return the first line of an error's message, after the error's type if `named`."""
    line, kind = str(error).strip().partition("\n")[0], type(error).__name__
    return f"{kind}: {line}" if named and line else line or kind


def ran_out_of_memory(error: BaseException) -> bool:
    """Return whether the error is a lack of memory. Only its words tell, for torch on a CPU or an NPU."""
    words = ("out of memory", "can't allocate memory", "not enough memory")
    named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return named or any(word in str(error).lower() for word in words)
