"""RMSNorm, gated activations and RoPE without gradients: by one Triton kernel each on CUDA, or as on a CPU.

A trial reads its results on the host, so a step must run once before it is captured.
"""

from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from hp_kernels.cpu import tokenwise
from hp_kernels.cpu.tokenwise import COEFFICIENTS, Activation, rotate_half
from hp_kernels.self_check import SelfCheck, UnsupportedMachine, random_tensors, require_close
from hp_mesh import traits_of

_TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}
_WIDEST_ROW = 16384  # One program holds a whole row of a norm in its registers.


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """Return the RMSNorm of `x` times `weight + offset`, computed in fp32."""
    fits = triton_takes(x, weight) and weight.shape == x.shape[-1:] and len(weight) <= _WIDEST_ROW
    if fits and _NORM.passes(x.device, x.dtype, weight.dtype, len(weight)):
        out: Tensor = torch.ops.hp.rms_norm(x, weight, eps, offset)
        return out
    return tokenwise.rms_norm(x, shifted(weight, offset), eps)


def shifted(weight: Tensor, offset: float) -> Tensor:
    """Return `weight + offset`, in fp32 since 16 bits would lose a small weight."""
    return weight.float() + offset if offset else weight


def gated(gate: Tensor, up: Tensor | None, activation: Activation) -> Tensor:
    """Return the activation of `gate`, times `up` if there is one. Without, torch takes one launch too."""
    fits = up is not None and triton_takes(gate, up) and (gate.shape, gate.dtype) == (up.shape, up.dtype)
    if fits and _GATED.passes(gate.device, gate.dtype):
        out: Tensor = torch.ops.hp.gated_activation(gate, up, activation)
        return out
    return tokenwise.gated(gate, up, activation)


def rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor] | None:
    """Rotate `query` and `key` [batch, tokens, heads, head_dim], or return None if Triton cannot."""
    if not (triton_takes(query, key, cos, sin) and query.ndim == key.ndim == 4):
        return None
    batch, tokens, _, width = query.shape
    fits = (
        (*key.shape[:2], key.shape[3]) == (batch, tokens, width)
        and cos.shape == sin.shape in ((batch, tokens, width), (1, tokens, width))
        and query.dtype == key.dtype == cos.dtype == sin.dtype
        and width % 2 == 0
    )
    if fits and _ROPE.passes(query.device, query.dtype, width):
        both: tuple[Tensor, Tensor] = torch.ops.hp.rope(query, key, cos, sin)
        return both
    return None


def triton_takes(first: Tensor, *others: Tensor) -> bool:
    """Return whether a Triton kernel may read these tensors. A subclass may have no memory."""
    return (
        first.is_cuda
        and traits_of(first.device).cuda_libraries
        and all(
            type(one) in (Tensor, nn.Parameter)
            and one.device == first.device
            and one.dtype in _TOLERANCES
            and one.ndim
            and one.numel()
            for one in (first, *others)
        )
    )


def triton_check(name: str, trial: Callable[..., None]) -> SelfCheck:
    """Return the check of a kernel of `layers_cuda.py`. Its case begins with the device."""

    def with_triton(*case: object) -> None:
        if not find_spec("triton"):
            raise UnsupportedMachine("Triton is missing, of which paged attention warns")
        from hp_kernels.decoding import layers_cuda  # noqa: F401  # It defines the operators.

        trial(*case)

    return SelfCheck(f"the kernel for {name} is off on {{0}}, which is slower", with_triton)


def _try_norm(device: torch.device, dtype: torch.dtype, weight_dtype: torch.dtype, width: int) -> None:
    x = random_tensors([(2, 3, 5, width)], device, dtype)[0].transpose(1, 2)
    (weight,) = random_tensors([(width,)], device, weight_dtype)
    expected = tokenwise.rms_norm(x.float(), shifted(weight, 1), 0.5)
    require_close("it", [torch.ops.hp.rms_norm(x, weight, 0.5, 1)], [expected], _TOLERANCES[dtype])


def _try_gated(device: torch.device, dtype: torch.dtype) -> None:
    gate, up = (3 * random_tensors([(3, 2200)], device, dtype)[0]).chunk(2, -1)
    found = [torch.ops.hp.gated_activation(gate, up, activation) for activation in COEFFICIENTS]
    expected = [tokenwise.gated(gate.float(), up.float(), activation) for activation in COEFFICIENTS]
    require_close("it", found, expected, _TOLERANCES[dtype])


def _try_rope(device: torch.device, dtype: torch.dtype, width: int) -> None:
    shapes = [(2, 3, 9, width), (2, 3, 2, width), (2, 3, width), (2, 3, width)]
    *both, cos, sin = random_tensors(shapes, device, dtype)
    expected = [x * cos.float()[:, :, None] + rotate_half(x) * sin.float()[:, :, None] for x in both]
    require_close("it", torch.ops.hp.rope(*both, cos, sin), expected, _TOLERANCES[dtype])


_NORM = triton_check("RMSNorm", _try_norm)
_GATED = triton_check("gated activations", _try_gated)
_ROPE = triton_check("RoPE", _try_rope)
