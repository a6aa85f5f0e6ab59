"""The backend that gives one range to a CPU's or an NPU's flash kernel. It has never run on an NPU."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hp_kernels import _compat
from hp_kernels.attention import reference
from hp_kernels.attention.backend import AttentionOptions, QKVGrads, Saved
from hp_kernels.attention.ranges import AttentionRange
from hp_kernels.self_check import SelfCheck


def takes(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the device has a flash kernel for one range of this type."""
    return device.type == "cpu" or (device.type == "npu" and dtype.itemsize == 2)


def forward(
    query: Tensor, key: Tensor, value: Tensor, span: AttentionRange, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    causal = bool(span.causal)
    if query.is_cpu:
        inputs = _for_cpu(query, key, value)
        out, lse = _compat.cpu_flash_forward(*inputs, 0.0, causal, scale=options.scale)
        return out[0].transpose(0, 1), lse[0].T
    from hp_kernels.attention import npu

    return npu.forward(query, key, value, causal, options.scale)


def backward(grad_out: Tensor, saved: Saved, span: AttentionRange, options: AttentionOptions) -> QKVGrads:
    causal = bool(span.causal)
    if grad_out.is_cpu:
        inputs = _for_cpu(grad_out, *saved)
        dq, dk, dv = _compat.cpu_flash_backward(*inputs, 0.0, causal, scale=options.scale)
        return dq[0].transpose(0, 1), dk[0].transpose(0, 1), dv[0].transpose(0, 1)
    from hp_kernels.attention import npu

    return npu.backward(grad_out, saved, causal, options.scale)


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
