"""Every private name of torch that this package uses. tests/test_compat.py fails when one changes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode
from torch.utils._python_dispatch import _disable_current_modes as disable_dispatch_modes
from torch.utils._python_dispatch import _pop_mode as pop_dispatch_mode
from torch.utils._python_dispatch import _push_mode as push_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "TorchDispatchMode",
    "disable_dispatch_modes",
    "is_in_torch_dispatch_mode",
    "pop_dispatch_mode",
    "push_dispatch_mode",
    "tree_leaves",
    "tree_map_only",
]

# Unlike scaled_dot_product_attention, these return the log-sum-exp, by which ranges are merged.
cpu_flash_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
cuda_flash_forward = torch.ops.aten._flash_attention_forward
cuda_flash_backward = torch.ops.aten._flash_attention_backward
cuda_efficient_forward = torch.ops.aten._efficient_attention_forward
cuda_efficient_backward = torch.ops.aten._efficient_attention_backward

unsafe_view = torch.ops.aten._unsafe_view.default

# This gives the number of changes in place that a tensor has seen.
version_counter = attrgetter("_version")


def cpu_has_amx() -> bool:
    """Return whether this CPU has Intel's matrix units, which torch's own bf16 matmul uses."""
    return torch.cpu._is_amx_tile_supported()


def compiler_is_disabled() -> bool:
    """Return whether `torch.compile` does nothing, by either of its two switches."""
    return bool(torch._dynamo.config.disable) or os.environ.get("TORCHDYNAMO_DISABLE") == "1"


def stop_allocating_to_pool(device: torch.device, pool: tuple[int, int]) -> None:
    """Tell CUDA's allocator that the capture into this pool is over. It raises if it knows of none."""
    torch._C._cuda_endAllocateToPool(device.index, pool)


def mark_rows_dynamic(tensor: Tensor) -> None:
    """Ask the compiler for code that serves any size of the first dimension."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


@contextmanager
def with_autograd() -> Iterator[None]:
    """Record a graph inside a custom operator, which the dispatcher calls with autograd left behind."""
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        exclude(keys.AutogradFunctionality, False),
        exclude(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield
