"""The product of tokens and a weight: by matmul.cpp on the CPUs where that is faster, or else by torch."""

import functools
import math
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from hp_kernels._compat import is_in_torch_dispatch_mode
from hp_kernels.cpu.allocation import new_output
from hp_kernels.self_check import (
    CPU_KERNELS_OFF,
    SelfCheck,
    UnsupportedMachine,
    random_tensors,
    require_built,
    require_close,
)
from hp_mesh import Kernels

KERNELS = Kernels(Path(__file__).with_suffix(".cpp"))
# With fewer rows, copying the weight is most of the work. Longer rows no longer stream from the cache.
_MIN_ROWS, _MAX_DEPTH = 32, 8192
# Threads share only the columns, and must be this evenly busy.
_MIN_UTILIZATION = 0.9
# In a graph, a weight with fewer rows or columns is not worth the call of a custom operator.
_MIN_SIZE_IN_GRAPH = 128


def addmm(start: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """Return `start + a @ b`. `start` is one row for all, or has the result's shape and is overwritten."""
    if _is_supported(start, a, b):
        return _cpp_addmm(start, a, b)
    if start is None:
        return a @ b
    return torch.addmm(start, a, b) if start.ndim == 1 else start.addmm_(a, b)


def linear_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.linear` of `x` [tokens, width], outside autograd, for code that makes its own gradients."""
    return addmm(bias, x, weight.T)


def use_own_matmul(graph: GraphModule) -> GraphModule:
    """Rewrite a graph so that its large fp32 layers use hp's matmul, on the CPUs where that is faster."""
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default):
        b = node.args[1].meta["val"]
        # A weight's sizes are fixed, and a number of tokens is not.
        large = all(isinstance(size, int) and size >= _MIN_SIZE_IN_GRAPH for size in b.shape)
        if large and b.is_cpu and b.dtype == torch.float32 and CHECK.passes():
            node.target = torch.ops.hp.product.default
    return graph


@torch.library.custom_op("hp::product", mutates_args=())
def _product(a: Tensor, b: Tensor) -> Tensor:
    return addmm(None, a, b)


@_product.register_fake
def _fake_product(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1])


def _cpp_addmm(start: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    in_place = start if start is not None and start.ndim == 2 else None
    out = new_output(a, (len(a), b.shape[1])) if in_place is None else in_place
    pitch = 0 if in_place is None else b.shape[1]
    KERNELS(
        "matmul", a.contiguous(), b, *b.stride(), start, pitch, out, len(a), *b.shape, torch.get_num_threads()
    )
    return out


def _is_supported(start: Tensor | None, a: Tensor, b: Tensor) -> bool:
    (rows, depth), columns, threads = a.shape, b.shape[1], torch.get_num_threads()
    every = (a, b) if start is None else (a, b, start)
    return (
        rows >= _MIN_ROWS
        and 0 < depth == len(b) <= _MAX_DEPTH
        and depth % 8 == columns % 8 == 0
        and all(
            type(one) in (Tensor, nn.Parameter) and one.is_cpu and one.dtype == torch.float32 for one in every
        )
        and a.stride(1) == 1
        and 1 in b.stride()
        and (start is None or (start.is_contiguous() and start.shape in ((columns,), (rows, columns))))
        # Selective recomputation and the memory estimate are dispatch modes, and have to see the matmul.
        and not is_in_torch_dispatch_mode()
        and CHECK.passes()
        and (block := _block_columns()) > 0
        and columns >= _MIN_UTILIZATION * math.ceil(columns / block / threads) * threads * block > 0
    )


@functools.cache
def _block_columns() -> int:
    """Return how many columns a thread takes at a time, or 0 if the kernel is not for this CPU."""
    return KERNELS("block_columns")


def _trial() -> None:
    require_built(KERNELS)
    if not (torch.backends.mkl.is_available() and _block_columns()):
        raise UnsupportedMachine("torch's matmul is no slower here")
    a, weight = random_tensors([(7, 1600), (88, 1600)], torch.device("cpu"), torch.float32)
    for b in (weight.T, weight.T.contiguous()):
        require_close("the matmul", [_cpp_addmm(None, a, b)], [a @ b], 1e-5)


CHECK = SelfCheck(CPU_KERNELS_OFF, _trial)
