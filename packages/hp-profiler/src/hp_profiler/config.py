"""The settings of the profiler and of the memory window."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class ProfilerConfig:
    """Which steps and ranks to trace, and in how much detail."""

    start_step: int = 1
    stop_step: int = 10  # inclusive
    warmup_steps: int = 1  # before start_step, as far as there are any
    memory: bool = False
    with_stack: bool = False
    rank_ids: Sequence[int] | None = None  # None: all
    output_path: str | None = None  # a folder or an fsspec URL
    # These apply only to an NPU.
    level: int = 0
    data_simplification: bool = True
    analysis: bool = True
    async_analysis: bool = False


@dataclass(frozen=True, kw_only=True)
class MemoryConfig:
    """Which steps and ranks to record memory for."""

    start_step: int = 1  # counted in this process's steps; 0 starts at once
    end_step: int = 2
    dump_ranks: Sequence[int] = (0,)
    stacks: Literal["python", "all"] = "python"
    mem_info: bool = False  # print a line for each step
