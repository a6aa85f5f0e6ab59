"""A small random model with a config's features, shrunk until they bind on a few tokens."""

import copy
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from hp_models.build import from_config

VOCABULARY = 96
_MAX_PARAMETERS = 200_000_000
_AT_MOST: dict[str, float] = {
    # Reach and caps: a wrong one must show in documents of a dozen tokens.
    **dict.fromkeys(
        ("sliding_window", "sliding_window_size", "window_size", "index_topk", "keep_window_size"), 4
    ),
    **dict.fromkeys(("attention_chunk_size", "floor_scale"), 5),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "logits_soft_cap"), 1.5),
    # Widths that nothing else depends on.
    **dict.fromkeys(
        ("intermediate_size", "moe_intermediate_size", "intermediate_size_mlp", "ffn_dim", "n_inner"), 32
    ),
    **dict.fromkeys(("shared_intermediate_size", "shared_expert_intermediate_size", "ffn_hidden_size"), 32),
    **dict.fromkeys(("dense_intermediate_size", "expert_ffn_hidden_size", "q_lora_rank", "kv_lora_rank"), 32),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts", "n_group"), 2),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size"), VOCABULARY),
    "topk_group": 1,
    "pad_token_id": 0,
}


def shrink(config: PreTrainedConfig) -> PreTrainedConfig:
    """Every layer stays, so each kind is there whatever key chooses it. A head's width stays, for RoPE."""
    config = copy.deepcopy(config)
    text = config.get_text_config(decoder=True)
    for part in {
        id(c): c for c in (config, text, *(vars(config).get(key) for key in config.sub_configs)) if c
    }.values():
        settings = vars(part)
        for key, most in _AT_MOST.items():
            if isinstance(settings.get(key), list):
                settings[key] = [_capped(item, most) for item in settings[key]]
            elif key in settings:
                settings[key] = _capped(settings[key], most)
        _narrow(part)
    return config


def random_model(config: PreTrainedConfig, attention: str, trust_remote_code: bool) -> PreTrainedModel:
    """The same weights on every call. They are large enough for each mechanism to matter."""
    with torch.device("meta"):
        outline = from_config(
            config, attention=attention, dtype=torch.float32, trust_remote_code=trust_remote_code
        )
    if sum(parameter.numel() for parameter in outline.parameters()) > _MAX_PARAMETERS:
        raise NotImplementedError("its config does not shrink")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = from_config(
            config, attention=attention, dtype=torch.float32, trust_remote_code=trust_remote_code
        )
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=0.7 * max(parameter.shape[-2:]) ** -0.5)
            elif parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.eval()
    return model


def _capped(value: Any, most: float) -> Any:
    return min(value, most) if type(value) in (int, float) else value


def _narrow(config: PreTrainedConfig) -> None:
    """Two heads, and the width that goes with two."""
    settings = vars(config)
    heads_key, width_key = (
        config.attribute_map.get(key, key) for key in ("num_attention_heads", "hidden_size")
    )
    heads, width = settings.get(heads_key), settings.get(width_key)
    if not isinstance(heads, int) or not isinstance(width, int) or heads <= 2 or width <= 256:
        return
    narrow = 2 * (width // heads) if width % heads == 0 else 128
    settings.update({heads_key: 2, width_key: narrow})
    for key in ("num_key_value_heads", "num_kv_heads", "num_global_key_value_heads"):
        if isinstance(settings.get(key), int):
            settings[key] = 2 if settings[key] == heads else 1
    for key in ("word_embed_proj_dim", "embedding_size"):
        if settings.get(key) == width:
            settings[key] = narrow
