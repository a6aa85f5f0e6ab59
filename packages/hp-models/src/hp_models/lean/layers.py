"""Which of a model's modules the lean operators may stand in for. Each is tried against its own forward."""

import copy
import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from hp_models.lean.ops import GatedSilu, LowRank, RmsNorm

Forward = Callable[[Any, Tensor], Tensor]
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def make_lean(blocks: Iterable[nn.Module], *, adapters: bool) -> None:
    """For eager work on a CPU, where nothing fuses them."""
    # The trials need real values, also in a dry run.
    with _disable_current_modes(), torch.no_grad(), torch.device("cpu"):
        for module in (module for block in blocks for module in block.modules()):
            forward = _for_norm(module) or _for_mlp(module) or (adapters and _for_adapter(module))
            if forward and "forward" not in vars(module):
                module.forward = partial(forward, module)


def _norm(key: str, offset: int, module: Any, x: Tensor) -> Tensor:
    weight = module.weight.float() + offset if offset else module.weight
    out: Tensor = RmsNorm.apply(x, weight, vars(module)[key])
    return out


def _mlp(module: Any, x: Tensor) -> Tensor:
    out: Tensor = module.down_proj(GatedSilu.apply(module.gate_proj(x), module.up_proj(x)))
    return out


def _adapted(module: Any, x: Tensor) -> Tensor:
    base, a, b = module.base_layer, module.lora_A.default.weight, module.lora_B.default.weight
    rows = x.reshape(-1, x.shape[-1]).to(a.dtype)
    out: Tensor = LowRank.apply(rows, base.weight, base.bias, a, b, module.scaling["default"])
    return out.view(*x.shape[:-1], len(b))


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
    return _mlp if _agree(twin, _mlp, 64) else None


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
        same = len(inspect.signature(own).parameters) == 2 and torch.allclose(
            forward(twin, x), own(twin, x), rtol=1e-5, atol=1e-30
        )
    except Exception:  # a module that only looks like one of these may fail in any way
        same = False
    drew = not torch.equal(state, torch.get_rng_state())
    torch.set_rng_state(state)
    return same and not drew
