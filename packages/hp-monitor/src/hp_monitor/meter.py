"""Measures a step's sizes, speed and memory as named metrics."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    import torch

_GB = 2**30


@dataclass(frozen=True)
class StepSizes:
    """The sizes of one step, summed over all ranks. Padding never counts."""

    records: int
    tokens: int
    supervised_tokens: int
    flops: float | None = None  # without the shared tokens
    shared_tokens: int = 0  # those of `tokens` that prefix sharing did not compute again


@dataclass(frozen=True)
class Consumed:
    """The records and tokens trained on so far. Save them with a checkpoint for the next Meter."""

    records: int = 0
    tokens: int = 0


class Meter:
    """Times the steps and turns their sizes into metrics. `peak_tflops` is that of all ranks together."""

    def __init__(
        self,
        device: "torch.device",
        consumed: Consumed | None = None,
        clock: Callable[[], float] = time.perf_counter,
        *,
        peak_tflops: float | None = None,
    ) -> None:
        self._peak, self._process = peak_tflops, psutil.Process()
        self.consumed = consumed or Consumed()
        self._device, self._clock = device, clock
        self._since = clock()

    def restart_clock(self) -> None:
        """Leave the time since the last step, such as an evaluation's, out of the next step's."""
        self._since = self._clock()

    def record(self, sizes: StepSizes) -> dict[str, float]:
        """Return the metrics of the step that has just ended, and start timing the next."""
        now = self._clock()
        seconds, self._since = now - self._since, now
        self.consumed = Consumed(self.consumed.records + sizes.records, self.consumed.tokens + sizes.tokens)
        host, rates = psutil.virtual_memory(), {}
        if sizes.flops is not None:
            rates["performance/tflops"] = tflops = sizes.flops / seconds / 1e12
            rates |= {"performance/mfu": tflops / self._peak} if self._peak else {}
        return {
            "training/avg_sample_seq_len": sizes.tokens / sizes.records,
            "training/avg_effective_len": sizes.tokens / sizes.records,
            "performance/step_time": seconds,
            "performance/tokens_per_second": sizes.tokens / seconds,
            **rates,
            "data/step_samples": sizes.records,
            "data/step_tokens": sizes.tokens,
            "data/step_supervised_tokens": sizes.supervised_tokens,
            "data/step_computed_tokens": sizes.tokens - sizes.shared_tokens,
            "data/consumed_samples": self.consumed.records,
            "data/consumed_tokens": self.consumed.tokens,
            "memory/host_peak_rss_gb": _peak_rss(self._process) / _GB,
            "memory/host_used_gb": (host.total - host.available) / _GB,
            "memory/host_available_gb": host.available / _GB,
            "memory/host_percent": host.percent,
        } | self._device_memory()

    def _device_memory(self) -> dict[str, float]:
        if self._device.type == "cpu":
            return {}
        import torch

        stats = torch.get_device_module(self._device).memory_stats(self._device)
        return {
            "memory/device_max_allocated_gb": stats["allocated_bytes.all.peak"] / _GB,
            "memory/device_max_reserved_gb": stats["reserved_bytes.all.peak"] / _GB,
            "memory/alloc_retries": stats["num_alloc_retries"],
        }


def _peak_rss(process: psutil.Process) -> int:
    if sys.platform == "win32":
        return int(process.memory_info().peak_wset)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return max(peak, process.memory_info().rss)
