"""CUDA graphs. A capture records operators with their addresses, and leaves no result; a replay runs them."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor

from hp_testkit.cuda import streams
from hp_testkit.cuda.memory import Allocator, Block
from hp_testkit.cuda.state import DeviceFault, count_launch, state

Handle = tuple[int, int]
_numbers = count(1)
_pools: dict[Handle, weakref.ref[Block]] = {}  # Graphs share a pool, which is as large as the largest needs.


def graph_pool_handle() -> Handle:
    return 0, next(_numbers)


class CUDAGraph:
    """The capture computes too, so that operators find sound inputs, and its effects are then undone."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.reset()

    def reset(self) -> None:
        self._steps: list[Callable[[], object]] = []
        self._outside = weakref.WeakKeyDictionary[Block, bool]()  # whether the graph writes it
        self._own = weakref.WeakSet[Block]()
        self._addresses: list[tuple[weakref.ref[Block], int]] = []
        self._before: list[tuple[Any, Any]] = []
        self._pool: Block | None = None
        self.peak, self.spoiled = 0, False

    def capture_begin(self, pool: Handle | None = None, **_: Any) -> None:
        if streams.current_stream() is streams.DEFAULT:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._handle = pool or graph_pool_handle()
        self._pool = _pools[self._handle]() if self._handle in _pools else Block(0)
        if self._pool is None:
            raise RuntimeError("use_count > 0 INTERNAL ASSERT FAILED: the graphs of this pool are gone")
        _pools[self._handle] = weakref.ref(self._pool)
        self._free = self._pool.size  # The capture's tensors take the pool's memory first.
        self._pool.resize(0)
        state.capture, self.peak = self, Allocator.live

    def will_use(self, block: Block, *, writes: bool) -> None:
        if block in self._own:
            return
        host: Any = block.host
        if block not in self._outside:
            self._addresses.append((weakref.ref(block), host.data_ptr()))
        if writes and not self._outside.get(block):
            self._before.append((host, host.clone()))
        self._outside[block] = writes or self._outside.get(block, False)

    def record(self, step: Callable[[], object], made: Iterable[Block] = ()) -> None:
        self._steps.append(step)
        self._own.update(made)

    def capture_end(self) -> None:
        state.capture = None
        streams.current_stream().query()  # Nothing was really queued.
        while self._before:
            host, before = self._before.pop()
            host.copy_(before)
        for block in self._own:
            block.host.fill_(0xFF)  # type: ignore[union-attr]  # NaN, or -1
        assert self._pool
        self._pool.resize(max(self.peak - Allocator.live, self._free - sum(one.size for one in self._own)))
        if self.spoiled:
            raise RuntimeError("CUDA error: operation failed due to a previous error while capturing")

    def replay(self) -> None:
        blocks = [(block(), address) for block, address in self._addresses]
        if any(
            not (block and block.host is not None and block.host.data_ptr() == at) for block, at in blocks
        ):
            raise DeviceFault("the graph uses memory that was freed after its capture")
        streams.current_stream().advance()
        for block, writes in (*self._outside.items(), *((block, True) for block in self._own)):
            block.accesses.use("a graph's replay", writes=writes)
        count_launch("graph")
        with torch.inference_mode():
            for step in self._steps:
                step()

    def pool(self) -> Handle:
        return self._handle


@contextmanager
def graph(cuda_graph: CUDAGraph, pool: Handle | None = None, stream: Any = None, **_: Any) -> Iterator[None]:
    """Like torch's, it stays on the capture's stream if the capture cannot be ended."""
    streams.synchronize()
    before = streams.current_stream()
    streams.set_stream(stream or streams.Stream())
    cuda_graph.capture_begin(pool)
    try:
        yield
    finally:
        cuda_graph.capture_end()
        streams.set_stream(before)


def rerun(compute: Callable[[], Any], results: list[Tensor]) -> Callable[[], None]:
    """Return a step that computes again, into the memory of the first results."""

    def step() -> None:
        again = [leaf for leaf in torch.utils._pytree.tree_leaves(compute()) if isinstance(leaf, Tensor)]
        for first, new in zip(results, again, strict=True):
            first.copy_(new)

    return step
