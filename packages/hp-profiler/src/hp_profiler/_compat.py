"""The private names of torch that hp-profiler uses. `tests/test_compat.py` fails when one changes."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def start_memory_history(allocator: Any, stacks: str) -> None:
    """Start recording allocations. `allocator` is a device's memory module, such as `torch.cuda.memory`."""
    allocator._record_memory_history(enabled="all", stacks=stacks)


def stop_memory_history(allocator: Any) -> None:
    allocator._record_memory_history(enabled=None)


def dump_memory_snapshot(allocator: Any, file: Path) -> None:
    allocator._dump_snapshot(str(file))


def view_base(tensor: "Tensor") -> "Tensor":
    """Return the tensor that `tensor` is a view of, or `tensor` itself."""
    return tensor if tensor._base is None else tensor._base
