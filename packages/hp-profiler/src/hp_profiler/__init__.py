"""Trace windows and memory snapshots for any PyTorch loop, and their summary.

Importing this loads no torch, so that `hp-profiler` answers at once.
"""

from hp_profiler.config import MemoryConfig, ProfilerConfig
from hp_profiler.memory import MemoryWindow
from hp_profiler.summary import summarize
from hp_profiler.window import Profiler, section

__all__ = ["MemoryConfig", "MemoryWindow", "Profiler", "ProfilerConfig", "section", "summarize"]
