"""The product of tokens and a weight: by hp's kernels on the CPUs where those are faster, or by torch."""

import functools
import math
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from hp_kernels._compat import is_in_torch_dispatch_mode
from hp_kernels.cpu import bf16_matmul, few_rows
from hp_kernels.cpu.allocation import new_output
from hp_kernels.cpu.bf16_matmul import Product
from hp_kernels.in_graphs import in_graphs
from hp_kernels.self_check import (
    CPU_KERNELS_OFF,
    SelfCheck,
    UnsupportedMachine,
    random_tensors,
    require_built,
    require_close,
)
from hp_mesh import Kernels, traits_of

KERNELS = Kernels(Path(__file__).with_suffix(".cpp"))
# With fewer rows, copying the weight is most of the work. Longer rows no longer stream from the cache.
_MIN_ROWS, _MAX_DEPTH = 32, 8192
# Threads share only the columns, and must be this evenly busy.
_MIN_UTILIZATION = 0.9
# In a graph, a weight with fewer rows or columns is not worth the call of a custom operator.
_MIN_SIZE_IN_GRAPH = 128
_BLOCK, _CACHED_ROWS = 1 << 21, 3072
# So few columns, as an adapter's B has, fill the kernel's vectors better as rows.
_NARROW = 16
# For so few tokens, as in generation, other kernels spend much of their time on rearranging a large weight.
_FEW_ROWS, _LARGE_WEIGHT = 48, 1 << 16


def addmm(start: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """Return `start + a @ b`. `start` is one row for all, or has the result's shape and is overwritten."""
    if _is_supported(start, a, b):
        return _cpp_addmm(start, a, b)
    if _has_few_rows(start, a, b):
        return few_rows.multiply(_output(start, a, b)[0], start, a.contiguous(), b)
    if _is_for_bf16_kernel(start, [(a, b)]):
        return _bf16_addmm(start, [(a, b)])
    if start is None:
        return a @ b
    return torch.addmm(start, a, b) if start.ndim == 1 else start.addmm_(a, b)


def multiply_into(out: Tensor, a: Tensor, b: Tensor) -> None:
    """Write `a @ b` to `out`, which is contiguous."""
    if bf16_matmul.is_supported([(a, b)]):
        bf16_matmul.add_products(out, [(a, b)], adds=False)
    else:
        torch.mm(a, b, out=out)


def _fake_product(_: Tensor | None, a: Tensor, b: Tensor, *__: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1])


