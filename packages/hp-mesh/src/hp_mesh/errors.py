"""The error that this package raises for a request that cannot be met."""

from hp_base import InputError


class MeshError(InputError):
    """A device, backend or layout that cannot be had. The message gives the cause and the fix."""
