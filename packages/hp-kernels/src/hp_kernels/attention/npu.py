"""Ascend's fused attention for one range. This has never run on an NPU; `flash` checks it before use.

A range is a batch of one in the layout BSND, whose softmax statistics are [1, heads, queries, 8].
"""

import functools
from typing import Any

import torch
import torch_npu
from torch import Tensor

from hp_kernels.attention.backend import QKVGrads, Saved

_TOP_LEFT_CAUSAL, _MASK_SIZE = 2, 2048


def forward(query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    q, k, v = (tensor[None].contiguous() for tensor in (query, key, value))
    mask, mode = _masking(query.device, causal)
    out, maximum, total, *_ = torch_npu.npu_fusion_attention(
        q, k, v, head_num=query.shape[1], input_layout="BSND", atten_mask=mask, scale=scale, sparse_mode=mode
    )
    return out[0], (maximum + total.log())[0, :, :, 0].T


def backward(grad_out: Tensor, saved: Saved, causal: bool, scale: float) -> QKVGrads:
    query, key, value, out, lse = saved
    q, k, v, grad_out, out = (
        tensor[None].to(query.dtype).contiguous() for tensor in (query, key, value, grad_out, out)
    )
    # exp(score - lse) / 1 is each probability, also where a query sees several ranges.
    maximum, (mask, mode) = lse.T[None, :, :, None].repeat(1, 1, 1, 8), _masking(query.device, causal)
    dq, dk, dv, *_ = torch_npu.npu_fusion_attention_grad(
        q,
        k,
        v,
        grad_out,
        head_num=query.shape[1],
        input_layout="BSND",
        atten_mask=mask,
        softmax_max=maximum,
        softmax_sum=torch.ones_like(maximum),
        attention_in=out,
        scale_value=scale,
        sparse_mode=mode,
    )
    return dq[0], dk[0], dv[0]


@functools.cache
def _masking(device: torch.device, causal: bool) -> tuple[Any, int]:
    """Return the mask, in which True hides a key, and its mode. One of a fixed size stands for any length."""
    if not causal:
        return None, 0
    return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.bool, device=device).triu(1), _TOP_LEFT_CAUSAL
