"""Chooses the class of transformers that builds a model, and builds its modules without their weights."""

import copy
import re
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel

from hp_models._compat import fp32_only_patterns, init_weights
from hp_models.architecture.families import VISION
from hp_models.architecture.modules import modules_with_owners
from hp_models.architecture.random_init import preserved_rng
from hp_models.errors import ModelError, model_fault
from hp_parallel import is_expert_weight, keep_in_fp32

_WITH_TOWER = "hp_with_vision_tower"
_WRAPPERS = {
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",  # It lists some that take audio.
}


def build_model(
    config: PreTrainedConfig,
    *,
    attention: str = "eager",
    dtype: torch.dtype = torch.float32,
    min_vocab_size: int = 0,
    init_device: str = "meta",
    trust_remote_code: bool = False,
) -> PreTrainedModel:
    """Return the model with its parameters on `meta`, tied as its config says, and its buffers computed.

    `init_device` is where the constructor runs, for the few that cannot run on `meta`.
    """
    config = copy.deepcopy(config)
    text = config.get_text_config(decoder=True)
    if min_vocab_size and min_vocab_size > text.vocab_size:
        if vars(text).get("vocab_size_per_layer_input") == text.vocab_size:
            text.vocab_size_per_layer_input = min_vocab_size
        text.vocab_size = min_vocab_size
    try:
        with preserved_rng(init_device), torch.device(init_device):
            model = from_config(config, attention=attention, dtype=dtype, trust_remote_code=trust_remote_code)
    except Exception as error:  # Each family's constructor raises its own.
        if "Unrecognized configuration class" in str(error):
            raise ModelError(
                f"{config.model_type} is not a causal language model.\nName a decoder."
            ) from None
        raise ModelError(
            f"{config.model_type} cannot be built on {init_device}: {model_fault(error)}\n"
            "Check its config.json; training.init_device=cpu helps a constructor that needs real tensors."
        ) from None
    # The grouped matmul needs rows of a multiple of 16 bytes.
    stacks = (p for name, p in model.named_parameters() if is_expert_weight(name, p))
    if any(p.shape[1] % 8 or p.shape[2] % 8 for p in stacks):
        model.set_experts_implementation("eager")
    for name, parameter in model.named_parameters():
        if in_fp32 := stays_in_fp32(model, name):
            keep_in_fp32(model, name)
        if in_fp32 or not parameter.is_meta:
            on_meta = parameter.detach().to("meta", torch.float32 if in_fp32 else None)
            torch.utils.swap_tensors(parameter, nn.Parameter(on_meta, parameter.requires_grad))
    with preserved_rng():
        _compute_buffers(model)
    return model


def from_config(
    config: PreTrainedConfig, *, attention: str, dtype: torch.dtype, trust_remote_code: bool
) -> PreTrainedModel:
    """Call transformers' constructor on the current default device, and return the model in train mode."""
    chosen = _attention_by_part(config, attention)
    model: PreTrainedModel = auto_class(config).from_config(
        copy.deepcopy(config), attn_implementation=chosen, dtype=dtype, trust_remote_code=trust_remote_code
    )
    model.train()
    return model


def freeze(model: PreTrainedModel, patterns: Sequence[str] | None) -> None:
    """Freeze the parameters in whose name one of the regexes is found. None freezes all that text skips."""
    names = list(model.named_parameters(remove_duplicate=False))
    if patterns is None:
        if model.config.get_text_config(decoder=True) is not model.config:
            parts = (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings())
            reached = {parameter for part in parts if part is not None for parameter in part.parameters()}
            for parameter in set(model.parameters()) - reached:
                parameter.requires_grad_(False)
        return
    for pattern in patterns:
        matched = [parameter for name, parameter in names if re.search(pattern, name)]
        if not matched:
            examples = ", ".join(name for name, _ in (*names[:2], names[-1]))
            raise ModelError(
                f"model.freeze: {pattern!r} matches no parameter.\nTheir names are like {examples}."
            )
        for parameter in matched:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for _, parameter in names):
        raise ModelError("model.freeze leaves nothing to train.\nNarrow its patterns.")


def stays_in_fp32(model: PreTrainedModel, name: str) -> bool:
    """Return whether `from_pretrained` loads this tensor in fp32 under the model's dtype."""
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in fp32_only_patterns(model))


def auto_class(config: PreTrainedConfig) -> Any:
    """Return the auto class of transformers that builds and loads this model.

    That is the causal language model where transformers has one, which may leave a wrapper's towers out.
    """
    if vars(config).get(_WITH_TOWER) or (config.model_type in VISION and not _has_text_class(config)):
        return AutoModelForImageTextToText
    if _is_wrapper(config) and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        for auto, mapping in _WRAPPERS.items():
            if type(config) in getattr(transformers, mapping):
                return getattr(transformers, auto)
    return AutoModelForCausalLM


def with_vision_tower(config: PreTrainedConfig) -> PreTrainedConfig:
    """Return a copy of a config in `VISION`, whose model is built with its tower even if text needs none."""
    config = copy.deepcopy(config)
    vars(config)[_WITH_TOWER] = True
    return config


def _attention_by_part(config: PreTrainedConfig, attention: str) -> str | dict[str, str]:
    """Return `attn_implementation`. A wrapper's towers keep transformers' own attention."""
    only_text = _has_text_class(config) and not vars(config).get(_WITH_TOWER)
    if attention == "eager" or only_text or not _is_wrapper(config):
        return attention
    # Any tower has eager attention, and only those of these families ever run.
    own = {"": "sdpa", "vision_config": "sdpa"} if config.model_type in VISION else {}
    return dict.fromkeys(["", *config.sub_configs], "eager") | own | {"text_config": attention}


def _is_wrapper(config: PreTrainedConfig) -> bool:
    return "text_config" in config.sub_configs and not vars(config).get("is_encoder_decoder")


def _has_text_class(config: PreTrainedConfig) -> bool:
    """Return whether AutoModelForCausalLM builds this wrapper's language model alone."""
    causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return (
        _is_wrapper(config)
        and type(config) in causal
        and causal[type(config)].config_class == config.sub_configs["text_config"]
    )


@torch.no_grad()
def _compute_buffers(model: PreTrainedModel) -> None:
    """Compute the buffers that `meta` leaves without values and no file holds, such as RoPE's."""
    saved = set(model.state_dict())
    for name, module, owner in modules_with_owners(model, model):
        empty = [key for key, buffer in module.named_buffers(recurse=False) if buffer.is_meta]
        for key in empty:
            buffer = module.get_buffer(key)
            dtype = torch.float32 if stays_in_fp32(model, f"{name}.{key}") else buffer.dtype
            unset = torch.nan if buffer.is_floating_point() and f"{name}.{key}" not in saved else 0
            setattr(module, key, torch.full(buffer.shape, unset, dtype=dtype))
        # A model may set the buffers of its layers.
        if empty or any(buffer.isnan().any() for buffer in module.buffers()):
            init_weights(owner, module)
    for name, buffer in model.named_buffers():
        if buffer.isnan().any():
            raise ModelError(
                f"the model computes {name} only in its constructor.\nSet training.init_device=cpu."
            )
