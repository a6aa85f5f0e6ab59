"""Merges a peft adapter that lies beside a model's weights, which `from_pretrained` would apply to them."""

import copy
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hp_models.adapters.lora import PEFT_PREFIX, import_peft
from hp_models.errors import ModelError, model_fault
from hp_models.io.saved_adapter import PLAIN_INITS
from hp_models.io.tensor_files import TensorFiles

_UNSUPPORTED = ("layer_replication", "target_parameters", "trainable_token_indices", "lora_bias")


class EmbeddedAdapter:
    """LoRA or DoRA on linear layers, with any modules that it saves whole. Anything else is refused.

    `files` are the adapter's config and weights. `unused` has the base's keys that `model` has no place for.
    """

    def __init__(self, files: list[Path], model: PreTrainedModel, unused: Collection[str]) -> None:
        self._folder, self._files = files[0].parent, TensorFiles(files[1:])
        self._keys = {key.removeprefix(PEFT_PREFIX): key for key in self._files.meta_tensors}
        config, layers = self._injected(model)
        self._layers = {f"{name}.weight": layer for name, layer in layers.items()}
        self._dora, saved = config.use_dora, config.modules_to_save or ()
        state = model.state_dict(keep_vars=True)
        self._whole = [name for name in state if any(f"{module}." in name for module in saved)]
        shapes = {name: state[name].shape for name in self._whole}
        for name, layer in layers.items():
            if layer.lora_variant or not isinstance(layer.base_layer, nn.Linear | Conv1D):
                raise self._refusal(f"it does not adapt {name} as a linear layer with plain LoRA or DoRA")
            a, b = layer.lora_A["default"].weight.shape, layer.lora_B["default"].weight.shape
            shapes |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
            if self._dora:
                shapes[f"{name}.lora_magnitude_vector"] = b[:1]
        for name in (*self._layers, *self._whole):
            if sum(tensor is state[name] for tensor in state.values()) > 1:
                raise self._refusal(f"it changes {name}, and not the tensor that is tied to it")
        found = {name: self._files.meta_tensors[key].shape for name, key in self._keys.items()}
        for name in sorted(shapes.keys() | found.keys()):
            left_out = name in unused or f"{name.partition('.lora_')[0]}.weight" in unused
            if found.get(name) != shapes.get(name) and (name in shapes or not left_out):
                raise self._refusal(f"its config, its weights and the model do not agree about {name}")

    def merged(self, name: str, tensor: Tensor) -> Tensor:
        """Return one of the model's tensors as the adapter makes it. An adapted weight is in fp32."""
        if name in self._whole:
            return self._files.read(self._keys[name])
        if name not in self._layers:
            return tensor
        layer, module = self._layers[name], name.removesuffix(".weight")

        def read(part: str) -> Tensor:
            return self._files.read(self._keys[f"{module}.{part}"]).float()

        transposed = isinstance(layer.base_layer, Conv1D)
        change = read("lora_B.weight") @ read("lora_A.weight")
        weight = (tensor.T if transposed else tensor).float().add(change, alpha=layer.scaling["default"])
        if self._dora:
            weight = weight * (read("lora_magnitude_vector") / weight.norm(dim=1))[:, None]
        return weight.T.contiguous() if transposed else weight

    def _injected(self, model: PreTrainedModel) -> tuple[Any, dict[str, Any]]:
        """Return the config, and the layers that peft makes of it in a copy of the model on `meta`."""
        peft = import_peft()
        try:
            config: Any = peft.PeftConfig.from_pretrained(str(self._folder))
            if type(config) is not peft.LoraConfig:
                raise ValueError("it is no LoRA adapter")
            if config.init_lora_weights not in PLAIN_INITS:
                raise ValueError(f"its init_lora_weights is {config.init_lora_weights}")
            if key := next((key for key in _UNSUPPORTED if vars(config).get(key)), None):
                raise ValueError(f"it sets {key}")
            plain = copy.deepcopy(config)
            plain.init_lora_weights, plain.use_dora, plain.modules_to_save = False, False, None
            with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
                adapted = peft.inject_adapter_in_model(plain, copy.deepcopy(model), low_cpu_mem_usage=True)
        except Exception as error:  # peft raises many kinds.
            raise self._refusal(model_fault(error).rstrip(".")) from None
        return config, {
            name: m for name, m in adapted.named_modules() if isinstance(m, peft.tuners.lora.LoraLayer)
        }

    def _refusal(self, cause: str) -> ModelError:
        return ModelError(
            f"{self._folder} has an adapter beside its weights, which hp cannot merge exactly: {cause}.\n"
            "Merge it with peft's merge_and_unload, and train that model. To train without the adapter, "
            "move adapter_config.json away."
        )
