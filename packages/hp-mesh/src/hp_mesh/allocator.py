"""Settings of glibc's allocator under which a CPU step reuses the memory of freed tensors."""

import ctypes
import functools
import os
import platform
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

# The keys are the names of glibc's tunables, and the values are mallopt's numbers for them.
_PARAMETERS = {"mxfast": 1, "trim_threshold": -1, "top_pad": -2, "mmap_threshold": -3, "mmap_max": -4}
# The slivers that aligning cuts off would wait in the fast bins, and keep freed tensors from merging.
_REUSING = {"mmap_max": 0, "trim_threshold": -1, "mxfast": 0}
_DEFAULTS = {"mmap_max": 65536, "trim_threshold": 128 << 10, "mxfast": 128}
# By default glibc raises both thresholds as large blocks are freed, up to these. The first mallopt ends
# that for good, and thresholds that stayed low would make every later tensor fault its pages in.
_FULLY_RAISED = {"mmap_threshold": 32 << 20, "trim_threshold": 64 << 20}

_lock = threading.Lock()
_holders = 0


def keep_freed_memory() -> None:
    """Make glibc reuse freed memory for the rest of the process. A CPU step otherwise faults it in anew."""
    _add_holders(1)


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Do what `keep_freed_memory` does, until the outermost of these blocks ends.

    The allocator then has the settings that the environment asked for, or else glibc's defaults with
    its two self-adjusting thresholds fixed at their upper ends. Without glibc, this does nothing.
    """
    _add_holders(1)
    try:
        yield
    finally:
        _add_holders(-1)


def release_freed_memory() -> None:
    """Give the freed memory that glibc has kept back to the system, once a phase of the work ends."""
    if libc := _glibc():
        libc.malloc_trim(0)


def _add_holders(count: int) -> None:
    global _holders
    with _lock:
        before, _holders = _holders, _holders + count
        if not (before and _holders) and (libc := _glibc()):
            for name, value in (_REUSING if _holders else _original_settings(os.environ)).items():
                libc.mallopt(_PARAMETERS[name], value)


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _original_settings(environment: Mapping[str, str]) -> dict[str, int]:
    tunables = dict(item.partition("=")[::2] for item in environment.get("GLIBC_TUNABLES", "").split(":"))
    asked = {}
    for name in _PARAMETERS:
        text = tunables.get(f"glibc.malloc.{name}") or environment.get(f"MALLOC_{name.upper()}_", "")
        with suppress(ValueError):
            asked[name] = min(int(text, 0), 2**31 - 1)  # mallopt takes a C int
    # Asking for any of the others has turned the self-adjustment off from the start.
    self_adjusting = asked.keys() <= {"mxfast"}
    return _DEFAULTS | (_FULLY_RAISED if self_adjusting else {}) | asked
