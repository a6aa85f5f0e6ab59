"""Packing through stateful layers: short convolutions, gated DeltaNet and its relatives, and Mamba 1 and 2.

Across families, transformers computes these by a few global functions of the same names. A module that
calls one keeps its own forward, with hp-kernels' operators in their place, so everything around them runs
on the whole pack. The probe checks the result.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from hp_kernels import (
    causal_conv,
    convolution_step,
    delta_rule_step,
    gated_delta_rule,
    gated_linear_attention,
    selective_scan,
    with_history,
)
from hp_models._compat import plain_torch_function
from hp_models.architecture.rebinding import global_functions, with_globals
from hp_parallel import replace_forward, wrap_forward

# Many families hand no keyword arguments down to these layers, so a function gives them the ranges.
_RANGES: ContextVar[Callable[[], Tensor]] = ContextVar("ranges")


class StatefulLayers:
    """Finds the stateful modules of a decoder and its `blocks`, and keeps their documents apart.

    Attributes:
        state_products: For each such module, the multiplications by its state that one token takes.
    """

    def __init__(self, decoder: nn.Module, blocks: Sequence[nn.Module], *, packed: bool) -> None:
        modules = dict.fromkeys(module for root in (decoder, *blocks) for module in root.modules())
        forwards = {module: forward for module in modules if (forward := _packed_forward_of(module))}
        self.state_products = {module: _state_products(module) for module in forwards}
        for module, forward in forwards.items() if packed else ():
            replace_forward(module, forward)
        for block in blocks if packed else ():
            if not self.state_products.keys().isdisjoint(block.modules()):
                # A recomputation repeats the block's arguments, long after `documents` has ended.
                block.register_forward_pre_hook(_add_ranges, with_kwargs=True, prepend=True)
                wrap_forward(block, _with_ranges)

    def __bool__(self) -> bool:
        return bool(self.state_products)


@contextmanager
def packed_documents(ranges: Tensor) -> Iterator[None]:
    """Give the stateful layers that run inside this block the micro-batch's `document_ranges`."""
    token = _RANGES.set(lambda: ranges)
    try:
        yield
    finally:
        _RANGES.reset(token)


def use_torch_operators(model: nn.Module, *, fused_steps: bool = False) -> None:
    """Make a plain model call transformers' own torch code, where it might call a CUDA kernel on a CPU.

    With `fused_steps`, hp's kernels take the single tokens of generation.
    """
    for module in model.modules():
        if operators := _operators_of(forward := type(module).forward):
            in_torch = {name: inspect.unwrap(function) for name, function in operators.items()}
            for name in _STEPS.keys() & global_functions(forward).keys() if fused_steps else ():
                in_torch[name] = partial(_STEPS[name], inspect.unwrap(global_functions(forward)[name]))
            replace_forward(module, with_globals(forward, in_torch))


