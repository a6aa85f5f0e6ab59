"""LoRA on stacked experts. Its factors are stacked too, so layouts treat them as experts' weights."""

from collections.abc import Mapping

from torch import Tensor, nn

from hp_models.architecture.experts import is_transposed, use_own_experts_forward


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
                if is_transposed(module):
                    outputs, inputs = inputs, outputs
                    self._transposed.add(f"{owner}.{key}")
                module.lora_A[key] = nn.Parameter(weight.new_zeros(count, rank, inputs))
                module.lora_B[key] = nn.Parameter(weight.new_zeros(count, outputs, rank))
            use_own_experts_forward(module, scale)

    def change(self, trained: Mapping[str, Tensor], name: str) -> Tensor:
        """Return what the adapter adds to one of the `weights`."""
        a, b = (trained[factor] for factor in factors_of(name))
        change = b @ a * self._scale
        return change.mT if name in self._transposed else change

    def peft_state_dict(self, trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the factors as peft holds them: flat, in one wrapper around the other for each stack."""
        return {
            key: trained[name].flatten(0, 1)
            if ".lora_A." in name
            else trained[name].permute(1, 2, 0).flatten(1)
            for name, key in self.peft_keys().items()
        }

    def peft_keys(self) -> dict[str, str]:
        """Return peft's key for each factor."""
        return {
            factor: f"{owner}{'.base_layer' * depth}.lora_{side}.weight"
            for owner, keys in self._by_module.items()
            for depth, key in enumerate(reversed(keys))
            for side, factor in zip("AB", factors_of(f"{owner}.{key}"), strict=True)
        }


def stacked_from_peft(name: str, flat: Tensor, count: int) -> Tensor:
    """Undo `peft_state_dict` for the factor `name` of `count` experts."""
    if ".lora_A." in name:
        return flat.reshape(count, -1, flat.shape[1])
    return flat.reshape(len(flat), -1, count).permute(2, 0, 1)


def factors_of(name: str) -> list[str]:
    """Return the names of A and B for a stack of this name."""
    owner, _, key = name.rpartition(".")
    return [f"{owner}.lora_{side}.{key}" for side in "AB"]
