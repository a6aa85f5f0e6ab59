"""Sums of products in bf16 by bf16_matmul.cpp, whose structs `add_products` mirrors.

Unlike torch's, it needs no new code for each number of tokens, adds an adapter's product in the same pass,
and can add a weight's gradient straight to its fp32 sum.
"""

from array import array
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from hp_kernels._compat import cpu_has_amx, is_in_torch_dispatch_mode
from hp_kernels.self_check import (
    CPU_KERNELS_OFF,
    SelfCheck,
    UnsupportedMachine,
    random_tensors,
    require_built,
    require_close,
)
from hp_mesh import Kernels

Product = tuple[Tensor, Tensor]  # [rows, depth] and [depth, columns]

KERNELS = Kernels(Path(__file__).with_suffix(".cpp"))
_PACKED_ROWS, _PANEL, _DEPTH = 48, 64, 2048
_PLAIN = (Tensor, nn.Parameter)


def is_supported(products: Sequence[Product]) -> bool:
    """Return whether the kernel takes these products. It trusts every address, so no subclass will do."""
    for a, b in products:
        for one in (a, b):
            if one.dtype != torch.bfloat16 or type(one) not in _PLAIN or not one.is_cpu:
                return False
            if 1 not in one.stride() or not one.numel():
                return False
    # Selective recomputation and the memory estimate are dispatch modes, and have to see the matmul.
    return not is_in_torch_dispatch_mode() and CHECK.passes()


def add_products(
    out: Tensor, products: Sequence[Product], *, adds: bool, bias: Tensor | None = None
) -> Tensor:
    """Write the sum of one or two products to `out`, or add it. `out` is contiguous, in bf16 or fp32."""
    (rows, columns), threads = out.shape, torch.get_num_threads()
    call, buffers, pairs = array("q"), [], 0
    for a, b in products:
        depth = a.shape[1]
        if (a.shape[0], *b.shape) != (rows, depth, columns):
            raise ValueError(f"{tuple(a.shape)} by {tuple(b.shape)} does not give {(rows, columns)}")
        packed, pairs = 0, pairs + (depth + 1) // 2
        if a.stride(1) != 1 or depth % 2:
            size = -(-rows // _PACKED_ROWS) * _PACKED_ROWS * ((depth + 1) // 2)
            buffers.append(torch.empty(size, dtype=torch.int32, device="cpu"))
            packed = buffers[-1].data_ptr()
        call.extend((a.data_ptr(), *a.stride(), b.data_ptr(), *b.stride(), depth, packed))
    partial = out.new_empty(threads * rows * _PANEL, dtype=torch.float32) if 2 * pairs > _DEPTH else None
    call.extend([0] * (16 - len(call)))
    call.extend(
        (len(products), rows, columns, threads, out.data_ptr(), 0 if bias is None else bias.data_ptr())
    )
    call.extend((out.dtype == torch.float32, adds, 0 if partial is None else partial.data_ptr()))
    KERNELS("matmul", call.buffer_info()[0])
    return out


def _trial() -> None:
    require_built(KERNELS)
    if not KERNELS("is_for_this_cpu") or cpu_has_amx():
        raise UnsupportedMachine("torch's matmul is no slower here")
    shapes = (13, 2101), (2101, 83), (13, 6), (6, 83)
    a, b, c, d = random_tensors(shapes, torch.device("cpu"), torch.bfloat16)
    expected = a.float() @ b.float() + c.float() @ d.float()
    for left, right in ((a, b), (a.T.contiguous().T, b.T.contiguous().T)):
        found = add_products(torch.empty_like(expected), [(left, right), (c, d)], adds=False)
        require_close("the matmul", [found], [expected], 1e-5)


CHECK = SelfCheck(CPU_KERNELS_OFF, _trial)
