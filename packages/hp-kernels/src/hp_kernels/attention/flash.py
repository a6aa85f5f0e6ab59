"""Each device's flash kernel for one range, with the arguments and results of the plain one."""

import functools
import warnings

import torch
from torch import Tensor

from hp_kernels.attention import reference
from hp_kernels.attention.ranges import AttentionRange, Settings

aten = torch.ops.aten


def serves(query: Tensor, key: Tensor, value: Tensor, span: AttentionRange, settings: Settings) -> bool:
    """Whether the flash kernel computes exactly this range."""
    if settings.softcap is not None or settings.dropout or query.shape[-1] != value.shape[-1]:
        return False
    if (span.causal and not span.is_diagonal) or (settings.window or span.reach) < span.reach:
        return False
    if not query.is_cpu and (query.device.type not in ("cuda", "npu") or query.dtype.itemsize != 2):
        return False
    return _agrees_with_plain(
        query.device, query.dtype, query.shape[1], key.shape[1], query.shape[2], span.causal
    )


def forward(
    query: Tensor, key: Tensor, value: Tensor, span: AttentionRange, settings: Settings
) -> tuple[Tensor, Tensor]:
    causal = bool(span.causal)
    if query.is_cpu:
        inputs = _for_cpu(query, key, value)
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(
            *inputs, 0.0, causal, scale=settings.scale
        )
        return out[0].transpose(0, 1), lse[0].T
    if not query.is_cuda:
        from hp_kernels.attention import npu

        return npu.forward(query, key, value, causal, settings.scale)
    lengths = (None, None, len(query), len(key))
    out, lse, *_ = aten._flash_attention_forward(
        query[None], key[None], value[None], *lengths, 0.0, causal, False, scale=settings.scale
    )
    return out[0], lse[0].T


def backward(
    d_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    span: AttentionRange,
    settings: Settings,
) -> tuple[Tensor, Tensor, Tensor]:
    causal = bool(span.causal)
    if query.is_cpu:
        inputs = _for_cpu(d_out, query, key, value, out, lse)
        dq, dk, dv = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *inputs, 0.0, causal, scale=settings.scale
        )
        return dq[0].transpose(0, 1), dk[0].transpose(0, 1), dv[0].transpose(0, 1)
    if not query.is_cuda:
        from hp_kernels.attention import npu

        return npu.backward(d_out, query, key, value, out, lse, causal, settings.scale)
    inputs = [tensor[None].contiguous() for tensor in (d_out, query, key, value, out.to(query.dtype), lse.T)]
    lengths = (None, None, len(query), len(key))
    no_dropout = torch.empty(2, dtype=torch.uint64, device=query.device), query.new_empty(0)
    dq, dk, dv = aten._flash_attention_backward(
        *inputs, *lengths, 0.0, causal, *no_dropout, scale=settings.scale
    )
    return dq[0], dk[0], dv[0]


def _for_cpu(*tensors: Tensor) -> list[Tensor]:
    """Heads first, and in fp32, whose backward is the faster one at usual lengths."""
    return [tensor.float().contiguous().transpose(0, 1)[None] for tensor in tensors]


@functools.cache
def _agrees_with_plain(
    device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, width: int, causal: int
) -> bool:
    queries, keys, generator = 37, 37 if causal else 53, torch.Generator().manual_seed(0)
    q, k, v, d_out = (
        torch.randn(length, count, width, generator=generator).to(device, dtype)
        for length, count in ((queries, heads), (keys, key_heads), (keys, key_heads), (queries, heads))
    )
    case = AttentionRange(0, queries, 0, keys, causal, 0, 0), Settings(scale=0.7 * width**-0.5)
    out, lse = reference.forward(q, k, v, *case)
    expected = (out, lse, *reference.backward(d_out, q, k, v, out, lse, *case))
    try:
        found = (*forward(q, k, v, *case), *backward(d_out, q, k, v, out, lse, *case))
        tolerance = 1e-4 if device.type == "cpu" else 2e-2
        if all((a - b).norm() <= tolerance * b.norm() for a, b in zip(found, expected, strict=True)):
            return True
        problem = "it gives other results than plain attention"
    except (RuntimeError, AttributeError, TypeError) as error:
        problem = str(error).partition("\n")[0]
    warnings.warn(f"flash attention is off on {device}, which is slower: {problem}", stacklevel=1)
    return False
