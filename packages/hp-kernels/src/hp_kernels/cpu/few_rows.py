"""The product of a few tokens and a weight, or each group's weight, by few_rows.cpp."""

from pathlib import Path

import torch
from torch import Tensor

from hp_kernels._compat import cpu_has_amx
from hp_kernels.quantized.formats import FourBit, bitsandbytes
from hp_kernels.self_check import CPU_KERNELS_OFF, SelfCheck, random_tensors, require_built, require_close
from hp_mesh import Kernels

KERNELS = Kernels(Path(__file__).with_suffix(".cpp"))
_ROWS_BESIDE_AMX = 8  # With more, arithmetic is the work, and torch's matmul has the matrix units for it.


def takes(a: Tensor, b: Tensor) -> bool:
    """Return whether the kernel suits `a` [rows, depth] and a weight's transpose, [..., depth, columns]."""
    return (
        a.dtype == b.dtype
        and (a.dtype == torch.float32 or (a.dtype == torch.bfloat16 and not _is_for_amx(a, b)))
        and bool(a.numel() and b.numel())
        and b.mT.is_contiguous()
        and CHECK.passes()
    )


def _is_for_amx(a: Tensor, b: Tensor) -> bool:
    return len(a) > _ROWS_BESIDE_AMX * b.shape[:-2].numel() and cpu_has_amx()


def multiply(out: Tensor, start: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """Write `start + a @ b` to `out`. All but `b` are contiguous, and `start` is one row or all of them."""
    pitch = b.shape[1] if start is not None and start.ndim == 2 else 0
    KERNELS("few_rows", a, b, start, pitch, out, len(a), *b.shape, *_settings(a))
    return out


def multiply_groups(out: Tensor, a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """Multiply the rows of `a` up to each of `ends` [groups], in int32, by that group's matrix of `b`."""
    KERNELS("grouped", a, b, ends, len(b), out, len(a), *b.shape[1:], *_settings(a))
    return out


def takes_packed(a: Tensor, stored: FourBit) -> bool:
    """Return whether the kernel decodes a weight of this format as it multiplies."""
    types = (torch.float32, torch.bfloat16)
    is_known = stored.multiplies and stored.block == 64 and stored.dtype in types
    return is_known and a.dtype in types and bool(a.numel()) and CHECK.passes()


def multiply_packed(out: Tensor, a: Tensor, packed: Tensor, stored: FourBit) -> Tensor:
    """Write `a @ weight.T` to `out`. Both are contiguous."""
    parts, values = stored.parts(packed), bitsandbytes().get_4bit_type(stored.kind, "cpu")
    nested = (parts.get(name) for name in ("nested_map", "nested_scales", "offset"))
    sizes = len(a), *stored.shape, stored.dtype == torch.bfloat16, *_settings(a)
    KERNELS("four_bit", a, parts["codes"], parts["scales"], values, *nested, out, sizes)
    return out


def _settings(a: Tensor) -> tuple[int, int]:
    return a.dtype == torch.bfloat16, torch.get_num_threads()


def _trial() -> None:
    require_built(KERNELS)
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 5e-3)):
        a, weight, bias = random_tensors([(7, 83), (23, 83), (23,)], torch.device("cpu"), dtype)
        expected = a.float() @ weight.float().T + bias
        require_close("the matmul", [multiply(a.new_empty(7, 23), bias, a, weight.T)], [expected], tolerance)


CHECK = SelfCheck(CPU_KERNELS_OFF, _trial)
