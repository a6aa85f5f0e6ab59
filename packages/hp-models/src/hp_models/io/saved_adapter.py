"""A LoRA adapter in peft's form, whose training goes on. What hp cannot reproduce is refused."""

import copy
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hp_models.adapters.lora import PEFT_PREFIX
from hp_models.adapters.settings import Lora, is_inside
from hp_models.architecture.modules import decoder_blocks, name_of
from hp_models.errors import ModelError
from hp_models.io.tensor_files import TensorFiles

# The others, such as PiSSA, change the base's weights as the adapter loads.
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
# peft warns of any key that it does not know in its config, so this one is in the weights' header.
BASE_QUANTIZATION = "hp_base_quantization"
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
# These are read here, say only which tensors the file has, or do not act on a saved adapter.
_UNDERSTOOD = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "base_model_name_or_path", "revision"),
    *("modules_to_save", "trainable_token_indices", "target_parameters", "target_modules", "exclude_modules"),
    *("layers_to_transform", "layers_pattern", "fan_in_fan_out", "ensure_weight_tying", "inference_mode"),
    *("peft_version", "auto_mapping", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
}
_ALLOWED: Mapping[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none",),
    "init_lora_weights": PLAIN_INITS,
}


class SavedAdapter:
    """An adapter that peft has saved. Its `files` are read at once, since an export may replace them.

    Attributes:
        base: The name and revision of the model that it adapts.
        quantization: `nf4` if hp quantized that model to train it, or else None.
    """

    def __init__(self, name: str, revision: str | None, files: list[Path]) -> None:
        self.name, self.revision, self.files = name, revision, files
        try:
            config = self._config = dict(json.loads(files[0].read_text(encoding="utf-8")))
        except (OSError, ValueError, TypeError) as error:
            raise ModelError(f"{files[0]} cannot be read ({error}).\nCopy the adapter again.") from None
        self._require("base_model_name_or_path")
        self.base: tuple[str, str | None] = config["base_model_name_or_path"], config.get("revision")
        weights = TensorFiles(files[1:])
        self.quantization = weights.metadata.get(BASE_QUANTIZATION)
        self._state = {
            key.removeprefix(PEFT_PREFIX): weights.read(key).clone() for key in weights.meta_tensors
        }

    def require_trainable(self) -> None:
        """Refuse an adapter whose config hp cannot reproduce. peft may still load it, to generate."""
        for key, value in self._config.items():
            if value not in _ALLOWED[key] if key in _ALLOWED else value and key not in _UNDERSTOOD:
                raise self.refusal(f"its {key} is {json.dumps(value)}")
        self._require("r", "lora_alpha")

    @property
    def settings(self) -> dict[str, Any]:
        """Its rank, alpha, dropout, use_rslora and experts, as `Lora` names them."""
        self.require_trainable()
        config = self._config
        return {
            "rank": config["r"],
            "alpha": float(config["lora_alpha"]),
            "dropout": float(config.get("lora_dropout") or 0),
            "use_rslora": bool(config.get("use_rslora")),
            "experts": bool(config.get("target_parameters")),
        }

    @property
    def factors(self) -> dict[str, Tensor]:
        """Each A and B, by peft's key."""
        return {key: tensor for key, tensor in self._state.items() if ".lora_" in key}

    @property
    def is_classifier(self) -> bool:
        return self._config.get("task_type") == "SEQ_CLS"

    @property
    def has_more_than_factors(self) -> bool:
        return len(self.factors) < len(self._state)

    @property
    def targets(self) -> list[str]:
        """The linear layers that it adapts."""
        owners = (key.removesuffix(".lora_A.weight") for key in self._state if key.endswith(".lora_A.weight"))
        return [owner for owner in owners if not owner.replace(".base_layer", "").endswith(".experts")]

    @property
    def also_train(self) -> list[str]:
        """The modules that it trains whole."""
        return list(dict.fromkeys(filter(None, map(self._saved_module, self._whole))))

    @property
    def tokens(self) -> list[int]:
        """The tokens whose rows it trains."""
        indices = self._config.get("trainable_token_indices") or []
        by_layer = indices.values() if isinstance(indices, dict) else [indices]
        return [token for own in by_layer for token in own]

    def as_lora(self, given: Lora, model: PreTrainedModel) -> Lora:
        """Return the `given` settings with the modules and tokens that this adapter trains."""
        self.require_trainable()
        modules = dict(model.named_modules())
        if not self.targets:
            raise self.refusal("it adapts no linear layer")
        for name in self.targets:
            in_decoder = is_inside(name, decoder_blocks(model) or [name])
            if not (in_decoder and isinstance(modules.get(name), nn.Linear | Conv1D)):
                raise self.refusal(f"it adapts {name}, which is no linear layer of this model's decoder")
        if missing := [name for name in self.also_train if name not in modules]:
            raise self.refusal(f"it trains {missing[0]}, which this model lacks")
        return replace(
            given,
            targets=given.targets or self.targets,
            also_train=[*self.also_train, *given.also_train],
            tokens=sorted({*self.tokens, *given.tokens}),
        )

    def first_layers(self, count: int) -> "SavedAdapter":
        """Return the adapter of a model that is cut to its first layers."""
        other, depths = copy.copy(self), {key: re.search(r"\.(\d+)\.", key) for key in self._state}
        other._state = {
            k: self._state[k] for k, depth in depths.items() if not depth or int(depth[1]) < count
        }
        return other

    def changes(self, model: PreTrainedModel) -> dict[Tensor, tuple[Tensor, Tensor]]:
        """Return the indices and the new values of the rows that it replaces in each of a model's tensors."""
        state = model.state_dict(keep_vars=True)
        changes: dict[Tensor, tuple[Tensor, Tensor]] = {}
        for name, rows, values in self._replacements(name_of(model, model.get_input_embeddings())):
            own = state.get(name)
            if own is None or values.shape != (len(rows), *own.shape[1:]) or rows.max() >= len(own):
                raise self.refusal(f"its {name} does not fit the model")
            if name in self._state:
                copies = [self._state.get(alias) for alias, tensor in state.items() if tensor is own]
                if len(rows) != len(own) or not all(c is not None and torch.equal(c, values) for c in copies):
                    raise self.refusal(f"it resizes {name}, or trains it apart from the tensor tied to it")
            changes[own] = rows, values
        return changes

    def refusal(self, cause: str) -> ModelError:
        """Return the error for something that hp cannot reproduce."""
        return ModelError(
            f"the training of the adapter {self.name} cannot go on exactly: {cause}.\n"
            "Merge it with peft's merge_and_unload, and train that model."
        )

    def _require(self, *keys: str) -> None:
        if missing := [key for key in keys if not self._config.get(key)]:
            raise ModelError(f"{self.files[0]} has no {missing[0]}.\nAdd it there.")

    @property
    def _whole(self) -> list[str]:
        return [key for key in self._state if ".lora_" not in key and not key.endswith(_TOKEN_ROWS)]

    def _saved_module(self, key: str) -> str | None:
        endings = tuple(self._config.get("modules_to_save") or ())
        return next((n for n in accumulate(key.split("."), "{}.{}".format) if n.endswith(endings)), None)

    def _replacements(self, embedding: str) -> Iterator[tuple[str, Tensor, Tensor]]:
        for key in self._whole:
            if not self._saved_module(key):
                raise self.refusal(f"it holds {key}, which is in none of its modules_to_save")
            yield key, torch.arange(len(self._state[key])), self._state[key]
        indices = self._config.get("trainable_token_indices") or {}
        for ending, tokens in (indices if isinstance(indices, dict) else {embedding: indices}).items():
            keys = [key for key in self._state if key.endswith(ending + _TOKEN_ROWS)]
            if len(keys) != 1:
                raise self.refusal(f"its weights have no trained tokens for {ending}")
            yield keys[0].replace(_TOKEN_ROWS, ".weight"), torch.tensor(tokens), self._state[keys[0]]
