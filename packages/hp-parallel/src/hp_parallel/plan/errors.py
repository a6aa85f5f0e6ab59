"""The error that a plan raises."""


class PlanError(ValueError):
    """A plan cannot be applied. The module is as it was, and the message gives the cause and the fix."""
