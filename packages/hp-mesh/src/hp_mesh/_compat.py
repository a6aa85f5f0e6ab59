"""Every private name of torch that this package uses. tests/test_compat.py fails when one changes."""

import platform
from functools import cache

import torch
from torch import Tensor

# This names a span in a profile, at a fraction of the cost of `record_function`.
record_function_fast = torch._C._profiler._RecordFunctionFast
foreach_norm = torch._foreach_norm


def cpu_has_bf16() -> bool:
    """Return whether this CPU has instructions for bf16 matmuls."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


@cache
def avoid_coalesced_gathers() -> None:
    """Let the functional all-gather, which DTensor uses too, take gloo's plain one on a CPU.

    gloo's two workers store a finished collective's name without a lock. The coalesced all-gather's name is
    too long to be stored inline, so they can free it twice, which corrupts the heap.
    """

    @torch.library.impl("_c10d_functional::all_gather_into_tensor", "cpu")
    def gather(part: Tensor, ranks: int, group: object) -> Tensor:
        whole = part.new_empty(ranks * len(part), *part.shape[1:])
        flat = part.contiguous().view(-1)
        torch.ops._c10d_functional.all_gather_into_tensor_out(flat, ranks, group, out=whole.view(-1))
        return whole
