"""Replaces the forward of each module that computes the same function as one of hp-kernels' fused layers.

A class's name proves nothing, so a norm, MLP or activation is first run beside its replacement.
"""

import inspect
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hp_kernels import (
    SelfCheck,
    fused_embedding,
    fused_gated_activation,
    fused_linear,
    fused_lora_linear,
    fused_rms_norm,
    fused_rope,
    require_close,
)
from hp_models._compat import shallow_copy
from hp_models.architecture.grouped import fused_experts
from hp_models.architecture.packed import formats_of
from hp_models.architecture.rebinding import global_functions, with_globals
from hp_parallel import is_forward_replaced, replace_forward

Forward = Callable[..., Any]  # takes the module first
Activation = Literal["silu", "gelu_tanh"]
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_ACTIVATIONS: tuple[Activation, ...] = ("silu", "gelu_tanh")
_TRIAL_WIDTH = 64
_ROPE = "apply_rotary_pos_emb"


def fuse_layers(roots: Iterable[nn.Module], *, adapters: bool, linear: bool) -> None:
    """Fuse the modules under `roots`. This is for eager work, where no compiler does it."""
    matchers = [_match_norm, _match_mlp, _match_activation, _match_attention, _match_embedding]
    if adapters:
        matchers.append(_match_lora)
    if linear:
        matchers += [_match_linear, _match_experts]
    for module in (module for root in roots for module in root.modules()):
        matches = filter(None, (match(module) for match in matchers))
        if not is_forward_replaced(module) and (forward := next(matches, None)):
            replace_forward(module, forward)


def fuse_for_generation(model: nn.Module) -> None:
    """Leave few launches to a model on CUDA that only generates. It must stay in `eval` mode."""
    _shorten([model], _is_lora, in_place=True)
    fuse_layers([model], adapters=False, linear=False)


def shorten_adapters(roots: Iterable[nn.Module], *, in_place: bool) -> None:
    """Give LoRA's layers a formula in plain torch that, unlike peft's, makes no pass of their full width.

    This is for accelerators, whether or not their blocks are compiled.
    """
    _shorten(roots, _match_lora, in_place=in_place)


def _shorten(roots: Iterable[nn.Module], matches: Callable[[nn.Module], object], *, in_place: bool) -> None:
    for module in (module for root in roots for module in root.modules()):
        if not is_forward_replaced(module) and matches(module):
            replace_forward(module, _lora_by_addmm, in_place)


def _lora_by_addmm(module: Any, in_place: bool, x: Tensor) -> Tensor:
    if module.disable_adapters or module.merged:
        out: Tensor = type(module).forward(module, x)
        return out
    a, b = module.lora_A.default.weight, module.lora_B.default.weight
    rows = x.reshape(-1, x.shape[-1]).to(a.dtype)
    base: Tensor = module.base_layer(rows)
    low_rank, scale = F.linear(rows, a), module.scaling["default"]
    shape = *x.shape[:-1], b.shape[0]
    if torch.compiler.is_compiling():
        # There, `addmm_` would copy its input first. Behind the views, the sum joins the next kernel.
        return base.view(shape) + F.linear(low_rank * scale, b).view(shape)
    if torch.is_grad_enabled():  # `alpha` saves a launch, but its backward would scale a wide gradient.
        low_rank, scale = low_rank * scale, 1
    total: Tensor = (base.addmm_ if in_place else base.addmm)(low_rank, b.T, alpha=scale)
    return total.view(shape)


def _norm(eps_name: str, offset: int, module: Any, x: Tensor) -> Tensor:
    return fused_rms_norm(x, module.weight, getattr(module, eps_name), offset)


def _mlp(activation: Activation, module: Any, x: Tensor) -> Tensor:
    out: Tensor = module.down_proj(fused_gated_activation(module.gate_proj(x), module.up_proj(x), activation))
    return out


def _gelu(_: Any, input: Tensor) -> Tensor:
    return fused_gated_activation(input, None, "gelu_tanh")


def _lora(module: Any, x: Tensor) -> Tensor:
    base = module.base_layer
    # A reference model is the same model with peft's adapters switched off.
    if module.disable_adapters or module.merged:
        out: Tensor = type(module).forward(module, x)
        return out
    a, b = module.lora_A.default.weight, module.lora_B.default.weight
    stored = formats_of(base).get("weight")
    weight = base.weight_packed if stored else base.weight
    return fused_lora_linear(x, weight, base.bias, a, b, module.scaling["default"], stored)


def _linear(module: Any, input: Tensor) -> Tensor:
    return fused_linear(input, module.weight, module.bias)


def _embedding(module: Any, input: Tensor) -> Tensor:
    return fused_embedding(input, module.weight, module.padding_idx)


def _match_norm(module: nn.Module) -> Forward | None:
    if "RMSNorm" not in type(module).__name__:
        return None
    shapes = {name: parameter.shape for name, parameter in module.named_parameters(recurse=False)}
    eps_names = [n for n in ("variance_epsilon", "eps") if isinstance(getattr(module, n, None), float)]
    if list(shapes) != ["weight"] or len(shapes["weight"]) != 1 or not eps_names:
        return None
    # Gemma's weight is what it adds to 1.
    candidates = (partial(_norm, eps_names[0], offset) for offset in (0, 1))
    return next((one for one in candidates if _is_equivalent(module, one, shapes["weight"][0])), None)


