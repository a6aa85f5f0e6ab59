"""Streams and events as vector clocks. All work is done at once, and an order that nobody asked for fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hp_testkit.cuda.state import CUDA, DeviceFault, caller, count_wait, state

Clock = dict["Stream", int]  # how much of each stream's work is known to be done
_host: Clock = {}
_numbers = count()


def _merge(into: Clock, other: Clock) -> None:
    for stream, tick in other.items():
        if tick > into.get(stream, 0):
            into[stream] = tick


class Stream:
    device, device_index = CUDA, 0

    def __init__(self, *_: Any, **__: Any) -> None:
        self.cuda_stream = self.stream_id = next(_numbers)
        self.clock: Clock = {self: 0}
        self.freed_in_use: list[tuple[Stream, int, str]] = []  # its allocations that others may still use

    def follows(self, other: "Stream", tick: int) -> bool:
        return max(self.clock.get(other, 0), _host.get(other, 0)) >= tick

    def advance(self) -> None:
        self.clock[self] += 1
        _busy.add(self)

    def wait_stream(self, other: "Stream") -> None:
        _merge(self.clock, other.clock)

    def wait_event(self, event: "Event") -> None:
        _merge(self.clock, event.clock)

    def record_event(self, event: "Event | None" = None) -> "Event":
        (event := event or Event()).record(self)
        return event

    def synchronize(self) -> None:
        host_waits("synchronize", self.clock)

    def query(self) -> bool:
        _host_learns(self.clock)
        return True

    def __repr__(self) -> str:
        return f"stream {self.stream_id}"


class Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        self.clock: Clock = {}

    def record(self, stream: Stream | None = None) -> None:
        self.clock = dict((stream or current_stream()).clock)

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current_stream()).wait_event(self)

    def synchronize(self) -> None:
        host_waits("synchronize", self.clock)

    def query(self) -> bool:
        _host_learns(self.clock)
        return True


_busy: set[Stream] = set()
_current = DEFAULT = Stream()


def current_stream(device: object = None) -> Stream:
    return _current


def set_stream(stream: Stream) -> None:
    global _current
    _current = stream


@contextmanager
def on_stream(stream: Stream | None) -> Iterator[None]:
    before = _current
    set_stream(stream or before)
    try:
        yield
    finally:
        set_stream(before)


def synchronize(device: object = None) -> None:
    host_waits("synchronize", {stream: stream.clock[stream] for stream in _busy})


def host_waits(cause: str, clock: Clock | None = None) -> None:
    """Wait for some work, by default for the current stream's."""
    count_wait(cause)
    _host_learns(_current.clock if clock is None else clock)


class Accesses:
    """The last write to some memory, and each stream's last use of it."""

    def __init__(self) -> None:
        self._home, self._writer, self._written = _current, _current, 0
        self._uses: Clock = {}
        self.recorded: set[Stream] = set()  # by `record_stream`

    def use(self, operator: str, *, writes: bool) -> None:
        stream = _current
        if self._writer is not stream and not stream.follows(self._writer, self._written):
            raise DeviceFault(
                f"{operator} on {stream} uses what {self._writer} wrote, with no wait between ({caller()})"
            )
        self._uses[stream] = stream.clock[stream]
        if writes:
            for other, tick in self._uses.items():
                if not stream.follows(other, tick):
                    raise DeviceFault(
                        f"{operator} on {stream} overwrites what {other} reads, with no wait between "
                        f"({caller()})"
                    )
            self._writer, self._written = stream, stream.clock[stream]

    def allocated(self) -> None:
        """The caching allocator hands freed memory to its own stream at once."""
        self._home, freed = _current, _current.freed_in_use
        while freed:
            other, tick, place = freed.pop()
            if not _current.follows(other, tick):
                raise DeviceFault(
                    f"{_current} may reuse memory that {other} still uses: it was freed at {place}, "
                    "with no wait and no record_stream"
                )

    def freed(self) -> None:
        for other, tick in self._uses.items():
            if other not in self.recorded and not self._home.follows(other, tick):
                self._home.freed_in_use.append((other, tick, caller()))
        self._written, self._uses, self.recorded = 0, {}, set()


class _Transfer(NamedTuple):
    """A copy to or from pinned memory that the host has not waited for."""

    stream: Stream
    tick: int
    pinned: Tensor
    sent: Tensor | None  # what an upload read
    place: str


class _Arriving(Tensor):
    """Pinned memory takes this class while the card writes it. Only the card may then read it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = getattr(func, "__name__", ""), [*args, *(kwargs or {}).values()]
        with torch._C.DisableTorchFunctionSubclass():
            to_card = any(
                str(getattr(one, "device", one)).startswith("cuda") for one in given if _is_place(one)
            )
            if not (to_card or name in ("__get__", "size", "numel", "dim", "is_pinned", "untyped_storage")):
                raise DeviceFault(f"the host's {name} reads an unfinished copy from the card ({caller()})")
            return func(*args, **kwargs or {})


def _is_place(value: object) -> bool:
    return isinstance(value, Tensor | torch.device | str)


_transfers: list[_Transfer] = []


def begin_transfer(pinned: Tensor, *, upload: bool) -> None:
    storage: Any = pinned.untyped_storage()
    vars(storage).setdefault("accesses", Accesses()).use("copy_", writes=not upload)
    if not state.capture:
        sent = pinned.clone() if upload else None
        _transfers.append(_Transfer(_current, _current.clock[_current], pinned, sent, caller()))
        if not upload and type(pinned) is Tensor:
            pinned.__class__ = _Arriving


def _host_learns(clock: Clock) -> None:
    _merge(_host, clock)
    done = [one for one in _transfers if _host.get(one.stream, 0) >= one.tick]
    _transfers[:] = [one for one in _transfers if _host.get(one.stream, 0) < one.tick]
    for one in done:
        if type(one.pinned) is _Arriving:
            one.pinned.__class__ = Tensor
    refilled = {one.pinned.untyped_storage().data_ptr() for one in (*done, *_transfers) if one.sent is None}
    for one in done:
        if one.sent is not None and one.pinned.untyped_storage().data_ptr() not in refilled:
            with torch._C._DisableTorchDispatch():
                kept = torch.equal(
                    *(t.detach().reshape(-1).view(torch.uint8) for t in (one.pinned, one.sent))
                )
            if not kept:
                raise DeviceFault(f"the host changed pinned memory before its copy was done ({one.place})")
