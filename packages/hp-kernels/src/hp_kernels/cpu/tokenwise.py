"""Norms and activations with their gradients: one pass of rows.cpp where it serves, else torch's kernels."""

import functools
import math
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hp_kernels.cpu.allocation import fresh
from hp_mesh import Kernels

aten = torch.ops.aten
KERNELS = Kernels(Path(__file__).with_suffix(".cpp"))
# Of the rows, each with its own sum for the norm's weight: short sums are exact, and threads share none.
_ROWS_A_PART = 32


class Activation(NamedTuple):
    """x * sigmoid(linear * x + cubic * x^3)"""

    linear: float
    cubic: float


SILU = Activation(1.0, 0.0)
TANH_GELU = Activation(math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715)


def normed(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMS norm, computed in fp32."""
    return (_own_normed if _serves(x, weights=weight) else _normed)(x, weight.float(), eps)


def norm_gradients(d_out: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    own = _serves(x, d_out, weights=weight)
    d_x, d_weight = (_own_norm_gradients if own else _norm_gradients)(d_out, x, weight.float(), eps)
    return d_x, d_weight.to(weight.dtype)


def gated(gate: Tensor, up: Tensor | None, kind: Activation) -> Tensor:
    """The activation of `gate`, times `up` if there is one."""
    return (_own_gated if _serves(gate, up) else _gated)(gate, up, kind)


def gate_gradients(
    d_out: Tensor, gate: Tensor, up: Tensor | None, kind: Activation
) -> tuple[Tensor, Tensor | None]:
    return (_own_gate_gradients if _serves(gate, up, d_out) else _gate_gradients)(d_out, gate, up, kind)


def can_rotate(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    fits = x.ndim == 4 and cos.shape == (*x.shape[:2], x.shape[3]) and x.shape[3] % 2 == 0
    return fits and x.dtype == cos.dtype and _serves(x) and _serves(cos, sin)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, *, back: bool = False) -> Tensor:
    """RoPE on `x` [batch, tokens, heads, width], or its gradient. Only where `can_rotate`."""
    out = fresh(x, x.shape)
    _run("rotated", x, cos, sin, out, x.shape[:2].numel(), *x.shape[2:], back)
    return out


def _inverse_rms(wide: Tensor, eps: float) -> Tensor:
    mean_square: Tensor = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / wide.shape[-1]
    return (mean_square + eps).rsqrt()


def _normed(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * _inverse_rms(wide, eps)).mul_(weight).to(x.dtype)


def _norm_gradients(d_out: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    d_out, wide = d_out.float().contiguous(), x.float()
    scale = _inverse_rms(wide, eps)
    # Layer norm's one kernel, told that the mean is 0. What it takes off for the mean is put back.
    d_x, d_weight, _ = aten.native_layer_norm_backward(
        d_out, wide, x.shape[-1:], torch.zeros_like(scale), scale, weight, None, [True, True, False]
    )
    d_x += (d_out @ weight)[..., None] * (scale / x.shape[-1])
    return d_x.to(x.dtype), d_weight


def _gated(gate: Tensor, up: Tensor | None, kind: Activation) -> Tensor:
    active = F.silu(gate) if kind == SILU else F.gelu(gate, approximate="tanh")
    return active if up is None else active.mul_(up)


def _gate_gradients(
    d_out: Tensor, gate: Tensor, up: Tensor | None, kind: Activation
) -> tuple[Tensor, Tensor | None]:
    d_active, d_up = (d_out, None) if up is None else (d_out * up, _gated(gate, d_out, kind))
    if kind == SILU:
        return aten.silu_backward(d_active, gate), d_up
    return aten.gelu_backward(d_active, gate, approximate="tanh"), d_up


def _run(name: str, first: Tensor, *others: Tensor | float | None) -> None:
    given = (one.contiguous() if isinstance(one, Tensor) else one for one in (first, *others))
    KERNELS(name, *given, first.dtype == torch.bfloat16, torch.get_num_threads())


def _own_normed(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = fresh(x, x.shape)
    _run("normed", x, weight, out, x.shape[:-1].numel(), x.shape[-1], eps)
    return out


def _own_norm_gradients(d_out: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rows, width = x.shape[:-1].numel(), x.shape[-1]
    d_x, d_weights = fresh(x, x.shape), weight.new_zeros(math.ceil(rows / _ROWS_A_PART), width)
    _run("norm_gradients", d_out, x, weight, d_x, d_weights, len(d_weights), rows, width, eps)
    return d_x, d_weights.sum(0)


def _own_gated(gate: Tensor, up: Tensor | None, kind: Activation) -> Tensor:
    out = fresh(gate, gate.shape)
    _run("gated", gate, up, out, gate.numel(), *kind)
    return out


def _own_gate_gradients(
    d_out: Tensor, gate: Tensor, up: Tensor | None, kind: Activation
) -> tuple[Tensor, Tensor | None]:
    d_gate, d_up = fresh(gate, gate.shape), None if up is None else fresh(up, up.shape)
    _run("gate_gradients", d_out, gate, up, d_gate, d_up, gate.numel(), *kind)
    return d_gate, d_up


def _serves(first: Tensor, *alike: Tensor | None, weights: Tensor | None = None) -> bool:
    """The kernels trust every address and size. A dry run's tensors, of another type, have no memory."""
    others = [one for one in alike if one is not None]
    every = (first, *others) if weights is None else (first, *others, weights)
    return (
        first.dtype in (torch.float32, torch.bfloat16)
        and all(type(one) in (Tensor, nn.Parameter) and one.is_cpu for one in every)
        and all((one.shape, one.dtype) == (first.shape, first.dtype) for one in others)
        and (weights is None or weights.shape == first.shape[-1:])
        and agree_with_torch()
    )


@functools.cache
def agree_with_torch() -> bool:
    if KERNELS.fault:
        if sys.platform == "linux":  # elsewhere there is nothing to mend
            warnings.warn(f"hp's CPU kernels are off, which is slower: {KERNELS.fault}", stacklevel=1)
        return False
    values = torch.randn(3, 70, 83, generator=torch.Generator().manual_seed(0), device="cpu") * 3
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 5e-3)):
        narrow, weight = values.to(dtype), values[0, 0]
        (a, b, c), (x, y, z) = narrow, narrow.float()
        pairs = zip(
            (
                _own_normed(a, weight, 0.5),
                *_own_norm_gradients(b, a, weight, 0.5),
                _own_gated(a, b, SILU),
                *_own_gate_gradients(c, a, b, TANH_GELU),
            ),
            (
                _normed(x, weight, 0.5),
                *_norm_gradients(y, x, weight, 0.5),
                _gated(x, y, SILU),
                *_gate_gradients(z, x, y, TANH_GELU),
            ),
            strict=True,
        )
        if not all(
            p is not None and q is not None and (p - q).norm() <= tolerance * q.norm() for p, q in pairs
        ):
            warnings.warn(
                "the CPU's norm and gate kernels are off, since they differ from torch's", stacklevel=1
            )
            return False
    return True
