"""RMSNorm, gated activations and RoPE outside autograd: by tokenwise.cpp if it applies, or by torch."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hp_kernels.cpu.allocation import new_output
from hp_kernels.in_graphs import TOKENWISE, in_graphs, is_captured, like
from hp_kernels.self_check import CPU_KERNELS_OFF, SelfCheck, random_tensors, require_built, require_close
from hp_mesh import Kernels

Activation = Literal["silu", "gelu_tanh"]

aten = torch.ops.aten
KERNELS = Kernels(Path(__file__).with_suffix(".cpp"))
# So many tokens share a partial sum of the norm weight's gradient. Short sums round less, and need no lock.
_TOKENS_PER_SUM = 32
# Each activation is x * sigmoid(linear * x + cubic * x^3), with these two coefficients.
COEFFICIENTS: dict[Activation, tuple[float, float]] = {
    "silu": (1.0, 0.0),
    "gelu_tanh": (math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715),
}
_IN_TORCH: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


@in_graphs(f"{TOKENWISE}::rms_norm", "(Tensor x, Tensor weight, float eps) -> Tensor", like)
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return the RMSNorm of `x`, computed in fp32."""
    return (_cpp_rms_norm if _is_supported(x, weight=weight) else _torch_rms_norm)(x, weight.float(), eps)


@in_graphs(
    f"{TOKENWISE}::rms_norm_backward",
    "(Tensor grad_output, Tensor x, Tensor weight, float eps) -> (Tensor, Tensor)",
    lambda _, x, weight, eps: (like(x), like(weight)),
)
def rms_norm_backward(grad_output: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the gradients of `x` and `weight`."""
    supported = _is_supported(x, grad_output, weight=weight)
    backward = _cpp_rms_norm_backward if supported else _torch_rms_norm_backward
    grad_x, grad_weight = backward(grad_output, x, weight.float(), eps)
    return grad_x, grad_weight.to(weight.dtype)


@in_graphs(f"{TOKENWISE}::gated", "(Tensor gate, Tensor? up, str activation) -> Tensor", like)
def gated(gate: Tensor, up: Tensor | None, activation: Activation) -> Tensor:
    """Return the activation of `gate`, times `up` if there is one."""
    return (_cpp_gated if _is_supported(gate, up) else _torch_gated)(gate, up, activation)


@in_graphs(
    f"{TOKENWISE}::gated_backward",
    "(Tensor grad_output, Tensor gate, Tensor? up, str activation) -> (Tensor, Tensor?)",
    lambda _, gate, up, activation: (like(gate), None if up is None else like(up)),
)
def gated_backward(
    grad_output: Tensor, gate: Tensor, up: Tensor | None, activation: Activation
) -> tuple[Tensor, Tensor | None]:
    """Return the gradients of `gate` and `up`."""
    backward = _cpp_gated_backward if _is_supported(gate, up, grad_output) else _torch_gated_backward
    return backward(grad_output, gate, up, activation)


def supports_rope(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Return whether `rope` may be called, which has no fallback of its own."""
    fits = x.ndim == 4 and cos.shape == (*x.shape[:2], x.shape[3]) and x.shape[3] % 2 == 0
    return fits and x.dtype == cos.dtype and _is_supported(x) and _is_supported(cos, sin)


@in_graphs(f"{TOKENWISE}::rope", "(Tensor x, Tensor cos, Tensor sin, *, bool backward=False) -> Tensor", like)
def rope(x: Tensor, cos: Tensor, sin: Tensor, *, backward: bool = False) -> Tensor:
    """Rotate `x` [batch, tokens, heads, head_dim]. With `backward`, `x` is the output's gradient."""
    out = new_output(x, x.shape)
    _call("rope", x, cos, sin, out, x.shape[:2].numel(), *x.shape[2:], backward)
    return out


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    mean_square: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1]
    return (mean_square + eps).rsqrt()


def _torch_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    in_fp32 = x.float()
    return (in_fp32 * _inverse_rms(in_fp32, eps)).mul_(weight).to(x.dtype)


