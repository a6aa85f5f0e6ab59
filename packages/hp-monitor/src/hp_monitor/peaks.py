"""A device's peak FLOPS, which is the denominator of MFU, and the peaks of its memory and the host's."""

import functools
import math
import re
import sys
import time
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    import torch

GB = 2**30
# Dense 16-bit TFLOPS, as commonly quoted. The first that matches wins.
_PEAKS = {
    "H100 NVL|H200 NVL": 835,
    "H100 PCIe": 756,
    "H100|H200|H800": 989,
    "H20": 148,
    "GB200|GB300": 2500,
    "B200|B300": 2250,
    "A100|A800": 312,
    "A40": 150,
    "A30": 165,
    "A10G": 70,
    "A10": 125,
    "A6000": 155,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "T4": 65,
    "RTX 5090": 210,
    "RTX 4090": 165,
    "RTX 3090": 71,
    "Ascend910B1": 400,
    "Ascend910B2C?": 376,
    "Ascend910B3": 313,
    "Ascend910B4": 280,
}


def peak_tflops(device: "torch.device", dtype: "torch.dtype", *, seconds: float = 0.0) -> float:
    """Return the device's peak from a table of accelerators, or else the measured rate of a matmul.

    The rate is measured once. Further `seconds` of measuring let it catch a shared machine at full speed.
    """
    import torch

    if device.type != "cpu" and dtype.itemsize == 2:
        name = torch.get_device_module(device).get_device_name(device)
        for pattern, peak in _PEAKS.items():
            if re.search(rf"\b({pattern})\b", name):
                return peak
    return _measured(device, dtype, torch.get_num_threads(), seconds)


def device_memory(device: "torch.device") -> dict[str, float]:
    """Return the metrics of an accelerator's allocator."""
    import torch

    if device.type == "cpu":
        return {}
    stats = torch.get_device_module(device).memory_stats(device)
    return {
        "memory/device_max_allocated_gb": stats["allocated_bytes.all.peak"] / GB,
        "memory/device_max_reserved_gb": stats["reserved_bytes.all.peak"] / GB,
        "memory/alloc_retries": stats["num_alloc_retries"],
    }


def peak_rss(process: psutil.Process) -> int:
    """Return the most bytes of the host's memory that this process has held."""
    if sys.platform == "win32":
        return int(process.memory_info().peak_wset)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return max(peak, process.memory_info().rss)


@functools.cache
def _measured(device: "torch.device", dtype: "torch.dtype", threads: int, seconds: float) -> float:
    import torch

    def timed(square: torch.Tensor) -> float:
        began = time.perf_counter()
        float((square @ square)[0, 0])
        return time.perf_counter() - began

    best, largest = 0.0, 8192
    if device.type != "cpu":  # The model may be there already.
        free, _ = torch.get_device_module(device).mem_get_info(device)
        largest = min(largest, math.isqrt(free // 4 // dtype.itemsize))
    # The matrices grow until a product takes long enough to trust.
    for size in (min(256 << step, largest) for step in range(6)):
        square = torch.full((size, size), 0.5, device=device, dtype=dtype)
        times = [timed(square) for _ in range(3)]
        last = min(times) > 0.01 or size == largest
        while last and sum(times) < seconds:
            times.append(timed(square))
        best = max(best, 2 * size**3 / min(times) / 1e12)
        if last:
            break
    return best
