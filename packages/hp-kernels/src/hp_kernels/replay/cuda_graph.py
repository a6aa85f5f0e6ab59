"""A step as a CUDA graph."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor

from hp_kernels._compat import stop_allocating_to_pool

_idle_streams = defaultdict[torch.device, list[torch.cuda.Stream]](list)


class _Pool:
    """The working memory of some graphs, which only they keep: torch refuses a pool whose graphs are gone.

    cuBLAS has a workspace for each stream, which torch frees with any graph that was captured there. So the
    stream serves this pool alone, and nothing warms up on it, which leaves the workspace inside the pool.
    """

    def __init__(self, device: torch.device) -> None:
        idle = _idle_streams[device]
        self.device, self.handle = device, torch.cuda.graph_pool_handle()
        self.stream = idle.pop() if idle else torch.cuda.Stream(device)
        weakref.finalize(self, idle.append, self.stream)

    def capture(self, graph: torch.cuda.CUDAGraph, step: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        cause = None
        try:
            # torch stays on the capture's stream if it cannot end the capture, so an outer block leaves it.
            # Other threads, such as NCCL's watchdog, may call CUDA meanwhile.
            with (
                torch.cuda.device(self.device),
                torch.cuda.stream(self.stream),
                _undisturbed(),
                torch.cuda.graph(graph, self.handle, self.stream, capture_error_mode="thread_local"),
            ):
                try:
                    return step()
                except BaseException as error:
                    cause = error
                    raise
        except BaseException as error:
            # Ending a spoiled capture raises too, and says only that something went wrong before.
            raise cause or error from None
        finally:
            cause = None  # A cycle would keep the step's tensors.


class CudaGraph:
    """A graph holds addresses, so it serves new values in the same memory, and no other memory."""

    def __init__(
        self, step: Callable[[], Sequence[Tensor]], variables: Sequence[Tensor], beside: "CudaGraph | None"
    ) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._places = [(weakref.ref(one.untyped_storage()), _layout(one)) for one in variables]
        self._pool: _Pool = beside._pool if beside else _Pool(variables[0].device)
        try:
            self._results = self._pool.capture(self._graph, step)
        except BaseException:
            _recover(self._pool)
            raise

    def __call__(self) -> Sequence[Tensor]:
        self._graph.replay()
        return self._results

    def bind(self, variables: Sequence[Tensor]) -> bool:
        return len(variables) == len(self._places) and all(
            storage() is one.untyped_storage() and layout == _layout(one)
            for one, (storage, layout) in zip(variables, self._places, strict=True)
        )

    def unbind(self) -> None:
        """Free the graph, since its working memory is part of it."""
        self._places, self._results = [], ()
        self._graph.reset()


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Keep out autocast's copies of the weights, which do not last, and the collection of an old graph."""
    with ExitStack() as afterwards:
        # Compiled code guards on this switch, and compiling anew would spoil the capture.
        if torch.is_autocast_enabled("cuda"):
            afterwards.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
        if gc.isenabled():
            afterwards.callback(gc.enable)
            gc.disable()
        yield


def _recover(pool: _Pool) -> None:
    """After a spoiled capture, torch's allocator and random generator may take it to be still under way."""
    with suppress(RuntimeError):  # A newer torch has done this itself.
        stop_allocating_to_pool(pool.device, pool.handle)
    with suppress(RuntimeError):  # The generator refuses to draw until some capture ends well.
        _Pool(pool.device).capture(torch.cuda.CUDAGraph(), lambda: [torch.ones(1, device=pool.device)])
