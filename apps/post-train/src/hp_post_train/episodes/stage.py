"""Advances many episodes on one thread, each as soon as the engine or the user's code has answered it."""

import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

from hp_sampling import Generation, Request, SamplingClient

T = TypeVar("T")

_TICK, _BUSY = 0.01, 0.1  # seconds, and the share of them in which a process that computes is running
_IDLE_TICKS, _BUSY_TICKS = 5, 500


class Wait(NamedTuple):
    """The script goes on once the future is done, or `time.monotonic` has passed the deadline."""

    future: Future[Any]
    deadline: Callable[[], float]


# A script that yields a request is sent its generations, once they have ended.
Script = Generator[Request | Wait, Any, T]


@dataclass(eq=False)
class _Task:
    episode: int
    script: Script[Any]
    is_main: bool  # whether the episode ends with it
    wait: Wait | None = None
    generations: list[Generation] = field(default_factory=list)


class Stage:
    """Only `post` may be called from another thread.

    In 16 bits, what shares a pass changes the rounding. So quick tools are waited for, and requests enter
    in the episodes' order, which makes a step repeat itself. Once one turns out slow, none is waited for.
    """

    def __init__(self, engine: SamplingClient, beat: Callable[[], object]) -> None:
        self.engine, self._beat = engine, beat
        self._woken = SimpleQueue[tuple[_Task, Wait | None]]()
        self._live: dict[int, list[_Task]] = {}  # by episode
        self._asking: list[tuple[_Task, Request]] = []
        self._owners: dict[Generation, _Task] = {}
        self._requests = Counter[int]()  # each episode's open ones
        self._ended = deque[tuple[int, Any]]()
        self._idle_ticks = 0

    def post(self, episode: int, script: Script[None]) -> None:
        """Run another script as part of an episode. If that has ended, the script is dropped."""
        self._woken.put((_Task(episode, script, is_main=False), None))

    def run(self, scripts: Iterable[tuple[int, Script[T]]], on_result: Callable[[int, T], object]) -> None:
        """Run each episode's script to its end."""
        waiting = deque(scripts)
        try:
            while waiting or self._live:
                while waiting and len(self._live) < 2 * self.engine.max_batch_size:
                    task = _Task(*waiting.popleft(), is_main=True)
                    self._live[task.episode] = [task]
                    self._advance(task)
                self._hear(0 if self.engine.unfinished or self._asking else _TICK)
                self._settle()
                self._step()
                while self._ended:
                    on_result(*self._ended.popleft())
                self._beat()
        finally:
            for episode in list(self._live):
                self._end(episode)
            if self.engine.unfinished:
                self.engine.abort()

    def _settle(self) -> None:
        """Wait until every episode wants the engine, as long as the user's code is computing."""
        while self._idle_ticks < _IDLE_TICKS and not all(map(self._requests.get, self._live)):
            for _ in range(_BUSY_TICKS):
                began, used = time.monotonic(), time.process_time()
                while (left := began + _TICK - time.monotonic()) > 0:
                    self._hear(left)
                    if all(map(self._requests.get, self._live)):
                        return
                if time.process_time() - used < _BUSY * _TICK:
                    self._idle_ticks += 1
                    break
            else:
                self._idle_ticks = _IDLE_TICKS

    def _hear(self, seconds: float) -> None:
        """Advance the scripts whose wait is over. If none is, wait so long for one."""
        with suppress(Empty):
            while True:
                task, wait = self._woken.get(timeout=seconds)
                seconds = 0
                if wait is None and task.episode in self._live:
                    self._live[task.episode].append(task)
                if task.episode in self._live and task.wait is wait:
                    self._advance(task)
        now = time.monotonic()
        for task in [task for tasks in self._live.values() for task in tasks]:
            if task.wait and now > task.wait.deadline():
                self._advance(task)

    def _step(self) -> None:
        for task, request in sorted(self._asking, key=lambda one: one[0].episode):
            task.generations = self.engine.submit(request) if task.episode in self._live else []
            self._owners |= dict.fromkeys(task.generations, task)
        self._asking = []
        ended = self.engine.step() if self.engine.unfinished else []
        for task in dict.fromkeys(map(self._owners.pop, ended)):
            if task.episode in self._live and not any(one in self._owners for one in task.generations):
                self._requests[task.episode] -= 1
                self._advance(task, task.generations)

    def _advance(self, task: _Task, value: object = None) -> None:
        task.wait = None
        try:
            asked = task.script.send(value)
        except StopIteration as end:
            self._live[task.episode].remove(task)
            if task.is_main:
                self._end(task.episode)
                self._ended.append((task.episode, end.value))
            return
        if isinstance(asked, Wait):
            task.wait = asked
            asked.future.add_done_callback(lambda _: self._woken.put((task, asked)))
        else:
            self._requests[task.episode] += 1
            self._asking.append((task, asked))

    def _end(self, episode: int) -> None:
        for task in self._live.pop(episode):
            task.wait = None
            task.script.close()
            for generation in task.generations:
                self.engine.cancel(generation)
