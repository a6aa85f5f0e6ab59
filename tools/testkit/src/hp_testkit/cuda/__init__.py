"""A device "cuda" whose memory is the host's. docs/gpu.md says what it shows, and what it cannot.

It needs a CUDA build of torch and no driver. It cannot be undone, so `run_on` gives it a process of its own.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import pytest
import torch

from hp_testkit.cuda.cards import CARDS
from hp_testkit.cuda.state import DeviceFault, Usage, counting
from hp_testkit.ranks import run_ranks

__all__ = ["CARDS", "DeviceFault", "Usage", "counting", "needs_emulator", "run_on", "run_ranks_on"]

T = TypeVar("T")

needs_emulator = pytest.mark.skipif(
    torch.version.cuda is None or torch.cuda.device_count() > 0,
    reason="emulated cards need a CUDA build of torch, and no GPU in sight",
)


def run_on(card: str, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """Return `function(*arguments)`, called in a new process that has one card and no process group."""
    return run_ranks_on(card, 1, function, *arguments, **options)[0]


def run_ranks_on(
    card: str,
    count: int,
    function: Callable[..., T],
    *arguments: Any,
    memory: int | None = None,
    inductor: bool = False,
) -> list[T]:
    """Return each rank's result. A rank is a machine with one card, of `memory` bytes if that is given.

    With `inductor`, compiled code runs in Triton's interpreter. Without, the compiler is off.
    """
    fresh = {"TRITON_INTERPRET": "1"} if inductor else None
    return run_ranks(count, _with_card, card, memory, inductor, function, arguments, fresh=fresh)


def _with_card(card: str, memory: int | None, inductor: bool, function: Any, arguments: Any) -> Any:
    from hp_testkit.cuda import compiler, runtime

    if torch.distributed.get_world_size() == 1:
        torch.distributed.destroy_process_group()
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    runtime.install(replace(CARDS[card], memory=memory or CARDS[card].memory))
    if inductor:
        compiler.install()
    else:
        compiler.turn_off()
    return function(*arguments)
