"""The forward of stacked experts whose weights have an adapter, are quantized, or both."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hp_kernels import WeightFormat, dequantize
from hp_models._compat import GROUPED_LINEAR, experts_implementation, grouped_experts_forward
from hp_models.architecture.grouped import grouped_linear
from hp_models.architecture.packed import formats_of, packed_weight
from hp_models.architecture.rebinding import with_globals
from hp_parallel import replace_forward

_ALIGNMENT = 8  # The grouped matmul needs rows of a multiple of 16 bytes.


def use_own_experts_forward(experts: nn.Module, lora_scale: float) -> None:
    """Make the module read its `lora_A` and `lora_B` and its packed weights, whichever it has."""
    # transformers' common interface marks its experts so. Routers and EP rely on their three arguments.
    replace_forward(experts, _routed if "is_transposed" in vars(experts) else _unrouted, lora_scale)


def is_transposed(experts: nn.Module) -> bool:
    """Return whether its stacks are [experts, in, out]."""
    return bool(vars(experts).get("is_transposed"))


def recomputed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a layer with a forward of its own again in the backward, so that it keeps no decoded weight."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _factors(module: Any) -> dict[str, tuple[Tensor, Tensor]]:
    adapted = dict(module.named_children()).get("lora_A", ())
    return {key: (module.lora_A[key], module.lora_B[key]) for key in adapted}


def _with_weights(module: nn.Module, weights: dict[str, Tensor]) -> nn.Module:
    other = object.__new__(type(module))  # `copy.copy` would construct an FSDP unit anew.
    vars(other).update(vars(module), **weights)
    return other


def _routed(
    module: Any, scale: float, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Any:
    """Run transformers' own forward, with another grouped matmul in it."""
    given = hidden_states, top_k_index, top_k_weights
    if experts_implementation(module.config) == "eager":
        return _unrouted(module, scale, *given)
    stored = {packed_weight(module, key): one for key, one in formats_of(module).items()}
    module = _with_weights(module, {key: packed_weight(module, key) for key in formats_of(module)})
    factors = {getattr(module, key): pair for key, pair in _factors(module).items()}

    def grouped(
        x: Tensor, weight: Tensor, ends: Tensor, *, bias: Tensor | None, is_transposed: bool
    ) -> Tensor:
        if weight in stored:
            out: Tensor = _QuantizedGroups.apply(x, weight, ends, stored[weight], is_transposed)
            out = out if bias is None else out + bias
        else:
            out = grouped_linear(x, weight, ends, bias=bias, is_transposed=is_transposed)
        if weight not in factors:
            return out
        a, b = factors[weight]
        padding = -a.shape[1] % _ALIGNMENT
        low = grouped_linear(x, F.pad(a, (0, 0, 0, padding)), ends) * scale
        added: Tensor = grouped_linear(low, F.pad(b, (0, padding)), ends)
        return out + added

    return with_globals(grouped_experts_forward, {GROUPED_LINEAR: grouped})(module, *given)


def _unrouted(module: Any, scale: float, *args: Any, **kwargs: Any) -> Any:
    """Run the module's own forward on whole stacks. Decoded ones are made again in the backward."""
    run = partial(_on_whole_stacks, module, scale)
    return recomputed(run, *args, **kwargs) if formats_of(module) else run(*args, **kwargs)


def _on_whole_stacks(module: Any, scale: float, *args: Any, **kwargs: Any) -> Any:
    factors = _factors(module)
    stacks = {key: getattr(module, key) for key in (*formats_of(module), *factors)}
    for key, (a, b) in factors.items():
        left, right = (a.mT, b.mT) if is_transposed(module) else (b, a)
        stacks[key] = torch.baddbmm(stacks[key], left, right, alpha=scale)
    return type(module).forward(_with_weights(module, stacks), *args, **kwargs)


class _QuantizedGroups(torch.autograd.Function):
    """A grouped matmul that saves only the packed stack."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, packed: Tensor, ends: Tensor, stored: WeightFormat, transposed: bool
    ) -> Tensor:
        ctx.save_for_backward(packed, ends)
        ctx.settings = stored, transposed
        return grouped_linear(x, dequantize(packed, stored, x.dtype), ends, is_transposed=transposed)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (packed, ends), (stored, transposed) = ctx.saved_tensors, ctx.settings
        stack = dequantize(packed, stored, grad_output.dtype)
        grad_x = grouped_linear(grad_output.contiguous(), stack, ends, is_transposed=not transposed)
        return grad_x, None, None, None, None
