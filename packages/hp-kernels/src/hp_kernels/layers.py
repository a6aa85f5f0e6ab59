"""Differentiable fused layers. Each is one autograd node where a model's own code makes several.

They take any tensors. Where the C++ kernels do not apply, torch's own kernels do the work. Without
gradients, norms, gates and RoPE have Triton kernels too.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hp_kernels._compat import unsafe_view, version_counter
from hp_kernels.cpu import tokenwise
from hp_kernels.cpu.matmul import add_product, addmm, linear_forward, product, sum_of_two
from hp_kernels.cpu.tokenwise import Activation
from hp_kernels.decoding import layers as inference
from hp_kernels.gradient_sums import Claim, gradient_claim, gradient_sum
from hp_kernels.in_graphs import in_graphs
from hp_kernels.quantized.formats import WeightFormat
from hp_kernels.quantized.op import dequantize_briefly, quantized_matmul


def fused_rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float = 0) -> Tensor:
    """Return the RMSNorm of `x` [..., width] times `weight + offset` [width], computed in fp32."""
    if not torch.is_grad_enabled():  # A node costs more than a few tokens' work.
        return inference.rms_norm(x, weight, eps, offset)
    weight = inference.shifted(weight, offset)
    # FSDP may free the weight before a later block's backward needs it, so the recomputation gets a copy.
    copy = weight.detach().clone()
    return _recomputable(_RmsNorm.apply(x, weight, eps), partial(tokenwise.rms_norm, eps=eps), x, copy)


def fused_gated_activation(x: Tensor, up: Tensor | None, activation: Activation) -> Tensor:
    """Return `activation(x) * up`, as in SwiGLU and GeGLU, or without `up` the activation alone."""
    if not torch.is_grad_enabled():
        return inference.gated(x, up, activation)
    out = _GatedActivation.apply(x, up, activation)
    if up is None:
        return _recomputable(out, partial(tokenwise.gated, up=None, activation=activation), x)
    return _recomputable(out, partial(tokenwise.gated, activation=activation), x, up)


def fused_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.linear(x, weight, bias)`.

    An `x` that a fused norm or activation made is not saved, but recomputed in backward. The
    weight's gradient goes straight to its `gradient_sum`, if it has one.
    """
    if not torch.is_grad_enabled():
        return _linear(x, weight, bias)
    out: Tensor = _Linear.apply(x, weight, bias, _recomputation_of(x))
    return out


def fused_lora_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a: Tensor,
    b: Tensor,
    scale: float,
    stored: WeightFormat | None = None,
) -> Tensor:
    """Return `F.linear(x, weight + scale * b @ a, bias)`. `weight` and `bias` get no gradient.

    With `stored`, `weight` is packed in that format, and is decoded for each of its two matmuls.
    """
    x = x.to(a.dtype)
    # A step of generation has one token a row. Its replay decodes this operator's weight as it multiplies.
    if stored and x.shape[1:-1] == (1,) and not torch.is_grad_enabled():
        rows = x.reshape(-1, x.shape[-1])
        base = quantized_matmul(rows, weight, stored, transposed=True)
        return _with_tokens_of(
            x, addmm(base if bias is None else base.add_(bias), addmm(None, rows, a.T).mul_(scale), b.T)
        )
    out: Tensor = _LoraLinear.apply(x, weight, bias, a, b, scale, _recomputation_of(x), stored)
    return out


