"""Every private name of torch that this package uses. tests/test_compat.py fails when one changes."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

__all__ = ["all_gather", "all_reduce", "is_fake", "is_in_torch_dispatch_mode"]

# These collectives work out of place and take a group's name, so a graph can capture them.
_COLLECTIVES = torch.ops._c10d_functional


def all_reduce(tensor: Tensor, group_name: str) -> Tensor:
    """Return the sum of the ranks' tensors."""
    total: Tensor = _COLLECTIVES.wait_tensor(_COLLECTIVES.all_reduce(tensor, "sum", group_name))
    return total


def all_gather(tensor: Tensor, ranks: int, group_name: str) -> Tensor:
    """Return the ranks' tensors, concatenated along the first dimension."""
    whole: Tensor = _COLLECTIVES.wait_tensor(_COLLECTIVES.all_gather_into_tensor(tensor, ranks, group_name))
    return whole


def assert_without_waiting(condition: torch.Tensor, message: str) -> None:
    """Fail on the device if a one-element tensor is false. The host does not wait for it."""
    torch._assert_async(condition, message)
