"""A thread on each rank that ends the run when one stalls or fails, since the others would wait for ever."""

import ctypes
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from os import _exit  # `os._exit` raises SystemExit while a scoring function runs.

import torch

from hp_base import TrainingError, labelled
from hp_mesh import SECONDS_FOR_WRITING, MeshContext, World
from hp_trainer.errors import RESUMES, OtherRankFailed
from hp_trainer.runtime.board import Board
from hp_trainer.runtime.heartbeat import heartbeat
from hp_trainer.runtime.launcher import claim_failure

_POLL_SECONDS, _ANSWER_SECONDS, _DEEPEST = 0.5, 2.0, 12
_SECONDS_TO_INTERRUPT = 20
# A rank whose innermost frame is in one of these waits for another.
_WAITING = re.compile(r"torch.(distributed|_ops\.py|autograd|cuda)|hp_mesh|hp_parallel")


class _Interrupted(BaseException):
    """It is raised in the training thread. No `except Exception` on the way out can swallow it."""


class Watchdog:
    """A command's watchdog ends the process. A library's raises TrainingError in the training thread.

    That thread sees the exception only when it next runs Python, which a collective's timeout ensures.
    """

    def __init__(self, mesh: MeshContext, seconds: float, *, owns_process: bool) -> None:
        self._mesh, self._seconds, self._owns_process = mesh, seconds, owns_process
        self._due, self._done, self._error = 0.0, threading.Event(), list[TrainingError]()
        self._watched, self._board = threading.get_ident(), Board(mesh)
        # Unlike an asynchronous exception, a signal also wakes a thread that sleeps or waits for a file.
        on_main = threading.current_thread() is threading.main_thread()
        self._by_signal = on_main and sys.platform != "win32" and not owns_process

    def beat(self, *, writing: bool = False) -> None:
        """Say that the run has moved on. If it is about to be `writing` files, it gets more time."""
        self._due = time.monotonic() + max(self._seconds, SECONDS_FOR_WRITING if writing else 0)

    def await_user_code(self) -> None:
        """Let the user's code reach its own time limit first, which names it and leaves time to save."""
        self._due = max(self._due, time.monotonic() + self._seconds + _SECONDS_TO_INTERRUPT)

    def tell_failure(self) -> None:
        """Let the other ranks' watchdogs know that this rank has failed."""
        self._board.post("failed", "1")

    def watching_machines(self) -> AbstractContextManager[None]:
        """End a command whose machines lose each other, even where it may wait long for a disk."""
        if self._owns_process and World.current().local_size < self._mesh.size:
            return heartbeat(self._mesh, self._seconds / 2, self._end)
        return nullcontext()

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.beat()
        self._done.clear()
        before = signal.signal(signal.SIGUSR2, self._on_signal) if self._by_signal else None
        (thread := threading.Thread(target=self._watch, daemon=True)).start()
        try:
            yield
        except BaseException:
            if not self._error:
                raise
        finally:
            self._done.set()
            thread.join()
            if self._by_signal:
                signal.signal(signal.SIGUSR2, before or signal.SIG_DFL)
        if self._error:
            raise self._error[0]

    def _on_signal(self, *_: object) -> None:
        if self._error and not self._done.is_set():
            raise _Interrupted

    def _watch(self) -> None:
        while not self._done.wait(_POLL_SECONDS):
            heard = self._board.read(["stalled", "failed"]) or {}
            if time.monotonic() > self._due or "stalled" in heard:
                return self._end(TrainingError(self._describe_stall()))
            # A failure that all ranks share brings this one out by itself.
            if "failed" in heard and not self._done.wait(5):
                return self._end(OtherRankFailed(f"another rank has failed.\n{RESUMES}"))

    def _end(self, error: TrainingError) -> None:
        # A rank that waits in a collective may not get to raise for a long time, so it prints as well.
        if (self._owns_process or self._mesh.size > 1) and not isinstance(error, OtherRankFailed):
            with claim_failure(1) as first:
                if first:
                    print(labelled("error", str(error)), file=sys.stderr, flush=True)
        if self._owns_process:
            _exit(1)
        self._error.append(error)
        if self._by_signal:
            signal.pthread_kill(self._watched, signal.SIGUSR2)
        elif not self._done.is_set():
            thread = ctypes.c_ulong(self._watched)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Interrupted))

    def _describe_stall(self) -> str:
        """Exchange stacks with the other ranks, and name those that are not just waiting."""
        frames = traceback.extract_stack(sys._current_frames()[self._watched])[-_DEEPEST:]
        own, ranks, stack = self._mesh.rank, range(self._mesh.size), "".join(traceback.format_list(frames))
        is_waiting = bool(_WAITING.search(frames[-1].filename)) or self._device_is_busy()
        self._board.post(str(own), stack)
        if is_waiting:  # They share a key, since many ranks could not all read each other's in time.
            self._board.append("waiting", f"{own} ")
        self._board.post("stalled", "1")
        time.sleep(_ANSWER_SECONDS if len(ranks) > 1 else 0)
        posted = (self._board.read(["waiting"]) or {}).get("waiting", "")
        waiting = {*map(int, posted.split()), *([own] if is_waiting else [])}
        stalled = [rank for rank in ranks if rank not in waiting]
        shown = [str(rank) for rank in (stalled or ranks)[:4]]
        stacks = (self._board.read(shown) or {}) | {str(own): stack}
        what = f"rank {', '.join(map(str, stalled))} stalled" if stalled else "all ranks wait for each other"
        lines = [f"{what}: no progress in training.timeout_seconds={self._seconds:g}."]
        for rank in shown:
            lines.append(
                f"Rank {rank} is at:\n{stacks[rank].rstrip()}"
                if rank in stacks
                else f"Rank {rank} does not answer."
            )
        return "\n".join([*lines, RESUMES])

    def _device_is_busy(self) -> bool:
        """Behind a collective that waits on the GPU, a sound rank blocks at any launch or copy."""
        device = self._mesh.device
        with suppress(RuntimeError):
            return self._mesh.traits.pins_memory and not torch.cuda.default_stream(device).query()
        return False
