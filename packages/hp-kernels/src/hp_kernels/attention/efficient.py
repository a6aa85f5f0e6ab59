"""The backend that gives a launch to torch's memory-efficient kernel.

It takes what CUDA's flash attention does not: a T4, fp32, or wide heads.
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor

from hp_kernels import _compat
from hp_kernels.attention.backend import AttentionOptions, QKVGrads, Saved
from hp_kernels.attention.launches import Launch, checks_of

PADS = True  # Its log-sum-exp and its backward's workspace give each sequence the longest one's rows.
_LSE_MULTIPLE = 32
_CAUSAL_FROM_THE_END = 2


def takes(device: torch.device, dtype: torch.dtype, head_dim: int, value_dim: int) -> bool:
    """Return whether the device has the kernel for this type."""
    return device.type == "cuda" and dtype.itemsize <= 4


def forward(
    query: Tensor, key: Tensor, value: Tensor, launch: Launch, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    assert launch.padded is not None
    out, lse, *_ = _compat.cuda_efficient_forward(
        *_for_the_kernel(query, query, key, value),
        None,
        *launch.lengths,
        *(0.0, _CAUSAL_FROM_THE_END * launch.causal, True),
        scale=options.scale,
        window_size=launch.window,
    )
    return out[0, ..., : value.shape[-1]], lse.mT[*launch.padded]


def backward(grad_out: Tensor, saved: Saved, launch: Launch, options: AttentionOptions) -> QKVGrads:
    assert launch.padded is not None
    (query, key, value, out, lse), longest = saved, launch.lengths[2]
    padded = lse.new_full((len(launch.spans), lse.shape[1], longest + -longest % _LSE_MULTIPLE), torch.inf)
    padded.mT[*launch.padded] = lse
    no_dropout = torch.zeros((), dtype=torch.long)
    *inputs, out = _for_the_kernel(query, grad_out, query, key, value, out)
    dq, dk, dv, _ = _compat.cuda_efficient_backward(
        *(*inputs, None, out, *launch.lengths, padded),
        *(0.0, no_dropout, no_dropout, _CAUSAL_FROM_THE_END * launch.causal, False),
        scale=options.scale,
        window_size=launch.window,
    )
    return dq[0, ..., : query.shape[-1]], _summed_like(dk[0], key), _summed_like(dv[0], value)


def _for_the_kernel(query: Tensor, *tensors: Tensor) -> list[Tensor]:
    """It has no grouped queries before torch 2.14, no bf16 before Ampere, and aligned widths."""
    lacks = query.dtype == torch.bfloat16 and torch.cuda.get_device_capability(query.device) < (8,)
    dtype, found = torch.float32 if lacks else query.dtype, []
    for tensor in tensors:
        if missing := -tensor.shape[-1] % 8:
            tensor = F.pad(tensor, (0, missing))
        grouped = tensor.to(dtype)[:, :, None].expand(-1, -1, query.shape[1] // tensor.shape[1], -1)
        found.append(grouped.contiguous().flatten(1, 2)[None])
    return found


def _summed_like(for_each_head: Tensor, like: Tensor) -> Tensor:
    grouped: Tensor = for_each_head[..., : like.shape[-1]].unflatten(1, (like.shape[1], -1))
    return grouped[:, :, 0] if grouped.shape[2] == 1 else grouped.sum(2, dtype=torch.float32)


CHECKS = checks_of(sys.modules[__name__], "memory-efficient attention")
