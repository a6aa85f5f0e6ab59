"""A step as a CUDA graph. It has run only on emulated cards."""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class CudaGraph:
    """A graph holds addresses, so it serves new values in the same memory, and no other memory."""

    def __init__(
        self, step: Callable[[], Sequence[Tensor]], variables: Sequence[Tensor], beside: "CudaGraph | None"
    ) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._places = [(weakref.ref(one.untyped_storage()), one.data_ptr()) for one in variables]
        pool = beside._graph.pool() if beside else None
        # Other threads, such as NCCL's watchdog, may call CUDA meanwhile.
        with (
            torch.cuda.device(variables[0].device),
            torch.cuda.graph(self._graph, pool, capture_error_mode="thread_local"),
        ):
            self._results = step()

    def __call__(self) -> Sequence[Tensor]:
        self._graph.replay()
        return self._results

    def bind(self, variables: Sequence[Tensor]) -> bool:
        return len(variables) == len(self._places) and all(
            storage() is one.untyped_storage() and address == one.data_ptr()
            for one, (storage, address) in zip(variables, self._places, strict=True)
        )

    def unbind(self) -> None:
        """Free the graph, since its working memory is part of it."""
        self._places, self._results = [], ()
        self._graph.reset()
