"""Tensors and ranks that cost nothing, and a tracker of what the tensors would have cost."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from hp_kernels import attention_workspace, grouped_workspace, quantized_workspace, recurrence_workspace
from hp_losses import head_workspace
from hp_mesh import local_part
from hp_trainer import _compat
from hp_trainer._compat import FakeTensor, FakeTensorMode, TorchDispatchMode, tree_leaves

aten = torch.ops.aten
_CPU = torch.device("cpu")
_UNFILLED = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty}
_FILLED = {aten.zeros, aten.ones, aten.full, aten.new_zeros}
_MOST_REAL_ELEMENTS = 1 << 16


class MemoryTracker:
    """It records each allocation and release of fake memory, under a label that may be corrected later."""

    def __init__(self) -> None:
        self.label = "weights"  # of the blocks to come
        self.labels: list[str] = []
        self.events: list[tuple[int, int]] = []  # a block, and its size from then on
        self.on_host: set[int] = set()  # the blocks that hold offloaded activations
        self._live: dict[int, tuple[int, weakref.ref[Any]]] = {}
        self._from_backward: set[int] = set()

    def see(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._live:
            block = self._open(storage.nbytes())
            self._live[key] = block, weakref.ref(storage, partial(self._freed, key))
            if _compat.in_backward():
                self._from_backward.add(block)

    def briefly(self, sizes: list[int]) -> None:
        self.events += [(block, 0) for block in [self._open(size) for size in sizes]]

    def resized(self, storage: torch.UntypedStorage) -> None:
        """Record a storage's new size. FSDP gathers and frees weights in this way."""
        if id(storage) in self._live:
            block = self._live[id(storage)][0]
            self.labels[block] = "weights"
            self.events.append((block, storage.nbytes()))

    def block_of(self, tensor: Tensor) -> int | None:
        return self._live.get(id(local_part(tensor).untyped_storage()), (None,))[0]

    def relabel(self, tensors: Iterable[Tensor], label: str) -> None:
        for block in map(self.block_of, tensors):
            if block is not None:
                self.labels[block] = label

    def between_passes(self) -> None:
        """Label what a backward pass has left behind as gradients."""
        for block in self._from_backward:
            self.labels[block] = "gradients" if self.labels[block] == "activations" else self.labels[block]
        self._from_backward.clear()

    def _open(self, size: int) -> int:
        self.events.append((len(self.labels), size))
        self.labels.append(self.label)
        return len(self.labels) - 1

    def _freed(self, key: int, _: object) -> None:
        block = self._live.pop(key)[0]
        self._from_backward.discard(block)
        self.events.append((block, 0))


