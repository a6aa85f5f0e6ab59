"""The error that this package raises for a request that cannot be met."""


class MeshError(ValueError):
    """A device, backend or layout that cannot be had. The message gives the cause and the fix."""
