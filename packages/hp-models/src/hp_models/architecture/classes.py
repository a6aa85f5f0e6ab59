"""Chooses the class of transformers that builds a model, which may be a wrapper around its language model."""

import copy
from typing import Any

import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

from hp_models.architecture.families import VISION

_WITH_TOWER = "hp_with_vision_tower"
_WRAPPERS = {
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",  # It lists some that take audio.
}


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


def attention_by_part(config: PreTrainedConfig, attention: str) -> str | dict[str, str]:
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
