"""Shrinks a model's config, so that its windows, chunks and caps take effect within a few tokens."""

import copy
import math
from typing import Any

from transformers import PreTrainedConfig

from hp_models._compat import per_layer_overrides

_VOCAB_SIZE = 96
_NARROW_HEAD = 16
# These settings are lowered so far that a wrong one shows in documents of a dozen tokens.
_UPPER_LIMITS: dict[str, float] = {
    **dict.fromkeys(("sliding_window", "sliding_window_size", "window_size", "keep_window_size"), 4),
    **dict.fromkeys(("index_topk", "indexer_budget"), 4),
    **dict.fromkeys(("attention_chunk_size", "floor_scale"), 5),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "logits_soft_cap"), 1.5),
    # A state-space layer's plain scan takes gigabytes at its usual chunk.
    **dict.fromkeys(("chunk_size", "mamba_chunk_size"), 4),
    **dict.fromkeys(("state_size", "ssm_state_size", "mamba_d_state", "time_step_rank", "mamba_dt_rank"), 8),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "linear_head_dim"), _NARROW_HEAD),
    "mamba_head_dim": _NARROW_HEAD,
    **dict.fromkeys(
        ("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "top_k_experts"), 2
    ),
    **dict.fromkeys(("n_group", "num_expert_group"), 2),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size"), _VOCAB_SIZE),
    "topk_group": 1,
    "pad_token_id": 0,
}
# No other setting depends on these widths.
_WIDTHS = (
    *("intermediate_size", "moe_intermediate_size", "intermediate_size_mlp", "ffn_dim", "n_inner"),
    *("shared_intermediate_size", "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"),
    *("ffn_hidden_size", "dense_intermediate_size", "expert_ffn_hidden_size", "moe_latent_size"),
    *("q_lora_rank", "kv_lora_rank", "hidden_size_per_layer_input"),
)
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_KEY_VALUE_HEADS = ("num_key_value_heads", "num_kv_heads", "num_global_key_value_heads")
_MAMBA_HEADS = 4

Settings = dict[str, Any]


def shrunk(config: PreTrainedConfig, tp: int, ep: int, *, narrow_heads: bool) -> PreTrainedConfig:
    """Return a copy with few heads, experts and tokens, whose sizes divide by `tp` and `ep` if they did."""
    config = copy.deepcopy(config)
    limits = _UPPER_LIMITS | dict.fromkeys(_WIDTHS, math.lcm(32, tp))
    limits |= dict.fromkeys(_EXPERT_COUNTS, math.lcm(4, ep))
    parts = [config, config.get_text_config(decoder=True), *map(vars(config).get, config.sub_configs)]
    for part in {id(part): part for part in parts if part}.values():
        for settings in (vars(part), *per_layer_overrides(part)):
            for key in limits.keys() & settings.keys():
                settings[key] = _capped(settings[key], limits[key])
        _narrow(part, tp, narrow_heads)
        _fewer_stateful_heads(vars(part), 2 * tp)
    return config


def _capped(value: Any, limit: float) -> Any:
    if isinstance(value, list):
        return [_capped(item, limit) for item in value]
    return min(value, limit) if type(value) in (int, float) else value


def _narrow(config: PreTrainedConfig, tp: int, narrow_heads: bool) -> None:
    """Leave two heads for each TP rank, and the hidden size that goes with them."""
    settings, fewer = vars(config), 2 * tp
    heads_key, width_key = (
        config.attribute_map.get(key, key) for key in ("num_attention_heads", "hidden_size")
    )
    heads_key = heads_key if heads_key in settings else "num_heads"
    heads, width = settings.get(heads_key), settings.get(width_key)
    if not isinstance(heads, int) or not isinstance(width, int) or heads <= fewer or width <= 256:
        return
    narrow = fewer * (_NARROW_HEAD if narrow_heads else width // heads if width % heads == 0 else 64)
    settings.update({heads_key: fewer, width_key: narrow})
    # A layer whose heads were wider than the others' keeps wider ones.
    overrides = [(own, 2 * _NARROW_HEAD) for own in per_layer_overrides(config)]
    for own, head in [(settings, _NARROW_HEAD), *overrides]:
        for key in (key for key in _KEY_VALUE_HEADS if isinstance(own.get(key), int)):
            own[key] = fewer if own[key] == heads else math.gcd(tp, own[key])
        if narrow_heads and isinstance(own.get("head_dim"), int):
            own["head_dim"] = min(own["head_dim"], head)
    for key in ("word_embed_proj_dim", "embedding_size"):
        if settings.get(key) == width:
            settings[key] = narrow
    _follow_the_width(settings, narrow, fewer)


def _follow_the_width(settings: Settings, width: int, heads: int) -> None:
    """Set anew what the configs of Mamba-2 and its hybrids derive from the hidden size."""
    if {"mamba_n_heads", "mamba_expand", "mamba_d_head"} <= settings.keys():
        inner = settings["mamba_expand"] * width
        settings.update(mamba_n_heads=_MAMBA_HEADS, mamba_d_head=inner // _MAMBA_HEADS)
        settings["mamba_n_groups"] = min(settings["mamba_n_groups"], 2)
        if settings.get("mamba_d_ssm"):
            settings["mamba_d_ssm"] = inner
    elif {"num_heads", "expand", "n_groups"} <= settings.keys():
        settings.update(head_dim=settings["expand"] * width // heads, n_groups=min(settings["n_groups"], 2))
    elif {"n_mamba_heads", "attention_hidden_size"} <= settings.keys():
        settings.update(attention_hidden_size=2 * width, attention_head_dim=2 * width // heads)
        settings["mamba_headdim"] = settings["mamba_expand"] * width // settings["n_mamba_heads"]


def _fewer_stateful_heads(settings: Settings, most: int) -> None:
    """Lower the numbers of heads that do not depend on the hidden size. Grouped heads stay grouped."""
    for heads, groups in (
        ("linear_num_value_heads", "linear_num_key_heads"),
        ("mamba_num_heads", "n_groups"),
        ("linear_num_heads", "linear_num_heads"),
    ):
        if isinstance(settings.get(heads), int) and isinstance(settings.get(groups), int):
            ratio, settings[groups] = min(settings[heads] // settings[groups], 2), min(settings[groups], most)
            settings[heads] = ratio * settings[groups]
