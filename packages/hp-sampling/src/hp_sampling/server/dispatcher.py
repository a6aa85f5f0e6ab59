"""Carries requests from the event loop to the thread that steps the engine, and their progress back."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NoReturn

from hp_base import InputError, first_line, note
from hp_sampling.engine.engine import Engine
from hp_sampling.engine.generation import Generation
from hp_sampling.sequences import Request
from hp_sampling.server.adapters import Adapter
from hp_sampling.server.errors import ApiError

# Sending a chunk holds the GIL, which the engine needs. So the more streams, the more tokens in a chunk.
_SECONDS_PER_STREAM, _MOST_SECONDS_BETWEEN_CHUNKS = 0.004, 0.25
_SECONDS_IDLE = 0.5  # On Windows, a signal does not end a wait.


class Job:
    """One HTTP request's work in the engine. `changed` is set when there is something to send."""

    def __init__(self) -> None:
        self.loop, self.changed = asyncio.get_running_loop(), asyncio.Event()
        self.requests: Sequence[Request] = ()
        self.generations: Sequence[Generation] = ()
        self.adapter: Adapter | None = None
        self.error: ApiError | None = None
        self.places, self.tokens_announced = 1, 0
        self.streams = self.ended = self.abandoned = False


class Dispatcher:
    """The event loop calls `job`, `start` and `abandon`. The engine's thread calls the other methods.

    `max_queue` is how many completions may wait, beyond those that the engine runs at once.
    """

    def __init__(self, engine: Engine, max_queue: int) -> None:
        self.engine, self._capacity = engine, engine.max_batch_size + max_queue
        self.places_taken, self._next_chunks, self._closed = 0, 0.0, False
        self._inbox, self._running, self._has_mail = deque[Job](), list[Job](), threading.Event()
        self._adapter: Adapter | None = None  # the one that the engine computes with
        self._attached = ExitStack()

    @contextmanager
    def job(self) -> Iterator[Job]:
        """Hold a place for a request, or refuse it. Whatever is unfinished at the end is cancelled."""
        self._take(1)
        job = Job()
        try:
            yield job
        finally:
            self.places_taken -= job.places
            self.abandon(job)

    def start(self, job: Job, requests: Sequence[Request], *, streams: bool) -> None:
        if (places := sum(1 if request.forced else request.n for request in requests)) > self._capacity:
            raise ApiError(
                400, f"it asks for {places} completions, and {self._capacity} fit.\nSplit the request.", "n"
            )
        self._take(places - job.places)
        job.places, job.requests, job.streams = places, requests, streams
        self._inbox.append(job)
        self._has_mail.set()
        if self._closed:
            raise _shutting_down()

    def abandon(self, job: Job) -> None:
        job.abandoned = True
        job.changed.set()
        for generation in job.generations:
            self.engine.cancel(generation)

    def run(self) -> NoReturn:
        """Step the engine until an interruption, and then fail the open requests."""
        try:
            while True:
                self.step(_SECONDS_IDLE)
        finally:
            self.close()

    def step(self, timeout: float = 0) -> None:
        """Take in new requests and step the engine once. If it is idle, wait so long for a request."""
        if not (self.engine.unfinished or self._inbox or self._has_mail.wait(timeout)):
            return
        self._has_mail.clear()
        self._admit()
        for job in self._running:
            for generation in job.generations if job.abandoned else ():
                self.engine.cancel(generation)
        try:
            self.engine.step()
        except Exception as error:  # The engine has failed its generations, and takes new ones.
            note(f"the open requests have failed: {first_line(error, named=True)}")
        self._announce()

    def close(self) -> None:
        """Fail the open requests, and any later one."""
        self._closed = True
        self.engine.abort()
        self._running += list(self._inbox)
        for job in self._running:
            job.error = _shutting_down()
        self._announce()

    def _admit(self) -> None:
        """Start the jobs that can run together. Adapters take turns, in the order of their first requests."""
        if self._inbox and not self.engine.unfinished:
            first, *others = [self._inbox.popleft() for _ in range(len(self._inbox))]
            later = sorted(others, key=lambda job: job.adapter is not first.adapter)
            self._inbox.extendleft(reversed([first, *later]))
        while self._inbox and (self._inbox[0].adapter is self._adapter or not self.engine.unfinished):
            self._running.append(job := self._inbox.popleft())
            self._submit(job)

    def _attach(self, adapter: Adapter | None) -> None:
        if adapter is not self._adapter:
            self.engine.reset()
            self._attached.close()
            self._adapter = None
            if adapter:
                self._attached.enter_context(adapter())
            self._adapter = adapter

    def _take(self, places: int) -> None:
        if self.places_taken + places > self._capacity:
            raise ApiError(429, "the server's queue is full.\nTry again shortly.", code="queue_full")
        self.places_taken += places

    def _submit(self, job: Job) -> None:
        # A model that cannot run in batches gives a whole answer in one step.
        on_token = (lambda _: self._announce()) if job.streams and self.engine.unbatched else None
        generations: list[Generation] = []
        try:
            self._attach(job.adapter)
            for request in () if job.abandoned else job.requests:
                generations += self.engine.submit(request, on_token)
        except Exception as error:
            job.error = ApiError(400 if isinstance(error, InputError) else 500, str(error))
        job.generations = generations

    def _announce(self) -> None:
        """Wake the event loop once, for all the jobs that have something to send."""
        now, changed = time.monotonic(), list[Job]()
        is_due = now >= self._next_chunks
        for job in self._running:
            if failed := next((one for one in job.generations if one.error), None):
                job.error = job.error or _failure_of(failed)
            job.ended = bool(job.error) or all(one.ended for one in job.generations)
            tokens = sum(len(one.token_ids) for one in job.generations) if job.streams else 0
            if job.ended or (tokens > job.tokens_announced and (is_due or not job.tokens_announced)):
                job.tokens_announced = tokens
                changed.append(job)
        self._running = [job for job in self._running if not job.ended]
        if is_due:
            streams = sum(len(job.generations) for job in self._running if job.streams)
            self._next_chunks = now + min(streams * _SECONDS_PER_STREAM, _MOST_SECONDS_BETWEEN_CHUNKS)
        if changed:
            with suppress(RuntimeError):  # The loop has closed.
                changed[0].loop.call_soon_threadsafe(_wake, changed)


def _wake(jobs: list[Job]) -> None:
    for job in jobs:
        job.changed.set()


def _failure_of(generation: Generation) -> ApiError:
    is_requests = generation.request.constraint and isinstance(generation.error, InputError)
    return ApiError(400 if is_requests else 500, str(generation.error))


def _shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down.")
