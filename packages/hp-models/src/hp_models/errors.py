"""This package's error, and helpers for the errors of other libraries."""

from hp_base import InputError, first_line, ran_out_of_memory


class ModelError(InputError):
    """The model cannot be trained exactly as asked. The message gives the cause and the fix."""


def model_fault(error: Exception) -> str:
    """Return `first_line(error)`, or raise the error if memory ran out, which says nothing of a model."""
    if ran_out_of_memory(error):
        raise error
    return first_line(error)
