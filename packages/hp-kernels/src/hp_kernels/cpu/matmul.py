"""A layer's rows times its weight: matmul.cpp on the CPUs where that is faster, else torch's."""

import functools
import math
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes, is_in_torch_dispatch_mode

from hp_kernels.cpu.allocation import fresh
from hp_mesh import Kernels

KERNELS = Kernels(Path(__file__).with_suffix(".cpp"))
# With fewer rows, copying the weight is most of the work. Longer ones no longer stream from the cache.
_FEWEST_ROWS, _LONGEST_ROW = 32, 8192
# Threads share only the columns, and must be this evenly busy.
_BUSY = 0.9
_WORTH_AN_OPERATOR = 128  # the least rows and columns of a weight


def product(a: Tensor, b: Tensor, start: Tensor | None = None) -> Tensor:
    """`start + a @ b`. `start` is one row for all, or has the result's shape and becomes the result."""
    if _serves(a, b, start):
        return _own(a, b, start)
    if start is None:
        return a @ b
    return torch.addmm(start, a, b) if start.ndim == 1 else start.addmm_(a, b)


def linear_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As `F.linear` on rows, outside autograd."""
    return product(x, weight.T, bias)


def use_own_matmul(graph: GraphModule) -> GraphModule:
    """A graph pass that gives large fp32 layers hp's matmul, on the CPUs where that is faster."""
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default):
        b = node.args[1].meta["val"]
        # A weight's sizes are fixed, and a number of tokens is not.
        large = all(isinstance(size, int) and size >= _WORTH_AN_OPERATOR for size in b.shape)
        with _disable_current_modes():
            if large and b.is_cpu and b.dtype == torch.float32 and _block_columns():
                node.target = torch.ops.hp.product.default
    return graph


@torch.library.custom_op("hp::product", mutates_args=())
def _as_operator(a: Tensor, b: Tensor) -> Tensor:
    return product(a, b)


@_as_operator.register_fake
def _result_like(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1])


def _own(a: Tensor, b: Tensor, start: Tensor | None) -> Tensor:
    in_place = start if start is not None and start.ndim == 2 else None
    out = fresh(a, (len(a), b.shape[1])) if in_place is None else in_place
    pitch = 0 if in_place is None else b.shape[1]
    KERNELS(
        "matmul", a.contiguous(), b, *b.stride(), start, pitch, out, len(a), *b.shape, torch.get_num_threads()
    )
    return out


def _serves(a: Tensor, b: Tensor, start: Tensor | None) -> bool:
    """A dispatch mode, as of selective recomputation or a dry run, has to see the matmul."""
    (rows, depth), columns, threads = a.shape, b.shape[1], torch.get_num_threads()
    every = (a, b) if start is None else (a, b, start)
    return (
        rows >= _FEWEST_ROWS
        and 0 < depth == len(b) <= _LONGEST_ROW
        and depth % 8 == columns % 8 == 0
        and all(
            type(one) in (Tensor, nn.Parameter) and one.is_cpu and one.dtype == torch.float32 for one in every
        )
        and a.stride(1) == 1
        and 1 in b.stride()
        and (start is None or (start.is_contiguous() and start.shape in ((columns,), (rows, columns))))
        and not is_in_torch_dispatch_mode()
        and (block := _block_columns()) > 0
        and columns >= _BUSY * math.ceil(columns / block / threads) * threads * block > 0
    )


@functools.cache
def _block_columns() -> int:
    """What a thread takes at a time, or 0 if the kernel is not for this CPU."""
    block = 0 if KERNELS.fault or not torch.backends.mkl.is_available() else KERNELS("block_columns")
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(size, 1600, generator=generator, device="cpu") for size in (7, 88))
    for right in (b.T, b.T.contiguous()) if block else ():
        expected = a @ right
        if not (_own(a, right, None) - expected).norm() <= 1e-5 * expected.norm():
            warnings.warn("the CPU's matmul kernel is off, since it differs from torch's", stacklevel=1)
            return 0
    return block
