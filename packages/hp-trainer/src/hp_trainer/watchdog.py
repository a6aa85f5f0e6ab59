"""A thread on each rank that ends the run when one stalls or fails, since the others would wait for ever."""

import json
import os
import re
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from hp_mesh import MeshContext
from hp_trainer.errors import RESUMES
from hp_trainer.launch import claim_failure
from hp_trainer.output import labelled

_LEAST_FOR_WRITING = 1800  # seconds
_POLL_SECONDS, _ANSWER_SECONDS, _DEEPEST = 0.5, 2.0, 12
# A rank whose innermost frame is in one of these waits for another.
_WAITING = re.compile(r"torch.(distributed|_ops\.py|autograd|cuda)|hp_mesh|hp_parallel")


class Watchdog:
    def __init__(self, mesh: MeshContext, seconds: float) -> None:
        self._mesh, self._seconds, self._due, self._done = mesh, seconds, 0.0, threading.Event()
        self._watched, prefix = threading.get_ident(), mesh.on_first_rank(lambda: uuid.uuid4().hex)
        shared = dist.distributed_c10d._get_default_store() if mesh.size > 1 else None
        self._store = dist.PrefixStore(prefix, shared) if shared else None

    def beat(self, *, writing: bool = False) -> None:
        """Say that the run has moved on. If it is about to be `writing` files, it gets longer."""
        self._due = time.monotonic() + max(self._seconds, _LEAST_FOR_WRITING * writing)

    def tell_failure(self) -> None:
        self._tell("failed", "1")

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.beat()
        self._done.clear()
        (thread := threading.Thread(target=self._watch, daemon=True)).start()
        try:
            yield
        finally:
            self._done.set()
            thread.join()

    def _watch(self) -> None:
        while not self._done.wait(_POLL_SECONDS):
            if time.monotonic() > self._due or self._heard("stalled"):
                self._end_stalled()
            # A failure that all ranks share brings this one out by itself.
            if self._heard("failed") and not self._done.wait(5):
                os._exit(1)

    def _end_stalled(self) -> None:
        frames = traceback.extract_stack(sys._current_frames()[self._watched])[-_DEEPEST:]
        own = [bool(_WAITING.search(frames[-1].filename)), "".join(traceback.format_list(frames))]
        self._tell(f"rank {self._mesh.rank}", json.dumps(own))
        self._tell("stalled", "1")
        time.sleep(_ANSWER_SECONDS if self._store else 0)
        answers = {rank: json.loads(self._heard(f"rank {rank}") or "null") for rank in range(self._mesh.size)}
        answers[self._mesh.rank] = own
        stalled = [rank for rank, answer in answers.items() if not (answer and answer[0])]
        what = f"rank {', '.join(map(str, stalled))} stalled" if stalled else "all ranks wait for each other"
        lines = [f"{what}: no progress in training.timeout_seconds={self._seconds:g}."]
        for rank in (stalled or list(answers))[:4]:
            lines.append(
                f"Rank {rank} is at:\n{answers[rank][1].rstrip()}"
                if answers[rank]
                else f"Rank {rank} does not answer."
            )
        with claim_failure(1) as first:
            if first:
                text = "\n".join([*lines, RESUMES])
                print(labelled("error", text), file=sys.stderr, flush=True)
        os._exit(1)

    def _tell(self, key: str, value: str) -> None:
        with suppress(RuntimeError):  # the store may have gone with its machine
            if self._store:
                self._store.set(key, value)

    def _heard(self, key: str) -> bytes | None:
        with suppress(RuntimeError):
            if self._store and self._store.check([key]):
                return self._store.get(key)
        return None