class _Faking(TorchDispatchMode):
    """This mode fakes the weights and all that follows from them. The host can read the other tensors."""

    def __init__(self, tracker: MemoryTracker, on_cpu: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracker, self._on_cpu = tracker, on_cpu
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._repeats: dict[object, Callable[..., Any]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default and isinstance(args[0], FakeTensor):
            return args[0].fake_device
        if DTensor in types:
            return NotImplemented
        # A capture, or DTensor working out shapes.
        if _compat.active_fake_mode():
            return func(*args, **kwargs)
        result = self._run(func, FakeTensor in types, args, kwargs)
        for tensor in [result] if isinstance(result, Tensor) else tree_leaves(result):
            if isinstance(tensor, Tensor) and not tensor.is_meta:
                self._tracker.see(tensor)
        if func.namespace == "c10d" and self._on_cpu:
            # gloo works on a copy.
            tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
            copied = "gather" in func.__name__ or "scatter" in func.__name__
            self._tracker.briefly([max(tensor.nbytes for tensor in tensors)] if copied else [])
        elif func.overloadpacket is _compat.GROUPED_MM and not self._on_cpu:
            # Whatever the card, the tiles that a T4 multiplies are allowed for.
            self._tracker.briefly(grouped_workspace(*args[:3]))
        elif func.name() == "hp::host_buffer":
            self._tracker.on_host.add(len(self._tracker.labels) - 1)
        elif func.namespace == "hp":
            named = dict(zip((one.name for one in _compat.schema_of(func).arguments), args, strict=False))
            self._tracker.briefly(_scratch(func.overloadpacket.__name__, named, self._on_cpu))
        return result

    def _run(self, func: Any, any_fake: bool, args: Any, kwargs: Any) -> Any:
        kind = func.overloadpacket
        if func.namespace == "c10d" and not any_fake and kind.__name__ == "alltoall_base_":
            # Every rank routes as this one does.
            args[0].copy_(args[1].float().mean(0).ceil())
        if not any_fake and not _makes_weights(kind, args, kwargs):
            return func(*args, **kwargs)
        if kind is _compat.ITEM and args[0].is_floating_point():
            return 1.0
        if repeat := self._repeats.get(key := (func, _outline(args), _outline([*kwargs.items()]))):
            return repeat(*args, **kwargs)
        with self._fake:
            if kind is _compat.GROUPED_MM:
                return _grouped_result(*args[:3])
            result = func(*args, **kwargs)
        # Its weak references would keep parameters from being swapped.
        self._fake.fake_tensor_converter.tensor_memo.clear()
        if kind is aten.topk:
            # Tokens take the experts in turns.
            chosen = torch.arange(result[1].numel()) % args[0].shape[args[2] if len(args) > 2 else -1]
            return result[0], chosen.view(result[1].shape)
        if func.namespace == "aten" and torch.Tag.inplace_view not in func.tags:
            self._remember(key, func, args, result)
        return result

    def _remember(self, key: object, func: Any, args: Any, result: Any) -> None:
        """Cache a call's result, since every block repeats it and FakeTensorMode's own cache is slow."""
        several = isinstance(result, tuple)
        results = result if several else [result]
        if not all(isinstance(one, FakeTensor) and one.fake_device == _CPU for one in results):
            return
        outlines = [(one.shape, one.stride(), one.dtype) for one in results]

        def fresh(*_: Any, **__: Any) -> Any:
            on_meta = (torch.empty_strided(*form, dtype=dtype, device="meta") for *form, dtype in outlines)
            made = tuple(FakeTensor(self._fake, one, _CPU) for one in on_meta)
            return made if several else made[0]

        def view(*args: Any, **kwargs: Any) -> Tensor:
            with _compat.in_kernel_invocation_manager(self._fake):
                on_meta = func(*args, **kwargs)
            return FakeTensor(self._fake, on_meta, _CPU)

        if args and result is args[0]:
            self._repeats[key] = lambda first, *_, **__: first
        elif func.is_view or func is _compat.UNSAFE_VIEW:
            self._repeats[key] = view
        elif not _compat.schema_of(func).is_mutable:
            self._repeats[key] = fresh


def _outline(values: Any) -> object:
    if isinstance(values, Tensor):
        return type(values), values.shape, values.stride(), values.dtype
    if isinstance(values, list | tuple):
        return tuple(map(_outline, values))
    return type(values), None if isinstance(values, torch.ScriptObject) else values


def _makes_weights(kind: Any, args: Any, kwargs: Any) -> bool:
    if kind not in _UNFILLED and kind not in _FILLED:
        return False
    like = args[0] if isinstance(args[0], Tensor) else None
    device = kwargs.get("device") or (like.device if like is not None else _CPU)
    dtype = kwargs.get("dtype") or (like.dtype if like is not None else torch.float32)
    if device.type == "meta" or not (dtype.is_floating_point or dtype == torch.uint8):
        return False
    return kind in _UNFILLED or math.prod(args[like is not None]) > _MOST_REAL_ELEMENTS


def _grouped_result(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Return a grouped matmul's empty result, since torch's own fake takes only bf16."""
    groups = [len(ends)] if left.ndim == right.ndim else []
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


def _scratch(operator: str, given: dict[str, Any], on_cpu: bool) -> list[int]:
    """Return the bytes that hp's operators hold while they run, which their fakes do not show."""
    if operator == "chunked_head":
        return head_workspace(given, on_cpu=on_cpu)
    if operator == "quantized_matmul":
        return quantized_workspace(given)
    if operator.startswith("attention"):
        return attention_workspace(given, backward=operator.endswith("backward"), on_cpu=on_cpu)
    if operator.startswith("recurrence"):
        return recurrence_workspace(given, backward=operator.endswith("backward"), on_cpu=on_cpu)
    return []


@contextmanager
def fake_tensors(*, on_cpu: bool) -> Iterator[MemoryTracker]:
    """Fake and track tensors inside the block. They are CPU tensors, so no other device is needed."""
    tracker, resize, swap = MemoryTracker(), torch.UntypedStorage.resize_, torch.utils.swap_tensors

    def resize_and_note(storage: torch.UntypedStorage, size: int) -> Any:
        resize(storage, size)
        tracker.resized(storage)
        return storage

    def swap_if_other(old: Tensor, new: Tensor) -> None:
        """Swap only tensors that differ. `Module.to` would swap a fake parameter and lose its hooks."""
        both_fake = isinstance(old, FakeTensor) and isinstance(new, FakeTensor)
        if not (both_fake and old.untyped_storage() is new.untyped_storage() and old.shape == new.shape):
            swap(old, new)  # type: ignore[no-untyped-call]

    # No operator is dispatched for these two.
    with (
        patch.object(torch.UntypedStorage, "resize_", resize_and_note),
        patch.object(torch.utils, "swap_tensors", swap_if_other),
        _Faking(tracker, on_cpu),
    ):
        yield tracker


@contextmanager
def fake_ranks(rank: int, size: int, *, even_alone: bool) -> Iterator[None]:
    """Make this process one of `size` ranks, whose collectives do nothing."""
    if size == 1 and not even_alone:
        yield
        return
    dist.init_process_group("fake", store=_compat.fake_store(), rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()
