"""The exceptions that this package raises on purpose. Each message gives the cause and the fix."""

from hp_base import InputError


class SamplingError(InputError):
    """An argument or a prompt is impossible, or the model's logits are not finite."""


class ScoringError(InputError):
    """A scoring function does not load, has raised, or has returned something other than scores."""


class ServerError(Exception):
    """A request has no usable reply. `said` is the server's own message, and `status` is 0 without one."""

    def __init__(self, message: str, status: int = 0, said: str = "") -> None:
        super().__init__(message)
        self.status, self.said = status, said
