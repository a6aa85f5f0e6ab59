"""LoRA on stacked experts. Its factors are stacked too, so layouts treat them as experts' weights."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hp_models._compat import GROUPED_LINEAR, experts_implementation, grouped_experts_forward, shallow_copy
from hp_models.architecture.rebinding import global_functions, with_globals
from hp_parallel import is_expert_weight, replace_forward

_ALIGNMENT = 8  # The grouped matmul needs rows of a multiple of 16 bytes.


class ExpertAdapters:
    """Gives each stack of matrices its `lora_A` [experts, rank, in] and `lora_B` [experts, out, rank].

    `weights` names the stacks. peft would form each adapted stack in full, and its gradient too.
    """

    def __init__(self, model: nn.Module, weights: list[str], rank: int, scale: float) -> None:
        self.weights, self._scale, self._transposed = weights, scale, set[str]()
        self._by_module: dict[str, list[str]] = {}
        for name in weights:
            self._by_module.setdefault(name.rpartition(".")[0], []).append(name.rpartition(".")[2])
        for owner, keys in self._by_module.items():
            module = model.get_submodule(owner)
            module.lora_A, module.lora_B = nn.ParameterDict(), nn.ParameterDict()
            for key in keys:
                count, outputs, inputs = (weight := module.get_parameter(key)).shape
                if _is_transposed(module):
                    outputs, inputs = inputs, outputs
                    self._transposed.add(f"{owner}.{key}")
                module.lora_A[key] = nn.Parameter(weight.new_zeros(count, rank, inputs))
                module.lora_B[key] = nn.Parameter(weight.new_zeros(count, outputs, rank))
            # Routers observe experts, and expert parallelism sends them tokens, by their arguments.
            replace_forward(module, _routed if _is_routed(module) else _unrouted, scale)

    def change(self, trained: Mapping[str, Tensor], name: str) -> Tensor:
        """Return what the adapter adds to one of the `weights`."""
        a, b = (trained[factor] for factor in factors_of(name))
        change = b @ a * self._scale
        return change.mT if name in self._transposed else change

    def peft_state_dict(self, trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the factors as peft holds them: flat, in one wrapper around the other for each stack."""
        state = {}
        for owner, keys in self._by_module.items():
            for depth, key in enumerate(reversed(keys)):
                a, b = (trained[factor] for factor in factors_of(f"{owner}.{key}"))
                wrapper = owner + ".base_layer" * depth
                state[f"{wrapper}.lora_A.weight"] = a.flatten(0, 1)
                state[f"{wrapper}.lora_B.weight"] = b.permute(1, 2, 0).flatten(1).contiguous()
        return state


def stacked_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the model's stacks of experts' matrices, by name."""
    return {name: weight for name, weight in model.named_parameters() if is_expert_weight(name, weight)}


def factors_of(name: str) -> list[str]:
    """Return the names of A and B for a stack of this name."""
    owner, _, key = name.rpartition(".")
    return [f"{owner}.lora_{side}.{key}" for side in "AB"]


def _is_transposed(module: nn.Module) -> bool:
    return bool(vars(module).get("is_transposed"))


def _is_routed(module: nn.Module) -> bool:
    """Return whether the experts follow transformers' common interface, which marks them so."""
    return "is_transposed" in vars(module)


def _routed(
    module: Any, scale: float, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Any:
    given = hidden_states, top_k_index, top_k_weights
    if experts_implementation(module.config) == "eager":
        return _unrouted(module, scale, *given)
    factors = {getattr(module, key): (module.lora_A[key], module.lora_B[key]) for key in module.lora_A}
    # transformers' own forward runs, with each token's low-rank product added to each grouped matmul.
    own = global_functions(grouped_experts_forward)[GROUPED_LINEAR]

    def adapted(x: Tensor, weight: Tensor, ends: Tensor, **options: Any) -> Tensor:
        out: Tensor = own(x, weight, ends, **options)
        if weight not in factors:
            return out
        a, b = factors[weight]
        padding = -a.shape[1] % _ALIGNMENT
        low = own(x, F.pad(a, (0, 0, 0, padding)), ends) * scale
        added: Tensor = own(low, F.pad(b, (0, padding)), ends)
        return out + added

    return with_globals(grouped_experts_forward, {GROUPED_LINEAR: adapted})(module, *given)


def _unrouted(module: Any, scale: float, *args: Any, **kwargs: Any) -> Any:
    """Run the module's own forward on the adapted stacks."""
    adapted: dict[str, Any] = {}
    for key in module.lora_A:
        a, b = module.lora_A[key], module.lora_B[key]
        left, right = (a.mT, b.mT) if _is_transposed(module) else (b, a)
        adapted[key] = torch.baddbmm(getattr(module, key), left, right, alpha=scale)
    return type(module).forward(shallow_copy(module, parameters=adapted, children={}), *args, **kwargs)
