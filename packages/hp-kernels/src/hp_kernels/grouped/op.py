"""The grouped matmul as custom operators, for the GPUs on which torch's own makes the host wait.

torch's reads the experts' sizes and launches a matmul for each. By estimate, Qwen3-30B-A3B's 128 experts take
1 to 2 ms to launch, and 0.7 ms of an A100's arithmetic for 4,096 tokens. Triton needs one launch and no copy.
But it gives a T4 no tensor cores, which are 8 times as fast as the rest, so that card multiplies tiles. In
FLOPs and bytes, those cost about 3 times the bare products of that model, and twice granite-3.1-1b-a400m's.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hp_kernels.grouped import tiles
from hp_kernels.self_check import SelfCheck, random_tensors, require_close, require_compiler
from hp_mesh import traits_of

_ROWS_PER_EXPERT = (19, 0, 1, 150, 0)  # in the trial


def grouped_matmul(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's rows by its matrix, without a read by the host, in the backward pass too.

    `x` is [rows, in], sorted by expert, and `weights` is [experts, in, out], with any strides. `ends` is
    int32 [experts], on the device: the row after each expert's last. The last end is the number of rows.
    """
    if not (x.ndim == 2 and weights.ndim == 3 and weights.shape[:2] == (*ends.shape, x.shape[1])):
        given = ", ".join(str(tuple(tensor.shape)) for tensor in (x, weights, ends))
        raise ValueError(f"expected [rows, in], [experts, in, out] and [experts]; got {given}")
    out: Tensor = _product(x, weights, ends)
    return out


def torch_reads_group_sizes(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether this is a GPU on which torch's own grouped matmul waits for the device."""
    if not traits_of(device).cuda_libraries:
        return False
    # This is `use_fast_path` in `_grouped_mm_cuda`, in torch's GroupedBlas.cpp.
    return dtype != torch.bfloat16 or torch.cuda.get_device_capability(device)[0] not in (9, 10)


def grouped_workspace(left: Tensor, right: Tensor, ends: Tensor) -> list[int]:
    """Return the bytes that tiles hold in place of `torch._grouped_mm(left, right, ends)`."""
    outer = right.ndim == 2
    rows, inputs = left.shape[::-1] if outer else left.shape
    held = tiles.workspace(rows, len(ends), inputs, right.shape[-1], outer=outer) if rows else 0
    return [held * left.element_size()]


def _backend(x: Tensor) -> ModuleType:
    on_tensor_cores = x.is_cuda and x.itemsize == 2 and torch.cuda.get_device_capability(x.device) >= (8, 0)
    if on_tensor_cores and _TRITON.passes(x.device, x.dtype):
        from hp_kernels.grouped import triton_kernels

        return triton_kernels
    return tiles


def _try_triton(device: torch.device, dtype: torch.dtype) -> None:
    require_compiler()
    from hp_kernels.grouped import triton_kernels

    counts = _ROWS_PER_EXPERT
    shapes = (sum(counts), 48), (len(counts), 48, 144), (sum(counts), 144)
    x, weights, y = random_tensors(shapes, device, dtype)
    ends = torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32)
    found = [triton_kernels.product(x, weights, ends), triton_kernels.product(y, weights.mT, ends)]
    runs = list(zip(x.float().split(counts), weights.float(), y.float().split(counts), strict=True))
    expected = [torch.cat([a @ w for a, w, _ in runs]), torch.cat([b @ w.T for _, w, b in runs])]
    found.append(triton_kernels.outer_products(x, y, ends))
    expected.append(torch.stack([a.T @ b for a, _, b in runs]))
    require_close("it", found, expected, 2e-2)


_TRITON = SelfCheck("Triton's grouped matmul is off on {0}, which is slower", _try_triton)


@torch.library.custom_op("hp::grouped_matmul", mutates_args=())
def _product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    if not len(x):
        return _empty_product(x, weights, ends)
    out: Tensor = _backend(x).product(x.contiguous(), weights, ends.contiguous())
    return out


@torch.library.custom_op("hp::grouped_outer_products", mutates_args=())
def _outer_products(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    if not len(left):
        return _empty_outer_products(left, right, ends).zero_()
    out: Tensor = _backend(left).outer_products(left.contiguous(), right.contiguous(), ends.contiguous())
    return out


def _empty_product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weights.shape[2])


def _empty_outer_products(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    x, weights, ends = inputs
    ctx.save_for_backward(x if weights.requires_grad else None, weights, ends)


def _backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    x, weights, ends = ctx.saved_tensors
    grad_x = _product(grad_output, weights.mT, ends) if ctx.needs_input_grad[0] else None
    if not ctx.needs_input_grad[1]:
        return grad_x, None, None
    # The gradient takes the weights' order in memory, or autograd would copy it.
    if weights.stride(1) == 1:
        return grad_x, _outer_products(grad_output, x, ends).mT, None
    return grad_x, _outer_products(x, grad_output, ends), None


_product.register_fake(_empty_product)
_outer_products.register_fake(_empty_outer_products)
_product.register_autograd(_backward, setup_context=_save)
