"""The exceptions that this package raises on purpose. Each message gives the cause and the fix."""


class SamplingError(ValueError):
    """An argument or a prompt is impossible, or the model's logits are not finite."""


class ScoringError(ValueError):
    """A scoring function does not load, has raised, or has returned something other than scores."""