def _add_ranges(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, kwargs if "hp_ranges" in kwargs else kwargs | {"hp_ranges": _current()}


def _with_ranges(
    forward: Callable[..., Any], *args: Any, hp_ranges: Callable[[], Tensor], **kwargs: Any
) -> Any:
    with packed_documents(hp_ranges()):
        return forward(*args, **kwargs)


def _current() -> Callable[[], Tensor]:
    try:
        return _RANGES.get()
    except LookupError:
        raise NotImplementedError("this model's stateful layers run only inside ModelWithLoss") from None


def _one_row(*tensors: Tensor) -> list[Tensor]:
    if any(len(tensor) != 1 for tensor in tensors):
        raise NotImplementedError("a stateful layer splits the tokens into several rows")
    return [tensor.squeeze(0) for tensor in tensors]


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    if dilation > 1:
        weight = F.pad(weight[..., None], (dilation - 1, 0)).flatten(1)[:, dilation - 1 :]
    silu = activation in ("silu", "swish")
    out = causal_conv(_one_row(x)[0].T, weight, bias, _current()(), silu=silu).T[None]
    return out if silu or activation is None else ACT2FN[activation](out)


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value, g, beta = _one_row(query, key, value, g, beta)
    out = gated_delta_rule(query, key, value, g, beta, _current()(), normalize=use_qk_l2norm_in_kernel)
    return out[None], None


def _mamba2(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = (0.0, math.inf),
    **_: Any,
) -> Tensor:
    x, dt, B, C = _one_row(x.float(), dt, B, C)
    dt = _time_step(dt, dt_bias, dt_softplus).clamp(*dt_limit)
    out = gated_linear_attention(C, B, x * dt[..., None], A * dt, _current()())
    return (out if D is None else out.addcmul(x, D.float()[:, None]))[None]


def _mamba(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **_: Any,
) -> Tensor:
    x, dt, B, C = (tensor.T for tensor in _one_row(x, dt, B, C))
    out = selective_scan(x.float(), _time_step(dt, delta_bias, delta_softplus), A, B, C, _current()())
    out = (out if D is None else out.addcmul(x, D.float())).T[None]
    return (out if z is None else out * F.silu(z)).to(x.dtype)


def _time_step(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt.float() if bias is None else dt.float() + bias.float()
    return F.softplus(dt) if softplus else dt


def _not_fused(*_: Any, **__: Any) -> None:
    """Decline a whole Mamba layer's kernel, which would see one document and pass over adapters."""


_OPERATORS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba_selective_scan": _mamba,
    "mamba2_split_conv1d_scan_combined": _not_fused,
    "mamba_inner_fn": _not_fused,
}
_STEPS = {"causal_conv1d_update": convolution_step, "torch_recurrent_gated_delta_rule": delta_rule_step}


@cache
def _operators_of(forward: Any) -> dict[str, Any]:
    return {name: function for name, function in global_functions(forward).items() if name in _OPERATORS}


@cache
def _packed_forward(forward: Any) -> Any:
    return with_globals(forward, {name: _OPERATORS[name] for name in _operators_of(forward)})


def _packed_forward_of(module: nn.Module) -> Callable[..., Any] | None:
    """Return the forward that keeps a stateful module's documents apart, or None for any other module."""
    if _operators_of(type(module).forward):
        packed: Callable[..., Any] = _packed_forward(type(module).forward)
        return packed
    if "slope_rate" in dict(module.named_buffers(recurse=False)):
        return _lightning_attention
    convolutions = [child for child in module.children() if isinstance(child, nn.Conv1d)]
    # A scan has parameters of its own. With nothing but projections, the convolutions are all the state.
    layers = (dict(child.named_children()).get("base_layer", child) for child in module.children())
    only_those = all(isinstance(layer, nn.Linear | nn.Conv1d) for layer in layers)
    return _convolving if convolutions and only_those and not list(module.parameters(recurse=False)) else None


def _convolving(module: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Run a module that convolves in its own code on the pack, with each document's history before it."""
    if any(isinstance(given, Tensor) for given in (*args, *kwargs.values())):
        raise NotImplementedError("a layer with a convolution takes more than the hidden state")
    convolutions = (child for child in module.children() if isinstance(child, nn.Conv1d))
    reach = sum((conv.kernel_size[0] - 1) * conv.dilation[0] for conv in convolutions)
    extended, rows = with_history(_one_row(hidden)[0], _current()(), max(reach, 1))
    out = type(module).forward(module, extended[None], *args, **kwargs)
    return (
        out.index_select(1, rows) if isinstance(out, Tensor) else tuple(t.index_select(1, rows) for t in out)
    )


def _lightning_attention(module: Any, hidden_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
    """Compute linear attention with a fixed decay for each head, which the layer computes itself."""
    (x,) = _one_row(hidden_states)
    query, key, value = module.act_fn(module.qkv_proj(x)).unflatten(1, (-1, 3, module.head_dim)).unbind(2)
    decay = -module.slope_rate.flatten().float().expand(len(x), -1)
    out = module.norm(gated_linear_attention(query, key, value, decay, _current()()).flatten(1))
    return module.out_proj(module.output_gate(x).sigmoid() * out)[None], None


def _state_products(module: nn.Module) -> int:
    """Count a token's multiplications by the state: a write and a read, and in the delta rule two reads."""

    def size(*names: str) -> int:
        return next((vars(module)[name] for name in names if name in vars(module)), 0)

    used = {_OPERATORS[name] for name in _operators_of(type(module).forward)}
    if _packed_forward_of(module) is _lightning_attention:
        return 2 * size("num_attention_heads") * size("head_dim") ** 2
    if _delta_rule in used:
        heads = size("num_v_heads", "num_heads")
        return 3 * heads * size("head_k_dim", "head_dim") * size("head_v_dim", "head_dim")
    return 2 * size("intermediate_size") * size("ssm_state_size") if used & {_mamba, _mamba2} else 0


class _Ones(Tensor):
    __torch_function__ = plain_torch_function  # type: ignore[assignment]
    __hash__ = Tensor.__hash__

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return torch.full(self.shape, other == 1) if isinstance(other, int) else super().__eq__(other)


def known_to_be_ones(mask: Tensor) -> Tensor:
    """transformers asks whether a hybrid's mask is all ones. The host answers, and so need not wait."""
    return mask.as_subclass(_Ones) if type(mask) is Tensor and not mask.is_cpu else mask
