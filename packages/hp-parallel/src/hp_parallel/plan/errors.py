class PlanError(ValueError):
    """A plan that cannot be applied. The module is as it was; the message gives the cause and the fix."""
