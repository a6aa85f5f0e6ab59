"""The stateful operators of hybrid models, over packed documents.

Each takes the `document_ranges` that attention takes. State starts afresh at each document, and a shared
prefix hands its state, with gradients, to each continuation. Nothing is sharded. Sums are taken in fp32.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hp_kernels.recurrent import cuda
from hp_kernels.recurrent.op import recurrence
from hp_kernels.recurrent.segments import segments_of, with_halos


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, ranges: Tensor, *, silu: bool = False
) -> Tensor:
    """Return the depthwise causal convolution of `x` [tokens, channels] with `weight` [channels, width]."""
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    form = "convolution and SiLU" if silu else "convolution"
    return _run(form, [x, weight[None], bias[None]], ranges, x.dtype)


def gated_linear_attention(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, ranges: Tensor
) -> Tensor:
    """Return query^T S for each token, where S = exp(decay) S + key value^T. This is Mamba-2's scan.

    `value` is [tokens, heads, width] and `decay` [tokens, heads]. `query` and `key` may have fewer heads.
    """
    return _run("linear attention", [value, query, key, decay[..., None]], ranges, query.dtype)


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, ranges: Tensor, *, normalize: bool
) -> Tensor:
    """Return query^T S / sqrt(width), where S = exp(decay) S, and then S += beta key (value - S^T key)^T.

    `value` is [tokens, heads, width] and `beta` [tokens, heads]. `query` and `key` may have fewer heads, and
    `normalize` scales them to length 1. `decay` is [tokens, heads] as in gated DeltaNet, or [tokens, heads,
    key width] as in Kimi delta attention.
    """
    inputs = [value, query, key, decay[..., None] if decay.ndim == 2 else decay, beta[..., None]]
    return _run("delta rule on unit vectors" if normalize else "delta rule", inputs, ranges, query.dtype)


def selective_scan(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, ranges: Tensor) -> Tensor:
    """Return h c for each token, where h = exp(dt a) h + dt x b^T. This is Mamba's scan.

    `x` and `dt` are [tokens, channels], `a` is [channels, state], and `b` and `c` are [tokens, state].
    """
    return _run("selective scan", [x, dt, a[None], b[:, None], c[:, None]], ranges, b.dtype)


def with_history(x: Tensor, ranges: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Put before each run of `x` [tokens, ...] the `length` tokens that precede it in its document, or zeros.

    Also return each token's row in that, [tokens]. Any function that looks no further back then takes the
    whole pack as one sequence.
    """
    gather = with_halos(segments_of(ranges, len(x)), length, x.device)
    return gather.forward(x), gather.slots


def _run(form: str, inputs: Sequence[Tensor], ranges: Tensor, dtype: torch.dtype) -> Tensor:
    tokens, heads, device = *inputs[0].shape[:2], inputs[0].device
    if any(len(x) not in (1, tokens) or heads % x.shape[1] or x.device != device for x in inputs):
        given = ", ".join(f"{tuple(x.shape)} on {x.device}" for x in inputs)
        raise ValueError(
            f"the {form} needs the same tokens on one device, and heads that divide; got {given}"
        )
    # Operators never communicate, so a kernel's fallback on one rank cannot put the ranks out of step.
    widths = (tuple(x.shape[2:]) for x in inputs)
    if cuda.takes(device, dtype, form) and cuda.CHECKS[form].passes(device, dtype, *widths):
        return cuda.run(form, inputs, ranges, dtype)
    out: Tensor = recurrence(form, inputs, ranges)
    return out