def _torch_rms_norm_backward(
    grad_output: Tensor, x: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    grad_output, in_fp32 = grad_output.float().contiguous(), x.float()
    scale = _inverse_rms(in_fp32, eps)
    # This is layer norm's single kernel, told that the mean is 0. What it takes off for the mean is put back.
    grad_x, grad_weight, _ = aten.native_layer_norm_backward(
        grad_output, in_fp32, x.shape[-1:], torch.zeros_like(scale), scale, weight, None, [True, True, False]
    )
    grad_x += (grad_output @ weight)[..., None] * (scale / x.shape[-1])
    return grad_x.to(x.dtype), grad_weight


def _torch_gated(gate: Tensor, up: Tensor | None, activation: Activation) -> Tensor:
    active = _IN_TORCH[activation](gate)
    return active if up is None else active.mul_(up)


def _torch_gated_backward(
    grad_output: Tensor, gate: Tensor, up: Tensor | None, activation: Activation
) -> tuple[Tensor, Tensor | None]:
    grad_active = grad_output if up is None else grad_output * up
    grad_up = None if up is None else _torch_gated(gate, grad_output, activation)
    if activation == "silu":
        return aten.silu_backward(grad_active, gate), grad_up
    return aten.gelu_backward(grad_active, gate, approximate="tanh"), grad_up


def _call(name: str, first: Tensor, *others: Tensor | float | None) -> None:
    given = (one.contiguous() if isinstance(one, Tensor) else one for one in (first, *others))
    KERNELS(name, *given, first.dtype == torch.bfloat16, torch.get_num_threads())


def _cpp_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = new_output(x, x.shape)
    _call("rms_norm", x, weight, out, x.shape[:-1].numel(), x.shape[-1], eps)
    return out


def _cpp_rms_norm_backward(
    grad_output: Tensor, x: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    tokens, width = x.shape[:-1].numel(), x.shape[-1]
    grad_x, sums = new_output(x, x.shape), weight.new_zeros(math.ceil(tokens / _TOKENS_PER_SUM), width)
    _call("rms_norm_backward", grad_output, x, weight, grad_x, sums, len(sums), tokens, width, eps)
    return grad_x, sums.sum(0)


def _cpp_gated(gate: Tensor, up: Tensor | None, activation: Activation) -> Tensor:
    out = new_output(gate, gate.shape)
    _call("gated", gate, up, out, gate.numel(), *COEFFICIENTS[activation])
    return out


def _cpp_gated_backward(
    grad_output: Tensor, gate: Tensor, up: Tensor | None, activation: Activation
) -> tuple[Tensor, Tensor | None]:
    grad_gate, grad_up = new_output(gate, gate.shape), None if up is None else new_output(up, up.shape)
    _call(
        "gated_backward", grad_output, gate, up, grad_gate, grad_up, gate.numel(), *COEFFICIENTS[activation]
    )
    return grad_gate, grad_up


def _is_supported(first: Tensor, *alike: Tensor | None, weight: Tensor | None = None) -> bool:
    """Return whether the C++ code may run. It trusts every address, and a subclass may have no memory."""
    others = [one for one in alike if one is not None]
    every = (first, *others) if weight is None else (first, *others, weight)
    return (
        first.dtype in (torch.float32, torch.bfloat16)
        and all((type(one) in (Tensor, nn.Parameter) or is_captured()) and one.is_cpu for one in every)
        and all((one.shape, one.dtype) == (first.shape, first.dtype) for one in others)
        and (weight is None or weight.shape == first.shape[-1:])
        and CHECK.passes()
    )


def rotate_half(x: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return torch.cat([-high, low], -1)


def _trial() -> None:
    require_built(KERNELS)
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 5e-3)):
        given = [3 * tensor for tensor in random_tensors([(1, 70, 86)] * 3, torch.device("cpu"), dtype)]
        (a, b, c), (x, y, z) = given, (tensor.float() for tensor in given)
        weight = x[0, 0]
        require_close(
            "RMSNorm",
            (_cpp_rms_norm(a, weight, 0.5), *_cpp_rms_norm_backward(b, a, weight, 0.5)),
            (_torch_rms_norm(x, weight, 0.5), *_torch_rms_norm_backward(y, x, weight, 0.5)),
            tolerance,
        )
        require_close(
            "the gated activation",
            (_cpp_gated(a, b, "silu"), *_cpp_gated_backward(c, a, b, "gelu_tanh")),  # type: ignore[arg-type]
            (_torch_gated(x, y, "silu"), *_torch_gated_backward(z, x, y, "gelu_tanh")),  # type: ignore[arg-type]
            tolerance,
        )
        require_close(
            "RoPE",
            (rope(a[:, :, None], b, c, backward=backward)[:, :, 0] for backward in (False, True)),
            (x * y + rotate_half(x) * z, x * y - rotate_half(x * z)),
            tolerance,
        )


CHECK = SelfCheck(CPU_KERNELS_OFF, _trial)
