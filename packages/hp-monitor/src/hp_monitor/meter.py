"""Measures a step's sizes, speed and memory as named metrics."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import psutil

from hp_monitor.peaks import GB, device_memory, peak_rss

if TYPE_CHECKING:
    import torch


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
            "memory/host_peak_rss_gb": peak_rss(self._process) / GB,
            "memory/host_used_gb": (host.total - host.available) / GB,
            "memory/host_available_gb": host.available / GB,
            "memory/host_percent": host.percent,
        } | device_memory(self._device)
