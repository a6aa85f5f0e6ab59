"""Each does in one autograd node what a layer's own forward does in several, and keeps less."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hp_kernels.cpu import tokenwise as rows
from hp_kernels.cpu.matmul import linear_forward, product
from hp_kernels.gradient_sums import gradient_sum


class _Recipe(NamedTuple):
    """How to make a tensor again from ones that are kept anyway, so that a linear layer need not keep it."""

    make: Callable[..., Tensor]
    parts: Sequence[Tensor]
    version: int


def _with_recipe(out: Tensor, make: Callable[..., Tensor], *parts: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        vars(out)["_hp_recipe"] = _Recipe(make, [part.detach() for part in parts], out._version)
    return out


def _recipe_of(x: Tensor) -> _Recipe:
    recipe: _Recipe | None = vars(x).get("_hp_recipe")
    # A change in place makes it another tensor.
    return recipe if recipe and recipe.version == x._version else _Recipe(Tensor.detach, [x], 0)


def fused_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    # A copy, since FSDP may free the weight before a later block's backward needs it.
    kept = weight.detach().clone()
    return _with_recipe(_RmsNorm.apply(x, weight, eps), partial(rows.normed, eps=eps), x, kept)


def fused_gated_activation(x: Tensor, up: Tensor | None, activation: str) -> Tensor:
    kind = {"silu": rows.SILU, "gelu_tanh": rows.TANH_GELU}[activation]
    out = _Gate.apply(x, up, kind)
    if up is None:
        return _with_recipe(out, partial(rows.gated, up=None, kind=kind), x)
    return _with_recipe(out, partial(rows.gated, kind=kind), x, up)


def fused_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out: Tensor = _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias, _recipe_of(x))
    return out.view(*x.shape[:-1], len(weight))


def fused_lora_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
) -> Tensor:
    """A frozen linear layer and its adapter, whose products are added inside the matmuls."""
    x = x.to(a.dtype)
    out: Tensor = _LowRank.apply(x.reshape(-1, x.shape[-1]), weight, bias, a, b, scale, _recipe_of(x))
    return out.view(*x.shape[:-1], len(b))


def fused_embedding(ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
    if not (torch.is_grad_enabled() and gradient_sum(weight)):
        return F.embedding(ids, weight, padding)
    out: Tensor = _Embedding.apply(ids, weight, padding)
    return out


def fused_rope(own: Callable[..., Any], *given: Any, **named: Any) -> Any:
    """For a family's `own` function of queries and keys [batch, heads, tokens, width], cosines and sines."""
    if len(given) == 4 and not named and all(isinstance(one, Tensor) and one.ndim > 2 for one in given):
        (*both, cos, sin), fixed = given, not any(one.requires_grad for one in given[2:])
        by_token = [x.transpose(1, 2) for x in both]
        if fixed and all(rows.can_rotate(x, cos, sin) for x in by_token):
            return tuple(_Rope.apply(x, cos, sin).transpose(1, 2) for x in by_token)
    return own(*given, **named)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return rows.rotated(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return rows.rotated(d_out, *ctx.saved_tensors, back=True), None, None


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return rows.normed(x, weight, eps)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return *rows.norm_gradients(d_out, x, weight, ctx.eps), None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor | None, kind: rows.Activation) -> Tensor:
        ctx.save_for_backward(x, up)
        ctx.kind = kind
        return rows.gated(x, up, kind)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, up = ctx.saved_tensors
        return *rows.gate_gradients(d_out, x, up, ctx.kind), None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, recipe: _Recipe) -> Tensor:
        ctx.save_for_backward(weight, *(recipe.parts if ctx.needs_input_grad[1] else ()))
        ctx.make, ctx.total = recipe.make, gradient_sum(weight)
        return linear_forward(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        weight, *parts = ctx.saved_tensors
        of_x, of_weight, of_bias, _ = ctx.needs_input_grad
        d_weight = None
        if of_weight:
            x = ctx.make(*parts).reshape(-1, weight.shape[1])
            if ctx.total and x.dtype == torch.float32:
                ctx.total().addmm_(d_out.T, x)
            else:
                d_weight = d_out.T @ x
        return product(d_out, weight) if of_x else None, d_weight, d_out.sum(0) if of_bias else None, None


class _LowRank(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor,
        b: Tensor,
        scale: float,
        recipe: _Recipe,
    ) -> Tensor:
        narrow = F.linear(x, a) * scale
        ctx.save_for_backward(narrow, weight, a, b, *recipe.parts)
        ctx.scale, ctx.make = scale, recipe.make
        return product(x, weight.T, linear_forward(narrow, b, bias))

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        narrow, weight, a, b, *parts = ctx.saved_tensors
        d_narrow = d_out @ b * ctx.scale
        d_x = product(d_out, weight, product(d_narrow, a)) if ctx.needs_input_grad[0] else None
        x = ctx.make(*parts).reshape(-1, weight.shape[1])
        return d_x, None, None, d_narrow.T @ x, d_out.T @ narrow, None, None


class _Embedding(torch.autograd.Function):
    """Its gradient is a few rows, and no table of zeros is made around them."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.total, ctx.padding = gradient_sum(weight), padding
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[None, None, None]:
        ids, d_rows = ctx.saved_tensors[0].flatten(), d_out.reshape(-1, d_out.shape[-1]).float()
        if ctx.padding is not None:
            d_rows = d_rows.masked_fill((ids == ctx.padding)[:, None], 0)
        ctx.total().index_add_(0, ids, d_rows)
        return None, None, None
