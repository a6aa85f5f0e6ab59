"""Which of a model's modules the lean operators may stand in for. A family's own code is tried first."""

import copy
import inspect
from collections.abc import Callable, Iterable
from functools import cache, partial, update_wrapper
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

import hp_kernels

Forward = Callable[[Any, Tensor], Tensor]
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_ROPE = "apply_rotary_pos_emb"
_ACTIVATIONS = ("silu", "gelu_tanh")


def make_lean(parts: Iterable[nn.Module], *, adapters: bool, linear: bool) -> None:
    """For eager work on a CPU, where nothing fuses them."""
    kinds = [_for_norm, _for_mlp, _for_activation, _for_attention, _for_embedding]
    kinds += [_for_adapter] * adapters + [_for_linear] * linear
    # The trials need real values, also in a dry run.
    with _disable_current_modes(), torch.no_grad(), torch.device("cpu"):
        for module in (module for part in parts for module in part.modules()):
            found = filter(None, (kind(module) for kind in kinds))
            if "forward" not in vars(module) and (forward := next(found, None)):
                module.forward = partial(forward, module)


def _norm(key: str, offset: int, module: Any, x: Tensor) -> Tensor:
    return hp_kernels.fused_rms_norm(
        x, module.weight.float() + offset if offset else module.weight, vars(module)[key]
    )


def _mlp(kind: str, module: Any, x: Tensor) -> Tensor:
    out: Tensor = module.down_proj(
        hp_kernels.fused_gated_activation(module.gate_proj(x), module.up_proj(x), kind)
    )
    return out


def _activation(kind: str, _: Any, input: Tensor) -> Tensor:
    return hp_kernels.fused_gated_activation(input, None, kind)


def _adapted(module: Any, x: Tensor) -> Tensor:
    base, a, b = module.base_layer, module.lora_A.default.weight, module.lora_B.default.weight
    return hp_kernels.fused_lora_linear(x, base.weight, base.bias, a, b, module.scaling["default"])


def _linear(module: Any, input: Tensor) -> Tensor:
    return hp_kernels.fused_linear(input, module.weight, module.bias)


def _embedding(module: Any, input: Tensor) -> Tensor:
    return hp_kernels.fused_embedding(input, module.weight, module.padding_idx)


def _for_norm(module: nn.Module) -> Forward | None:
    shapes = {name: parameter.shape for name, parameter in module.named_parameters(recurse=False)}
    key = next((key for key in ("variance_epsilon", "eps") if isinstance(vars(module).get(key), float)), None)
    if (
        "RMSNorm" not in type(module).__name__
        or list(shapes) != ["weight"]
        or len(shapes["weight"]) != 1
        or not key
    ):
        return None
    twin, (width,) = copy.copy(module), shapes["weight"]
    twin._parameters = {"weight": nn.Parameter(_values(width)[1])}
    # Gemma's weight is what it adds to 1.
    return next((f for offset in (0, 1) if _agree(twin, f := partial(_norm, key, offset), width)), None)


def _for_mlp(module: nn.Module) -> Forward | None:
    if set(module._modules) != {*_PROJECTIONS, "act_fn"} or any(
        p is not None for p in module._parameters.values()
    ):
        return None
    twin = copy.copy(module)
    twin._modules = module._modules | {name: _Turned(by) for by, name in enumerate(_PROJECTIONS, 1)}
    return next((f for kind in _ACTIVATIONS if _agree(twin, f := partial(_mlp, kind), 64)), None)


def _for_activation(module: nn.Module) -> Forward | None:
    """torch's own SiLU is fast, and its tanh is not."""
    if (
        "gelu" not in type(module).__name__.lower()
        or module._modules
        or module._parameters
        or module._buffers
    ):
        return None
    forward = partial(_activation, "gelu_tanh")
    return forward if _agree(copy.copy(module), forward, 64) else None


def _for_attention(module: nn.Module) -> Forward | None:
    return _with_lean_rope(type(module).forward)


@cache
def _with_lean_rope(forward: Any) -> Forward | None:
    """A family's own code, with its decorators, in which only the name of its RoPE means another function."""
    if not isinstance(forward, FunctionType):
        return None
    names, cells = forward.__globals__, forward.__closure__ or ()
    if inner := vars(forward).get("__wrapped__"):
        if not (lean := _with_lean_rope(inner)):
            return None
        cells = tuple(CellType(lean) if cell == CellType(inner) else cell for cell in cells)
    elif _ROPE in forward.__code__.co_names and _is_usual_rope(names.get(_ROPE)):
        names = names | {_ROPE: partial(hp_kernels.fused_rope, names[_ROPE])}
    else:
        return None
    twin = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, cells)
    twin.__kwdefaults__ = forward.__kwdefaults__
    return update_wrapper(twin, forward)


def _is_usual_rope(own: Any) -> bool:
    """The kernel's gradient is checked too, as nothing else does that."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, 4, 5, 40), (1, 2, 5, 40), (1, 5, 40), (1, 5, 40)]
    given = [torch.randn(shape, generator=generator).requires_grad_(len(shape) == 4) for shape in shapes]
    try:
        with torch.enable_grad():
            outs = own(*given), hp_kernels.fused_rope(own, *given)
            found = [(*out, *torch.autograd.grad(out, given[:2], given[:2])) for out in outs]
        return all(torch.allclose(a, b, atol=1e-5) for a, b in zip(*found, strict=True))
    except Exception:  # a function of the same name may take other arguments
        return False


def _for_linear(module: nn.Module) -> Forward | None:
    return _linear if type(module) is nn.Linear else None


def _for_embedding(module: nn.Module) -> Forward | None:
    plain = type(module) is nn.Embedding and module.max_norm is None and not module.scale_grad_by_freq
    return _embedding if plain else None


def _for_adapter(module: Any) -> Forward | None:
    """Adapters are of our own making, so their settings are known."""
    if type(module._modules.get("base_layer")) is not nn.Linear or "lora_A" not in module._modules:
        return None
    frozen = not any(parameter.requires_grad for parameter in module.base_layer.parameters())
    return _adapted if frozen and isinstance(module.lora_dropout.default, nn.Identity) else None


class _Turned(nn.Module):
    """Stands for a projection, and differs from the others."""

    def __init__(self, by: int) -> None:
        super().__init__()
        self._by = by

    def forward(self, x: Tensor) -> Tensor:
        return x.roll(self._by, -1)


def _values(width: int) -> Tensor:
    """Rows so small that an epsilon shows, and so large that a clamp does."""
    sizes = torch.tensor([1e-4, 1, 30, 1e6])[:, None]
    return torch.randn(len(sizes), width, generator=torch.Generator().manual_seed(0)) * sizes


def _agree(twin: nn.Module, forward: Forward, width: int) -> bool:
    own, x, state = type(twin).forward, _values(width)[None], torch.get_rng_state()
    twin.training = True
    try:
        expected = own(twin, x)
        # By each row's size, since far below 0 a GELU is all rounding.
        bound = 1e-5 * expected.abs() + 1e-6 * expected.abs().amax(-1, keepdim=True)
        same = len(inspect.signature(own).parameters) == 2 and bool(
            ((forward(twin, x) - expected).abs() <= bound).all()
        )
    except Exception:  # a module that only looks like one of these may fail in any way
        same = False
    drew = not torch.equal(state, torch.get_rng_state())
    torch.set_rng_state(state)
    return same and not drew