@in_graphs("hp::product", "(Tensor? bias, Tensor a, Tensor b) -> Tensor", _fake_product)
def product(bias: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """Return `bias + a @ b` as a new tensor."""
    return addmm(bias, a, b)


@in_graphs(
    "hp::sum_of_two", "(Tensor? bias, Tensor a, Tensor b, Tensor c, Tensor d) -> Tensor", _fake_product
)
def sum_of_two(bias: Tensor | None, a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    """Return `bias + a @ b + c @ d`. The last is the large one, and is added in its matmul to save a pass."""
    if _is_for_bf16_kernel(bias, [(c, d), (a, b)]):
        return _bf16_addmm(bias, [(c, d), (a, b)])
    return addmm(addmm(bias, a, b), c, d)


@in_graphs("hp::add_product", "(Tensor total, Tensor a, Tensor b, Tensor? overwrite=None) -> ()")
def add_product(total: Tensor, a: Tensor, b: Tensor, overwrite: bool | Tensor | None = None) -> None:
    """Add `a @ b` to an fp32 sum. With `overwrite` the sum counts as zero, whatever its memory holds."""
    if total.is_contiguous() and bf16_matmul.is_supported([(a, b)]):
        if b.shape[1] > _NARROW or len(a) <= _NARROW:
            # The kernel reads `a` once for every 64 columns, so a head's must come in parts that stay cached.
            for start in range(0, len(a), _CACHED_ROWS):
                part = slice(start, start + _CACHED_ROWS)
                bf16_matmul.add_products(total[part], [(a[part], b)], adds=not overwrite)
        else:
            turned = bf16_matmul.add_products(total.new_empty(total.T.shape), [(b.T, a.T)], adds=False)
            (total.copy_ if overwrite else total.add_)(turned.T)
    elif a.dtype == torch.float32:
        total.addmm_(a, b, beta=not overwrite)
    elif has_fp32_output(a):
        torch.addmm(total, a, b, torch.float32, beta=not overwrite, out=total)
    else:
        # Whole, the product and its copy in fp32 would take 6 bytes an element. Fake tensors pay by the call.
        rows = max(1, _BLOCK // b.shape[1]) if a.is_cpu and type(a) is Tensor else len(a)
        for part, own in zip(total.split(rows), a.split(rows), strict=True):
            (part.copy_ if overwrite else part.add_)(own @ b)


def has_fp32_output(a: Tensor) -> bool:
    """Return whether torch can add a product in this 16-bit type straight to an fp32 sum on its device."""
    return traits_of(a.device).matmuls_into_fp32 and FP32_OUTPUT.passes(a.device, a.dtype)


def linear_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.linear` of `x` [tokens, width], outside autograd, for code that makes its own gradients."""
    return product(bias, x, weight.T)


def use_own_matmul(graph: GraphModule) -> GraphModule:
    """Rewrite a graph so that its large layers use hp's matmuls, on the CPUs where those are faster."""
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default):
        b = node.args[1].meta["val"]
        # A weight's sizes are fixed, and a number of tokens is not.
        large = all(isinstance(size, int) and size >= _MIN_SIZE_IN_GRAPH for size in b.shape)
        check = {torch.float32: CHECK, torch.bfloat16: bf16_matmul.CHECK}.get(b.dtype)
        if large and b.is_cpu and check and check.passes():
            node.target, node.args = torch.ops.hp.product.default, (None, *node.args)
    return graph


def _is_for_bf16_kernel(start: Tensor | None, products: list[Product]) -> bool:
    return bf16_matmul.is_supported(products) and (
        start is None or (start.dtype == torch.bfloat16 and start.is_contiguous() and start.is_cpu)
    )


def _bf16_addmm(start: Tensor | None, products: list[Product]) -> Tensor:
    if start is not None and start.ndim == 2:
        return bf16_matmul.add_products(start, products, adds=True)
    a, b = products[0]
    return bf16_matmul.add_products(new_output(a, (len(a), b.shape[1])), products, adds=False, bias=start)


def _cpp_addmm(start: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    out, pitch = _output(start, a, b)
    KERNELS(
        "matmul", a.contiguous(), b, *b.stride(), start, pitch, out, len(a), *b.shape, torch.get_num_threads()
    )
    return out


def _output(start: Tensor | None, a: Tensor, b: Tensor) -> tuple[Tensor, int]:
    """Return where a kernel writes, and how far apart the rows of `start` lie."""
    if start is not None and start.ndim == 2:
        return start, b.shape[1]
    return new_output(a, (len(a), b.shape[1])), 0


def _are_plain(start: Tensor | None, a: Tensor, b: Tensor) -> bool:
    every, shapes = (a, b) if start is None else (a, b, start), (b.shape[1:], (len(a), b.shape[1]))
    return (
        all(type(t) in (Tensor, nn.Parameter) and t.is_cpu and t.dtype == a.dtype for t in every)
        and a.shape[1] == len(b)
        and (start is None or (start.is_contiguous() and start.shape in shapes))
        # Selective recomputation and the memory estimate are dispatch modes, and have to see the matmul.
        and not is_in_torch_dispatch_mode()
    )


def _has_few_rows(start: Tensor | None, a: Tensor, b: Tensor) -> bool:
    return (
        len(a) <= _FEW_ROWS
        and b.numel() >= _LARGE_WEIGHT
        and _are_plain(start, a, b)
        and few_rows.takes(a, b)
    )


def _is_supported(start: Tensor | None, a: Tensor, b: Tensor) -> bool:
    (rows, depth), columns, threads = a.shape, b.shape[1], torch.get_num_threads()
    return (
        rows >= _MIN_ROWS
        and 0 < depth <= _MAX_DEPTH
        and depth % 8 == columns % 8 == 0
        and a.dtype == torch.float32
        and _are_plain(start, a, b)
        and a.stride(1) == 1
        and 1 in b.stride()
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


def _try_fp32_output(device: torch.device, dtype: torch.dtype) -> None:
    a, b, start = random_tensors([(40, 24), (40, 32), (24, 32)], device, dtype)
    total = start.float()
    torch.addmm(total, a.T, b, torch.float32, out=total)
    require_close("it", [total], [start.float() + a.T.float() @ b.float()], 2e-3)


CHECK = SelfCheck(CPU_KERNELS_OFF, _trial)
FP32_OUTPUT = SelfCheck("matmuls into fp32 sums are off on {0}, which is slower", _try_fp32_output)
