"""Each case runs in a new interpreter, without torch, and asks glibc itself where a block went."""

import os
import platform
import subprocess
import sys

import pytest

from hp_mesh import allocator

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

PRELUDE = """
import ctypes, runpy, sys

globals().update(runpy.run_path(sys.argv[1]))
libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_size_t

def fate(megabytes):
    block = libc.malloc(megabytes << 20)
    on_heap = block < libc.sbrk(0)
    libc.free(ctypes.c_void_p(block))
    return "mapped" if not on_heap else "kept" if libc.sbrk(0) - block >= megabytes << 20 else "trimmed"
"""


def run(code, **variables):
    clean = {key: value for key, value in os.environ.items() if not key.startswith(("MALLOC_", "GLIBC_"))}
    command = [sys.executable, "-c", PRELUDE + code, allocator.__file__]
    return subprocess.check_output(command, env=clean | variables, text=True).split()


def test_memory_is_kept_until_the_outermost_block_ends():
    code = """
try:
    with reusing_freed_memory():
        with reusing_freed_memory():
            pass
        print(fate(100))
        raise KeyError
except KeyError:
    print(fate(200))
"""
    assert run(code) == ["kept", "mapped"]


def test_an_earlier_keep_freed_memory_stays():
    assert run("keep_freed_memory()\nwith reusing_freed_memory(): pass\nprint(fate(100))") == ["kept"]


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"MALLOC_MMAP_MAX_": "0"},
        {"MALLOC_MMAP_THRESHOLD_": "1048576"},
        {"GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x4000000"},
    ],
    ids=str,
)
def test_afterwards_blocks_go_where_they_would_have_gone(variables):
    # The first block raises the thresholds, where glibc still adjusts them.
    code = "fate(8)\nprint(fate(8), fate(100))"
    assert run(f"with reusing_freed_memory(): pass\n{code}", **variables) == run(code, **variables)