def fused_embedding(ids: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
    """Return `F.embedding`. Its gradient goes straight to the weight's `gradient_sum`, if it has one."""
    if not (torch.is_grad_enabled() and gradient_sum(weight)):
        return F.embedding(ids, weight, padding_idx)
    out: Tensor = _Embedding.apply(ids, weight, padding_idx)
    return out


def fused_rope(fallback: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Return `fallback(query, key, cos, sin)`, which must be RoPE that pairs the two halves of a head.

    `query` and `key` are [batch, heads, tokens, head_dim], and `cos` and `sin` [batch, tokens, head_dim].
    The kernel takes such calls, and `fallback` all others.
    """
    if len(args) == 4 and not kwargs and all(isinstance(one, Tensor) and one.ndim > 2 for one in args):
        query, key, cos, sin = args
        by_token = query.transpose(1, 2), key.transpose(1, 2)
        if not torch.is_grad_enabled() and (rotated := inference.rope(*by_token, cos, sin)):
            return tuple(x.transpose(1, 2) for x in rotated)
        learned = cos.requires_grad or sin.requires_grad
        if not learned and all(tokenwise.supports_rope(x, cos, sin) for x in by_token):
            rotate = _Rope.apply if torch.is_grad_enabled() else tokenwise.rope
            return tuple(rotate(x, cos, sin).transpose(1, 2) for x in by_token)
    return fallback(*args, **kwargs)


class _Recomputation(NamedTuple):
    """How to compute a tensor again from ones that are saved anyway, so that it need not be saved."""

    function: Callable[..., Tensor]
    inputs: Sequence[Tensor]
    version: int


def _recomputable(out: Tensor, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    detached = [tensor.detach() for tensor in inputs]
    vars(out)["_hp_recomputation"] = _Recomputation(function, detached, version_counter(out))
    return out


def _recomputation_of(x: Tensor) -> _Recomputation:
    found: _Recomputation | None = vars(x).get("_hp_recomputation")
    # After a change in place, the function would no longer give this tensor.
    return found if found and found.version == version_counter(x) else _Recomputation(Tensor.detach, [x], 0)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return tokenwise.rope(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return tokenwise.rope(grad_output, *ctx.saved_tensors, backward=True), None, None


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return tokenwise.rms_norm(x, weight, eps)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return *tokenwise.rms_norm_backward(grad_output, x, weight, ctx.eps), None


class _GatedActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor | None, activation: Activation) -> Tensor:
        ctx.save_for_backward(x, up)
        ctx.activation = activation
        return tokenwise.gated(x, up, activation)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, up = ctx.saved_tensors
        return *tokenwise.gated_backward(grad_output, x, up, ctx.activation), None


def _with_tokens_of(like: Tensor, rows: Tensor) -> Tensor:
    """Give a new matrix the leading dimensions of `like`. It is no view, so it may be changed in place."""
    out: Tensor = unsafe_view(rows, (*like.shape[:-1], rows.shape[1]))
    return out


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _with_tokens_of(x, linear_forward(x.reshape(-1, x.shape[-1]), weight, bias))


def _weight_gradient(claim: Claim | None, a: Tensor, b: Tensor) -> Tensor | None:
    """Return `a @ b`, or None once it has been added to the weight's sum."""
    if claim is None:
        return product(None, a, b)
    total, first = claim()
    add_product(total, a, b, first)
    return None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, of_x: _Recomputation) -> Tensor:
        ctx.save_for_backward(weight, *(of_x.inputs if ctx.needs_input_grad[1] else ()))
        ctx.recompute, ctx.claim = of_x.function, gradient_claim(weight)
        return _linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        weight, *inputs = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        grad_weight, rows = None, grad_output.reshape(-1, grad_output.shape[-1])
        if needs_weight:
            x = ctx.recompute(*inputs).reshape(-1, weight.shape[1])
            grad_weight = _weight_gradient(ctx.claim, rows.T, x)
        grad_x = _with_tokens_of(grad_output, product(None, rows, weight)) if needs_x else None
        return grad_x, grad_weight, rows.sum(0) if needs_bias else None, None


class _LoraLinear(torch.autograd.Function):
    """The adapter's products are added inside the base layer's matmuls."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor,
        b: Tensor,
        scale: float,
        of_x: _Recomputation,
        stored: WeightFormat | None,
    ) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        low_rank = product(None, rows, a.T) * scale
        ctx.claims = gradient_claim(a), gradient_claim(b)
        ctx.save_for_backward(low_rank, weight, a, b, *of_x.inputs)
        ctx.scale, ctx.recompute, ctx.stored = scale, of_x.function, stored
        weight = dequantize_briefly(weight, stored, x.dtype) if stored else weight
        return _with_tokens_of(x, sum_of_two(bias, low_rank, b.T, rows, weight.T))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        low_rank, weight, a, b, *inputs = ctx.saved_tensors
        rows = grad_output.reshape(-1, grad_output.shape[-1])
        grad_low_rank = product(None, rows, b) * ctx.scale
        grad_x = None
        if ctx.needs_input_grad[0]:
            weight = dequantize_briefly(weight, ctx.stored, a.dtype) if ctx.stored else weight
            grad_x = _with_tokens_of(grad_output, sum_of_two(None, grad_low_rank, a, rows, weight))
        x = ctx.recompute(*inputs).reshape(-1, a.shape[1])
        grad_a = _weight_gradient(ctx.claims[0], grad_low_rank.T, x)
        grad_b = _weight_gradient(ctx.claims[1], rows.T, low_rank)
        return grad_x, None, None, grad_a, grad_b, None, None, None


class _Embedding(torch.autograd.Function):
    """The gradient touches only a few rows, so no table of zeros is made around them."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.get_sum, ctx.padding_idx = gradient_sum(weight), padding_idx
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, None, None]:
        ids = ctx.saved_tensors[0].flatten()
        grad_rows = grad_output.reshape(-1, grad_output.shape[-1]).float()
        if ctx.padding_idx is not None:
            grad_rows = grad_rows.masked_fill((ids == ctx.padding_idx)[:, None], 0)
        _add_rows(ctx.get_sum(), ids, grad_rows)
        return None, None, None


@in_graphs("hp::add_rows", "(Tensor total, Tensor ids, Tensor rows) -> ()")
def _add_rows(total: Tensor, ids: Tensor, rows: Tensor) -> None:
    total.index_add_(0, ids, rows)
