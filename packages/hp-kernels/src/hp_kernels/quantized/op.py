"""Operators on packed weights. They are opaque, or a compiler would keep the decoded weight for backward."""

import math
import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from hp_kernels.quantized.formats import FORMATS, FourBit, WeightFormat
from hp_kernels.self_check import SelfCheck, random_tensors, require_close
from hp_mesh import traits_of

_LARGE = 1 << 23
_FEW_ROWS = 64  # With more, decoding the weight costs little beside the matmul.
_buffer = threading.local()


def dequantize(packed: Tensor, weight_format: WeightFormat, dtype: torch.dtype) -> Tensor:
    """Return the weight that `packed` holds."""
    weight: Tensor = _dequantize(packed, weight_format.key, dtype)
    return weight


def dequantize_briefly(packed: Tensor, weight_format: WeightFormat, dtype: torch.dtype) -> Tensor:
    """Return the weight for one matmul in eager code. This thread's next call may overwrite it.

    On a CPU, each large weight would leave a hole in the heap that saved activations then split, so all
    share one buffer.
    """
    size = math.prod(weight_format.shape) * dtype.itemsize
    if type(packed) not in (Tensor, Parameter):
        return dequantize(packed, weight_format, dtype)
    if not packed.is_cpu or size < _LARGE:
        return weight_format.decode(packed, dtype)
    if len(vars(_buffer).get("bytes", ())) < size:
        _buffer.bytes = torch.empty(size, dtype=torch.uint8)
    return weight_format.decode(packed, dtype, _buffer.bytes[:size].view(dtype))


def quantized_matmul(x: Tensor, packed: Tensor, weight_format: WeightFormat, *, transposed: bool) -> Tensor:
    """Return `x @ weight`, or `x @ weight.T`. The backward decodes the weight anew, and none is kept."""
    out: Tensor = _matmul(x.reshape(-1, x.shape[-1]), packed, weight_format.key, transposed)
    return out if x.ndim == 2 else out.view(*x.shape[:-1], out.shape[-1])


def quantized_workspace(arguments: Mapping[str, Any]) -> list[int]:
    """Return the bytes of the weight that one call of `hp::quantized_matmul` decodes, by its arguments."""
    return [math.prod(FORMATS[arguments["key"]].shape) * arguments["x"].element_size()]


@torch.library.custom_op("hp::dequantize", mutates_args=())
def _dequantize(packed: Tensor, key: str, dtype: torch.dtype) -> Tensor:
    return FORMATS[key].decode(packed, dtype)


@_dequantize.register_fake
def _fake_weight(packed: Tensor, key: str, dtype: torch.dtype) -> Tensor:
    return packed.new_empty(FORMATS[key].shape, dtype=dtype)


@torch.library.custom_op("hp::quantized_matmul", mutates_args=())
def _matmul(x: Tensor, packed: Tensor, key: str, transposed: bool) -> Tensor:
    stored = FORMATS[key]
    if (
        transposed
        and 0 < len(x) <= _FEW_ROWS
        and isinstance(stored, FourBit)
        and _is_fused(x, packed, stored)
    ):
        return stored.multiply(x, packed)
    weight = dequantize_briefly(packed, stored, x.dtype)
    return x @ (weight.T if transposed else weight)


def _is_fused(x: Tensor, packed: Tensor, stored: FourBit) -> bool:
    if not (traits_of(x.device).cuda_libraries and x.itemsize == 2 and stored.multiplies):
        return False
    # A misaligned load would end the process, and not only fail a trial.
    is_aligned = not (packed.data_ptr() % 16 or x.data_ptr() % 16)
    return is_aligned and _FUSED.passes(x.device, x.dtype, stored.kind, stored.block, stored.nested_block)


def _try_fused(device: torch.device, dtype: torch.dtype, kind: str, block: int, nested_block: int) -> None:
    stored = FourBit((96, 4 * block), dtype, kind, block, nested_block)
    weight, x = random_tensors((stored.shape, (_FEW_ROWS, stored.shape[1])), device, dtype)
    packed = stored.encode(weight).to(device)
    # The library has a kernel for each range of sizes.
    for rows in (x[:1], x[:7], x):
        require_close("it", [stored.multiply(rows, packed)], [rows @ stored.decode(packed, dtype).T], 2e-2)


_FUSED = SelfCheck("the 4-bit matmul for few tokens is off on {0}, which is slower", _try_fused)


@_matmul.register_fake
def _fake_product(x: Tensor, packed: Tensor, key: str, transposed: bool) -> Tensor:
    return x.new_empty(x.shape[0], FORMATS[key].shape[0 if transposed else 1])


def _save_packed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, packed, ctx.key, ctx.transposed = inputs
    ctx.save_for_backward(packed)


def _matmul_backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    return _matmul(grad_output, *ctx.saved_tensors, ctx.key, not ctx.transposed), None, None, None


_matmul.register_autograd(_matmul_backward, setup_context=_save_packed)
