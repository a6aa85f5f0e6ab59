"""Seeds that depend on names, so that no random number depends on a rank or on the order of work."""

import hashlib


def seed_of(*parts: object, size: int = 7) -> int:
    """Return a seed of `size` bytes for these parts. Stored runs depend on its values."""
    return int.from_bytes(hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=size).digest())
