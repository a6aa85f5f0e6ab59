"""The exceptions that this package raises on purpose. Each message gives the cause and the fix."""

from hp_base import InputError


class SamplingError(InputError):
    """An argument or a prompt is impossible, or the model's logits are not finite."""


class ScoringError(InputError):
    """A scoring function does not load, has raised, or has returned something other than scores."""
