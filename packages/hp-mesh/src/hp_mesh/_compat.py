"""Every private name of torch that this package uses. tests/test_compat.py fails when one changes."""

import platform

import torch

# This names a span in a profile, at a fraction of the cost of `record_function`.
record_function_fast = torch._C._profiler._RecordFunctionFast
foreach_norm = torch._foreach_norm


def cpu_has_bf16() -> bool:
    """Return whether this CPU has instructions for bf16 matmuls."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
