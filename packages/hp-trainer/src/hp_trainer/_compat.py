"""The private names of torch that hp-trainer uses. tests/test_compat.py fails when one of them changes."""

from typing import Any

import torch
import torch.distributed as dist
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._pytree import tree_leaves

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "TorchDispatchMode",
    "active_fake_mode",
    "in_kernel_invocation_manager",
    "tree_leaves",
    "without_dispatch_modes",
]

foreach_div_ = torch._foreach_div_
ITEM, GROUPED_MM = torch.ops.aten._local_scalar_dense, torch.ops.aten._grouped_mm
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
# A checkpoint's pickled index names this function for each tensor's layout.
LAYOUT_IN_PICKLES = ("torch.serialization", "_get_layout")


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def schema_of(operator: Any) -> torch.FunctionSchema:
    schema: torch.FunctionSchema = operator._schema
    return schema


def default_store() -> "dist.Store":
    return dist.distributed_c10d._get_default_store()


def fake_store() -> "dist.Store":
    """Return the store of the `fake` process group, whose backend this import also registers."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    return FakeStore()


def checkpoint_index_types() -> tuple[type, ...]:
    """Return the private classes that a distributed checkpoint's pickled index holds."""
    from torch.distributed.checkpoint import filesystem, metadata

    return metadata._MEM_FORMAT_ENCODING, filesystem._StorageInfo
