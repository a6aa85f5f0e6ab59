"""C++ kernels for a CPU, compiled on first use. Each caller also has a fallback in plain torch."""

import contextlib
import ctypes
import errno
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from hp_base import cache_root, private_cache
from hp_mesh._compat import record_function_fast

_HEADERS = [Path(__file__).with_name(name) for name in ("hp_vectors.h", "hp_team.h")]
_FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-strict-aliasing", "-fopenmp", "-fPIC", "-shared")
# Unlike machines may share one cache, so -march=native will not do.
_VECTOR_FLAGS = {
    "AVX2": ("-mavx2", "-mfma"),
    "AVX512": ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"),
}

Argument = torch.Tensor | int | float | tuple[int, ...] | None  # A tuple goes as an array of int64_t.
Recorder = Callable[["Kernels", str, tuple[Argument, ...]], int]
_RECORDER: ContextVar[Recorder | None] = ContextVar("kernel recorder", default=None)


class Kernels:
    """The `extern "C"` functions of one file, which may include "hp_vectors.h" and "hp_team.h"."""

    def __init__(self, source: Path) -> None:
        self._source, self._building = source, threading.Lock()
        self._opened: ctypes.CDLL | str | None = None

    @property
    def fault(self) -> str | None:
        """The reason why they cannot be called, or None. The first use builds them if need be."""
        return self._library if isinstance(self._library, str) else None

    def __call__(self, name: str, *arguments: Argument) -> int:
        """Call one. A tensor goes as its address, None as null, an int as int64_t and a float as double."""
        if recorder := _RECORDER.get():
            return recorder(self, name, arguments)
        function = self.function(name)
        with record_function_fast(f"hp::{name}"):
            result: int = function(*map(_for_c, arguments))
        return result

    def function(self, name: str) -> Any:
        """Return one of them, as ctypes has it."""
        if isinstance(self._library, str):
            raise RuntimeError(self._library)
        return getattr(self._library, name)

    @staticmethod
    @contextlib.contextmanager
    def redirected(recorder: Recorder | None) -> Iterator[None]:
        """Hand this thread's calls of any kernel to `recorder` for a while, or with None run them again."""
        token = _RECORDER.set(recorder)
        try:
            yield
        finally:
            _RECORDER.reset(token)

    @property
    def _library(self) -> ctypes.CDLL | str:
        if self._opened is None:
            with self._building:
                self._opened = self._opened or self._open()
        return self._opened

    def _open(self) -> ctypes.CDLL | str:
        if sys.platform != "linux":
            return "they are built on Linux only"
        flags = (*_FLAGS, *_VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), ()))
        made_of = (
            self._source.read_bytes(),
            *(header.read_bytes() for header in _HEADERS),
            flags,
            platform.machine(),
            platform.libc_ver(),
        )
        digest = hashlib.sha256(repr(made_of).encode()).hexdigest()[:16]
        try:
            built = cache_root() / "kernels" / f"{self._source.stem}-{digest}.so"
            return _load(built) or _build(self._source, flags, built) or ctypes.CDLL(str(built))
        except (OSError, RuntimeError) as error:  # the latter, if there is no home
            if isinstance(error, OSError) and error.errno == errno.ENOMEM:
                raise MemoryError(f"no memory is left to build {self._source.name}") from error
            return f"{error}; point HP_CACHE at a folder that can hold programs"


def _for_c(argument: Argument) -> object:
    if isinstance(argument, tuple):
        return (ctypes.c_int64 * len(argument))(*argument)
    if isinstance(argument, torch.Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, float):
        return ctypes.c_double(argument)
    return None if argument is None else ctypes.c_int64(argument)


def _load(built: Path) -> ctypes.CDLL | None:
    """Load a cached library if it is intact. Each ends in its digest, since a damaged one would crash."""
    content = built.read_bytes() if built.is_file() else b""
    # Another machine's may need a runtime that this one lacks.
    with contextlib.suppress(OSError):
        if content[-32:] == hashlib.sha256(content[:-32]).digest():
            return ctypes.CDLL(str(built))
    return None


def _build(source: Path, flags: tuple[str, ...], built: Path) -> str | None:
    """Compile the library, and return what went wrong, if anything."""
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "c++", "clang++"]
    compiler = next(filter(None, map(shutil.which, names)), None)
    if compiler is None:
        return f"there is no {names[0]}; install one, or name a C++ compiler in CXX"
    private_cache(built.parent.name)
    # Several ranks may build at once, and none may load half a file.
    with tempfile.TemporaryDirectory(dir=built.parent) as scratch:
        fresh = Path(scratch, built.name)
        command = [compiler, *flags, f"-I{_HEADERS[0].parent}", str(source), "-o", str(fresh)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            # Unlike a fault, this is not remembered, so a later use tries again.
            if "out of memory" in done.stderr or "memory exhausted" in done.stderr:
                raise MemoryError(f"{compiler} ran out of memory while it built {source.name}")
            lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
            return f"{compiler} fails: {next((line for line in lines if 'error' in line), lines[0])}"
        content = fresh.read_bytes()
        fresh.write_bytes(content + hashlib.sha256(content).digest())
        fresh.replace(built)
    return None
