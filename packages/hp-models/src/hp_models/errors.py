"""This package's error, and helpers for the errors of other libraries."""

import re

import torch

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory", re.IGNORECASE)


class ModelError(ValueError):
    """The model cannot be trained exactly as asked. The message gives the cause and the fix."""


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or its type if it has none."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def model_fault(error: Exception) -> str:
    """Return `first_line(error)`, or raise the error if memory ran out, which says nothing of a model."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error)):
        raise error
    return first_line(error)
