"""The backend that gives a launch to CUDA's variable-length flash kernel."""

import importlib.util
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import attention as torch_attention

from hp_kernels import _compat
from hp_kernels.attention.backend import AttentionOptions, QKVGrads, Saved
from hp_kernels.attention.launches import TRIAL_WINDOW, Launch, checks_of, try_kernel
from hp_kernels.self_check import SelfCheck, UnsupportedMachine

PADS = False
# Between these, torch trains only the wider one on Ampere's and Ada's consumer cards.
_WIDE, _WIDEST = 192, 256
# By compute capability, the newer kernels that torch can switch to, and the module that brings each.
_NEWER = {9: ("FA3", "flash_attn_interface"), 10: ("FA4", "flash_attn.cute")}


def takes(device: torch.device, dtype: torch.dtype, head_dim: int, value_dim: int) -> bool:
    """Return whether the device has the kernel for this type and these widths."""
    fits = dtype.itemsize == 2 and value_dim <= head_dim <= _WIDEST
    return fits and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8,)


def forward(
    query: Tensor, key: Tensor, value: Tensor, launch: Launch, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    inputs = (_padded_like(tensor, query) for tensor in (query, key, value))
    out, lse, *_ = _compat.cuda_flash_forward(
        *inputs, *_lengths(launch), 0.0, launch.causal, False, **_keywords(launch, options)
    )
    return out[..., : value.shape[-1]], lse.T


def backward(grad_out: Tensor, saved: Saved, launch: Launch, options: AttentionOptions) -> QKVGrads:
    query, key, value, out, lse = saved
    inputs = [_padded_like(tensor, query) for tensor in (grad_out, query, key, value, out)]
    no_dropout = query.new_empty(2, dtype=torch.uint64), query.new_empty(0)
    dq, dk, dv = _compat.cuda_flash_backward(
        *inputs,
        lse.T.contiguous(),
        *_lengths(launch),
        0.0,
        launch.causal,
        *no_dropout,
        **_keywords(launch, options),
    )
    return dq[..., : query.shape[-1]], dk[..., : key.shape[-1]], dv[..., : value.shape[-1]]


def _padded_like(tensor: Tensor, query: Tensor) -> Tensor:
    """Pad to the kernel's one head_dim, a multiple of 8. Latent attention's values are narrower."""
    width = query.shape[-1]
    missing = (_WIDEST if width > _WIDE else width + -width % 8) - tensor.shape[-1]
    return (F.pad(tensor, (0, missing)) if missing else tensor).to(query.dtype).contiguous()


def _lengths(launch: Launch) -> tuple[Tensor, Tensor, int, int]:
    cu_query, cu_key, queries, keys = launch.lengths
    return cu_query, cu_key, max(queries, 2), keys  # At 1 the kernel takes a path for decoding.


def _keywords(launch: Launch, options: AttentionOptions) -> dict[str, Any]:
    left, right = (launch.window or 0) - 1, 0 if launch.causal else -1
    return {"scale": options.scale, "window_size_left": left, "window_size_right": right}


def _try_newer(device: torch.device, *case: Any) -> None:
    """Switch torch to a newer flash attention, for the whole process, and back if it fails."""
    name, module = _NEWER.get(torch.cuda.get_device_capability(device)[0], ("", ""))
    chosen, package = torch_attention.current_flash_attention_impl(), module.partition(".")[0]
    if chosen or not (name and importlib.util.find_spec(package) and importlib.util.find_spec(module)):
        raise UnsupportedMachine("there is none to switch to")
    torch_attention.activate_flash_attention_impl(name)
    try:
        for window in (None, TRIAL_WINDOW):
            try_kernel(sys.modules[__name__], window, device, *case)
    except Exception:
        torch_attention.restore_flash_attention_impl()
        raise


NEWER = SelfCheck("the newer flash attention is off on {0}, which is slower", _try_newer)
CHECKS = checks_of(sys.modules[__name__], "variable-length flash attention")
