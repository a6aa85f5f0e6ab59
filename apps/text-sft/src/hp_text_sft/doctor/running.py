"""Each check runs in a process of its own, so that a crash or a hang on the GPU ends only that one."""

import importlib.util
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from hp_base import without_secrets
from hp_mesh import choose_device

# Every fallback to a slower path says so in its warning.
_FALLBACK = re.compile(r"(?:.*[wW]arning: )?(.*which is (?:exact but )?slower.*)")
_LAST_LINES, _MOST_AT_ONCE = 60, 6


class Check(NamedTuple):
    name: str
    run: Callable[[Path], str]  # It gets an empty folder. It raises, or returns a remark.
    needs: tuple[str, ...] = ()  # modules
    gpus: int = 0
    alone: bool = False  # whether it measures, and so needs the machine to itself
    most_seconds: int = 600


class Outcome(NamedTuple):
    name: str
    status: str  # passed, slow, FAILED or not run
    remark: str
    seconds: float = 0.0
    output: str = ""
    fallbacks: tuple[str, ...] = ()


def run_all(checks: Sequence[Check]) -> list[Outcome]:
    """Print each outcome as it comes, and return them in the checks' order."""
    multiprocessing.set_forkserver_preload([f"{__package__}.preload", "hp_trainer.run.train"])
    found = {}
    # huggingface_hub reads the variable when it is imported, so the processes must start with it.
    offline = patch.dict(os.environ, HF_HUB_OFFLINE="1")
    with offline, tempfile.TemporaryDirectory(prefix="hp-doctor-") as scratch:
        # Most of a check's time goes to compiling, so those that measure nothing run side by side.
        for alone, at_once in ((False, min(torch.get_num_threads(), _MOST_AT_ONCE)), (True, 1)):
            for outcome in _outcomes([one for one in checks if one.alone == alone], Path(scratch), at_once):
                print(f"{outcome.name}: {outcome.status}; {outcome.remark}", flush=True)
                found[outcome.name] = outcome
    return [found[check.name] for check in checks]


def _outcomes(waiting: list[Check], scratch: Path, at_once: int) -> Iterator[Outcome]:
    running = list[_Child]()
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                if lack := _lack(check := waiting.pop(0)):
                    yield Outcome(check.name, "not run", lack)
                else:
                    running.append(_Child(check, scratch / check.name))
            wait([child.process.sentinel for child in running], 1 if running else 0)
            for child in [child for child in running if child.is_late or not child.process.is_alive()]:
                running.remove(child)
                yield child.outcome()
    finally:
        for child in running:
            child.end()


def _lack(check: Check) -> str | None:
    if missing := [name for name in check.needs if importlib.util.find_spec(name) is None]:
        return f"{missing[0]} is not installed"
    return f"it needs {check.gpus} GPUs" if torch.cuda.device_count() < check.gpus else None


class _Child:
    def __init__(self, check: Check, folder: Path) -> None:
        self._check, self._folder = check, folder
        folder.mkdir()
        (folder / "log").touch()
        threads = torch.get_num_threads() if check.alone else 1
        # Importing peft may ask for CUDA, after which a forked process cannot use it.
        context: Any = multiprocessing.get_context(
            "forkserver" if choose_device().traits.is_host else "spawn"
        )
        self.process = context.Process(target=_in_child, args=(check, folder, threads))
        self.process.start()
        self._began = time.monotonic()

    @property
    def is_late(self) -> bool:
        return time.monotonic() - self._began > self._check.most_seconds

    def end(self) -> None:
        """End the ranks that it started too."""
        assert self.process.pid
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()

    def outcome(self) -> Outcome:
        hangs, seconds = self.process.is_alive(), time.monotonic() - self._began
        self.end()
        lines = without_secrets((self._folder / "log").read_text("utf-8", "replace")).splitlines()
        fallbacks = tuple(found[1].strip() for line in lines if (found := _FALLBACK.match(line)))
        if hangs:
            status, remark = "FAILED", f"it did not end in {self._check.most_seconds} s"
        elif code := self.process.exitcode:
            status, remark = "FAILED", f"{lines[-1] if lines else 'it crashed'} (status {code})"
        else:
            status, remark = "slow" if fallbacks else "passed", (self._folder / "remark").read_text("utf-8")
        return Outcome(self._check.name, status, remark, seconds, "\n".join(lines[-_LAST_LINES:]), fallbacks)


def _in_child(check: Check, folder: Path, threads: int) -> None:
    os.setsid()
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1), os.dup2(log, 2)
    # The tiny models must not push the user's out of the cache.
    os.environ["HP_CACHE"] = str(folder.parent / "cache")
    torch.set_num_threads(threads)
    try:
        (folder / "remark").write_text(check.run(folder), "utf-8")
    except BaseException:
        sys.stdout.flush()
        traceback.print_exc()
        sys.exit(1)
