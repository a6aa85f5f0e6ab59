"""Each does in one autograd node what a layer's own forward does in several."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


class RmsNorm(torch.autograd.Function):
    """In fp32. Only the input is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        mean_square = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / x.shape[-1]
        scale = (mean_square + eps).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        normed: Tensor = wide * scale
        return normed.mul_(weight.float()).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        d_out, wide, needed = (
            d_out.float().contiguous(),
            weight.float(),
            [True, ctx.needs_input_grad[1], False],
        )
        # Layer norm's one kernel, told that the mean is 0. What it takes off for the mean is put back.
        d_x, d_weight, _ = aten.native_layer_norm_backward(
            d_out, x.float(), x.shape[-1:], torch.zeros_like(scale), scale, wide, None, needed
        )
        d_x += (d_out @ wide)[..., None] * (scale / x.shape[-1])
        return d_x.to(x.dtype), d_weight.to(weight.dtype) if needed[1] else None, None


class GatedSilu(torch.autograd.Function):
    """silu(gate) * up, without keeping silu(gate)."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        d_gate = d_out * up
        return aten.silu_backward(d_gate, gate, grad_input=d_gate), F.silu(gate).mul_(d_out)


class LowRank(torch.autograd.Function):
    """A frozen linear layer and its adapter, whose products are added inside the matmuls."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
    ) -> Tensor:
        narrow = F.linear(x, a) * scale
        ctx.save_for_backward(x, narrow, weight, a, b)
        ctx.scale = scale
        return F.linear(narrow, b, bias).addmm_(x, weight.T)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, narrow, weight, a, b = ctx.saved_tensors
        d_narrow = d_out @ b * ctx.scale
        d_x = (d_narrow @ a).addmm_(d_out, weight) if ctx.needs_input_grad[0] else None
        return d_x, None, None, d_narrow.T @ x, d_out.T @ narrow, None
