"""Seeds and digests that depend on content alone, and never on a rank or on the order of work."""

import hashlib
import json


def seed_of(*parts: object, size: int = 7) -> int:
    """Return a seed of `size` bytes for these parts. Stored runs depend on its values."""
    return int.from_bytes(hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=size).digest())


def digest(value: object) -> str:
    """Return a short digest of JSON values. Stored runs depend on it too."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
