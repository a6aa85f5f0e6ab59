"""CUDA graphs. A capture records operators with their addresses, and leaves no result; a replay runs them."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hp_testkit.cuda import streams
from hp_testkit.cuda.memory import Allocator, Block
from hp_testkit.cuda.state import DeviceFault, count_launch, state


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
        self.peak = 0

    def capture_begin(self, *_: Any, **__: Any) -> None:
        if streams.current_stream() is streams.DEFAULT:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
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
        self._pool = Block(self.peak - Allocator.live)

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

    def pool(self) -> tuple[int, int]:
        return 0, id(self)


@contextmanager
def graph(cuda_graph: CUDAGraph, pool: object = None, stream: Any = None, **_: Any) -> Iterator[None]:
    streams.synchronize()
    with streams.on_stream(stream or streams.Stream()):
        cuda_graph.capture_begin()
        try:
            yield
        finally:
            cuda_graph.capture_end()


def rerun(compute: Callable[[], Any], results: list[Tensor]) -> Callable[[], None]:
    """Return a step that computes again, into the memory of the first results."""

    def step() -> None:
        again = [leaf for leaf in torch.utils._pytree.tree_leaves(compute()) if isinstance(leaf, Tensor)]
        for first, new in zip(results, again, strict=True):
            first.copy_(new)

    return step
