"""The backend that gives one range to the device's flash kernel. It has never run on a GPU or an NPU."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hp_kernels import _compat
from hp_kernels.attention import efficient, reference
from hp_kernels.attention.backend import AttentionOptions, QKVGrads, Saved
from hp_kernels.attention.ranges import AttentionRange
from hp_kernels.self_check import SelfCheck


def takes(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Return whether the device has a flash kernel for this type and width."""
    if efficient.takes(device, dtype, head_dim) or (device.type == "cuda" and head_dim % 8):
        return False
    return device.type == "cpu" or (device.type in ("cuda", "npu") and dtype.itemsize == 2)


def forward(
    query: Tensor, key: Tensor, value: Tensor, span: AttentionRange, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    causal = bool(span.causal)
    if query.is_cpu:
        inputs = _for_cpu(query, key, value)
        out, lse = _compat.cpu_flash_forward(*inputs, 0.0, causal, scale=options.scale)
        return out[0].transpose(0, 1), lse[0].T
    if not query.is_cuda:
        from hp_kernels.attention import npu

        return npu.forward(query, key, value, causal, options.scale)
    lengths = (None, None, len(query), len(key))
    out, lse, *_ = _compat.cuda_flash_forward(
        query[None], key[None], value[None], *lengths, 0.0, causal, False, scale=options.scale
    )
    return out[0], lse[0].T


def backward(grad_out: Tensor, saved: Saved, span: AttentionRange, options: AttentionOptions) -> QKVGrads:
    causal = bool(span.causal)
    if grad_out.is_cpu:
        inputs = _for_cpu(grad_out, *saved)
        dq, dk, dv = _compat.cpu_flash_backward(*inputs, 0.0, causal, scale=options.scale)
        return dq[0].transpose(0, 1), dk[0].transpose(0, 1), dv[0].transpose(0, 1)
    if not grad_out.is_cuda:
        from hp_kernels.attention import npu

        return npu.backward(grad_out, saved, causal, options.scale)
    query, key, value, out, lse = saved
    inputs = [
        tensor[None].contiguous() for tensor in (grad_out, query, key, value, out.to(query.dtype), lse.T)
    ]
    lengths = (None, None, len(query), len(key))
    no_dropout = torch.empty(2, dtype=torch.uint64, device=query.device), query.new_empty(0)
    dq, dk, dv = _compat.cuda_flash_backward(*inputs, *lengths, 0.0, causal, *no_dropout, scale=options.scale)
    return dq[0], dk[0], dv[0]


def _for_cpu(*tensors: Tensor) -> list[Tensor]:
    """Put the heads first, and convert to fp32, whose backward is the faster one at usual lengths."""
    return [tensor.float().contiguous().transpose(0, 1)[None] for tensor in tensors]


def _trial(causal: bool, *case: Any) -> None:
    reference.try_backend(forward, backward, causal, *case)


# Causal and bidirectional ranges are checked apart, so that a fault in one leaves the other on.
CHECKS = {
    causal: SelfCheck("flash attention is off on {0}, which is slower", partial(_trial, causal))
    for causal in (True, False)
}
