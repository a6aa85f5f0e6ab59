"""`--nproc`: local ranks through torch's launcher, with one message and one exit status between them."""

import logging
import math
import os
import signal
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from hp_base import labelled
from hp_trainer.errors import MEMORY_FIX, RESUMES
from hp_trainer.runtime.signals import LAUNCHER, handling

_FIRST_FAILURE, _DONE = "first_failure", "done_"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def launch(module: str, arguments: list[str], ranks: int) -> int:
    """Run `python -m module arguments` on so many local ranks, and return the job's exit status."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // ranks)))
    os.environ[LAUNCHER] = str(os.getpid())
    # The launcher would add its own account of a failure that a rank has explained.
    logging.disable(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="hp-launch-") as logs, ThreadPoolExecutor(1) as thread:
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            logs_specs=DefaultLogsSpecs(log_dir=logs),
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
        )
        # Off the main thread, torch leaves the signals to us; its own handler allows a save 30 seconds.
        supervisor = _Supervisor(Path(logs), ranks)
        with handling(supervisor.signals.append):
            running = thread.submit(elastic_launch(config, sys.executable), "-m", module, *arguments)
            while not wait([running], timeout=0.05).done:
                supervisor.poll()
        if supervisor.signals.count(signal.SIGINT) > 1:
            return 128 + signal.SIGINT
        for file in Path(logs).rglob(_FIRST_FAILURE):
            return int(file.read_text() or 1)
        statuses = [int(file.read_text() or 1) for file in Path(logs).rglob(f"{_DONE}*")]
        # torch's threads may abort a process while Python shuts down, when its work is complete.
        if len(statuses) == ranks:
            return max(statuses)
        try:
            running.result()
        except ChildFailedError as failed:
            rank, failure = min(
                failed.failures.items(), key=lambda item: item[1].pid != supervisor.first_lost
            )
            if failure.exitcode > 0:
                return failure.exitcode
            cause = f"rank {rank} was ended by {failure.signal_name()}.\n{RESUMES}"
            if -failure.exitcode == signal.SIGKILL:
                cause += f"\nIf the system ran out of memory: {MEMORY_FIX}"
            print(labelled("error", cause), file=sys.stderr)
            return 128 - failure.exitcode
        return max(statuses, default=0)


class _Supervisor:
    """It passes signals on to the ranks, and ends them all soon after one is lost."""

    def __init__(self, logs: Path, ranks: int) -> None:
        self.signals: list[int] = []
        self.first_lost: int | None = None
        self._logs, self._count, self._handed_on, self._end_at = logs, ranks, 0, math.inf
        self._ranks: list[psutil.Process] = []

    def poll(self) -> None:
        if len(self._ranks) < self._count:
            self._ranks = list({*self._ranks, *psutil.Process().children()})
            return
        new, self._handed_on = self.signals[self._handed_on :], len(self.signals)
        if self.signals.count(signal.SIGINT) > 1 or time.monotonic() > self._end_at:
            new = [signal.SIGKILL]
        for rank in self._ranks:
            with suppress(psutil.NoSuchProcess):
                for number in new:
                    rank.send_signal(number)
                if rank.status() != psutil.STATUS_ZOMBIE:
                    continue
            if self.first_lost is None and not any(self._logs.rglob(f"{_DONE}{rank.pid}")):
                self.first_lost, self._end_at = rank.pid, time.monotonic() + 1


def hand_over(status: int) -> int:
    """Leave a rank's exit status for hp's launcher and return 0, since torch's would kill the other ranks."""
    if LAUNCHER not in os.environ or not (attempt := _attempt()):
        return status
    (attempt / f"{_DONE}{os.getpid()}").write_text(str(status))
    return 0


def _attempt() -> Path | None:
    """Return torchrun's folder for this attempt, which all of a machine's ranks share."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    attempt = Path(error_file).parent.parent if error_file and error_file != os.devnull else None
    return attempt if attempt and attempt.is_dir() else None


@contextmanager
def claim_failure(status: int) -> Iterator[bool]:
    """Yield True on this machine's first rank to fail. The others wait until it has printed its error."""
    if (attempt := _attempt()) is None:
        yield True
        return
    from filelock import FileLock

    marker = attempt / _FIRST_FAILURE
    with FileLock(marker.with_suffix(".lock")):
        first = not marker.exists()
        if first:
            marker.write_text(str(status))
        yield first
