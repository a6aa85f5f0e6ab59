"""The two ways in which a command fails on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad input: exit status 2. The message gives the place, the cause and the fix."""


class TrainingError(RuntimeError):
    """A run that cannot go on: exit status 1. Its checkpoints are intact."""


def first_line(error: BaseException, *, named: bool = False) -> str:
    """Of its message, after its type if `named`. With no message, its type."""
    line, kind = str(error).strip().partition("\n")[0], type(error).__name__
    return f"{kind}: {line}" if named and line else line or kind


def ran_out_of_memory(error: BaseException) -> bool:
    said = str(error)
    return isinstance(error, MemoryError) or "out of memory" in said or "can't allocate memory" in said


RESUMES = "The same command resumes from the last checkpoint."
MEMORY_FIX = (
    "Lower training.micro_batch_tokens or data.max_seq_len, set model.activation_checkpointing=full, "
    "train fewer weights with lora.rank=16, or shard over more devices."
)


@contextmanager
def as_input_errors() -> Iterator[None]:
    """Give every package's refusals one type."""
    from hp_data import DataError
    from hp_mesh import MeshError
    from hp_models import ModelError

    try:
        yield
    except (DataError, MeshError, ModelError) as error:
        raise InputError(str(error)) from None
    except (RuntimeError, MemoryError) as error:
        if not ran_out_of_memory(error):
            raise
        raise TrainingError(f"out of memory ({first_line(error)[:200]}).\n{MEMORY_FIX}") from None