def _match_mlp(module: nn.Module) -> Forward | None:
    children = {name for name, _ in module.named_children()}
    if children != {*_PROJECTIONS, "act_fn"} or list(module.parameters(recurse=False)):
        return None
    for activation in _ACTIVATIONS:
        if _is_equivalent(module, forward := partial(_mlp, activation), gelu=activation == "gelu_tanh"):
            return forward
    return None


def _match_activation(module: nn.Module) -> Forward | None:
    """Match a GELU alone, since torch's own SiLU is fast and its tanh is not."""
    parts = [*module.children(), *module.parameters(), *module.buffers()]
    if "gelu" not in type(module).__name__.lower() or parts:
        return None
    return _gelu if _is_equivalent(module, _gelu, gelu=True) else None


def _match_attention(module: nn.Module) -> Forward | None:
    return with_fused_rope(type(module).forward)


def _match_linear(module: nn.Module) -> Forward | None:
    return _linear if type(module) is nn.Linear else None


def _match_experts(module: nn.Module) -> Forward | None:
    # transformers' common interface marks its experts so.
    return fused_experts if "is_transposed" in vars(module) else None


def _match_embedding(module: nn.Module) -> Forward | None:
    plain = type(module) is nn.Embedding and module.max_norm is None and not module.scale_grad_by_freq
    return _embedding if plain else None


def _match_lora(module: Any) -> Forward | None:
    """Match LoRA on a frozen linear layer. It needs no trial, since hp makes the adapters itself."""
    return _lora if _is_lora(module) and isinstance(module.lora_dropout.default, nn.Identity) else None


def _is_lora(module: Any) -> bool:
    children = dict(module.named_children())
    base = children.get("base_layer")
    is_linear = isinstance(base, nn.Linear) and type(base).forward is nn.Linear.forward
    if "lora_A" not in children or not is_linear:
        return False
    return not any(parameter.requires_grad for parameter in module.base_layer.parameters())


@cache
def with_fused_rope(forward: Any) -> Forward | None:
    """Return a copy of a class's `forward` that calls the fused RoPE, or None if its RoPE is another."""
    own = global_functions(forward).get(_ROPE)
    if not (own and SelfCheck(None, _try_rope).passes(own)):  # Another kind of RoPE is no fault.
        return None
    fused: Forward = with_globals(forward, {_ROPE: partial(fused_rope, own)})
    return fused


def _try_rope(own: Callable[..., Any]) -> None:
    """Compare with the formula, since `fused_rope` would call `own` itself while its kernel is off."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, 4, 5, 40), (1, 2, 5, 40), (1, 5, 40), (1, 5, 40)]
    *both, cos, sin = (torch.randn(shape, generator=generator, device="cpu") for shape in shapes)
    expected = [x * cos + torch.cat([-x[..., 20:], x[..., :20]], -1) * sin for x in both]
    require_close("the family's RoPE", own(*both, cos, sin), expected, 1e-6)


def _is_equivalent(
    module: nn.Module, forward: Forward, width: int = _TRIAL_WIDTH, *, gelu: bool = False
) -> bool:
    # A module that only looks like a known one is no fault, so nothing is warned.
    return SelfCheck(None, partial(_trial, module, forward, width, gelu)).passes()


@torch.no_grad()
def _trial(module: nn.Module, forward: Forward, width: int, gelu: bool) -> None:
    # The tokens are so small that an epsilon shows, and so large that a clamp does.
    # In fp64 the fused layers take their torch forms, so a model for a GPU builds no C++.
    sizes = torch.tensor([1e-4, 1, 30, 1e6], dtype=torch.float64, device="cpu")[:, None]
    x = torch.randn(1, len(sizes), width, generator=torch.Generator().manual_seed(0), device="cpu") * sizes
    # The real weights may be on `meta`.
    weights = {name: nn.Parameter(x[0, 1].clone()) for name, _ in module.named_parameters(recurse=False)}
    projections = {name: _Roll(by) for by, name in enumerate(_PROJECTIONS, 1) if hasattr(module, name)}
    stand_in = shallow_copy(module, parameters=weights, children=projections)
    stand_in.training = True
    own = type(module).forward
    with torch.random.fork_rng([]):
        state, expected = torch.get_rng_state(), own(stand_in, x)
        has_dropout = not torch.equal(state, torch.get_rng_state())
    bound = 1e-5 * expected.abs()
    if gelu:
        # Far below 0, a GELU is all rounding, so its error is measured against each token's largest value.
        bound += 1e-6 * expected.abs().amax(-1, keepdim=True)
    close = ((forward(stand_in, x) - expected).abs() <= bound).all()
    if has_dropout or not close or len(inspect.signature(own).parameters) != 2:
        raise ValueError(f"{type(module).__name__} computes another function")


class _Roll(nn.Module):
    """A stand-in for a projection that has no weights, and differs from the other projections."""

    def __init__(self, by: int) -> None:
        super().__init__()
        self._by = by

    def forward(self, x: Tensor) -> Tensor:
        return x.roll(self._by, -1)
