"""What the emulator's parts share: the card, the capture under way, and the counts."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from hp_testkit.cuda.cards import CARDS, Card

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_NOT_THE_CALLER = (str(Path(torch.__file__).parent), str(Path(__file__).parent))


class DeviceFault(BaseException):
    """On a GPU this would give wrong numbers in silence, so no `except Exception` may swallow it."""


@dataclass
class Usage:
    """What some work asked of the card."""

    launches: Counter[str] = field(default_factory=Counter)  # by operator
    waits: Counter[str] = field(default_factory=Counter)  # by the caller's line and the cause
    matmuls: Counter[torch.dtype] = field(default_factory=Counter)
    uploaded: int = 0  # bytes, as are the next two
    downloaded: int = 0
    peak: int = 0


@dataclass
class _State:
    card: Card = CARDS["H100"]
    capture: Any = None  # the graph that is recording
    counters: list[Usage] = field(default_factory=list)


state = _State()


@contextmanager
def counting() -> Iterator[Usage]:
    """Count what the block asks of the card."""
    state.counters.append(usage := Usage(peak=torch.cuda.memory_allocated()))
    try:
        yield usage
    finally:
        state.counters = [other for other in state.counters if other is not usage]


def count_launch(name: str, times: int = 1) -> None:
    for usage in state.counters:
        usage.launches[name] += times


def count_wait(cause: str) -> None:
    """Note that the host waits for the card, which a capture cannot record."""
    if state.capture:
        state.capture.spoiled = True
        raise RuntimeError(f"operation not permitted when stream is capturing: {cause}, at {caller()}")
    for usage in state.counters:
        usage.waits[f"{caller()} {cause}"] += 1


def caller() -> str:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    return f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}" if frame else "autograd"
