"""The two ways in which a command fails on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad input: exit status 2. The message gives the place, the cause and the fix."""


class TrainingError(RuntimeError):
    """A run that cannot go on: exit status 1. Its checkpoints are intact."""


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
