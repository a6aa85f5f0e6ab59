"""The backend for what CUDA's flash attention lacks, a T4 or wide heads: torch's memory-efficient kernel.

It has never run on a GPU.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hp_kernels import _compat
from hp_kernels.attention import reference
from hp_kernels.attention.backend import AttentionOptions, QKVGrads, Saved
from hp_kernels.attention.ranges import AttentionRange
from hp_kernels.self_check import SelfCheck

_WIDEST_FOR_FLASH = 256
_LSE_MULTIPLE = 32  # The kernel pads each head's log-sum-exps to this.


@functools.cache
def takes(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Return whether the heads are too wide for flash attention, or the GPU is from before Ampere."""
    if device.type != "cuda" or dtype.itemsize != 2:
        return False
    return head_dim > _WIDEST_FOR_FLASH or (
        dtype == torch.float16 and torch.cuda.get_device_capability(device) < (8,)
    )


def forward(
    query: Tensor, key: Tensor, value: Tensor, span: AttentionRange, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    no_bias_or_lengths = (None,) * 5
    out, lse, *_ = _compat.cuda_efficient_forward(
        *_for_each_head(query, key, value), *no_bias_or_lengths, 0.0, span.causal, True, scale=options.scale
    )
    return out[0], lse[0, :, : len(query)].T


def backward(grad_out: Tensor, saved: Saved, span: AttentionRange, options: AttentionOptions) -> QKVGrads:
    query, key, value, out, lse = saved
    no_dropout = torch.zeros((), dtype=torch.long)
    dq, *for_each_head, _ = _compat.cuda_efficient_backward(
        grad_out[None].contiguous(),
        *_for_each_head(query, key, value),
        None,
        out.to(query.dtype)[None].contiguous(),
        *(None, None, len(query), len(key)),
        F.pad(lse.T, (0, -len(query) % _LSE_MULTIPLE), value=torch.inf)[None].contiguous(),
        *(0.0, no_dropout, no_dropout, span.causal, False),
        scale=options.scale,
    )
    dk, dv = (d[0].unflatten(1, (key.shape[1], -1)).sum(2, dtype=torch.float32) for d in for_each_head)
    return dq[0], dk, dv


def _for_each_head(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Repeat the keys and values, since the kernel has no grouped queries."""
    heads = query.shape[1]
    return [t.repeat_interleave(heads // t.shape[1], 1)[None].contiguous() for t in (query, key, value)]


def _trial(causal: bool, *case: Any) -> None:
    reference.try_backend(forward, backward, causal, *case)


CHECKS = {
    causal: SelfCheck(
        "memory-efficient attention is off on {0}, which is slower", functools.partial(_trial, causal)
    )
    for causal in (True, False)
}
