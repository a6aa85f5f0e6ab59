"""A tiny random copy of a model, whose windows, chunks and caps take effect within a few tokens."""

import copy
import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from hp_models.architecture.build import from_config
from hp_models.architecture.random_init import preserved_rng
from hp_models.errors import ModelError, model_fault

_VOCAB_SIZE = 96
_MAX_PARAMETERS = 200_000_000
_NARROW_HEAD = 16
# These settings are lowered so far that a wrong one shows in documents of a dozen tokens.
_UPPER_LIMITS: dict[str, float] = {
    **dict.fromkeys(
        ("sliding_window", "sliding_window_size", "window_size", "index_topk", "keep_window_size"), 4
    ),
    **dict.fromkeys(("attention_chunk_size", "floor_scale"), 5),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "logits_soft_cap"), 1.5),
    # A state-space layer's plain scan takes gigabytes at its usual chunk.
    **dict.fromkeys(("chunk_size", "mamba_chunk_size"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts", "n_group"), 2),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size"), _VOCAB_SIZE),
    "topk_group": 1,
    "pad_token_id": 0,
}
# No other setting depends on these widths.
_WIDTHS = (
    *("intermediate_size", "moe_intermediate_size", "intermediate_size_mlp", "ffn_dim", "n_inner"),
    *(
        "shared_intermediate_size",
        "shared_expert_intermediate_size",
        "ffn_hidden_size",
        "dense_intermediate_size",
    ),
    *("expert_ffn_hidden_size", "q_lora_rank", "kv_lora_rank"),
)
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def tiny_model(
    config: PreTrainedConfig, *, tp: int = 1, ep: int = 1, trust_remote_code: bool = False
) -> PreTrainedModel:
    """Return a tiny random copy of the model, in fp32 with eager attention, and the same on every call.

    Its sizes are divisible by `tp` and `ep` if the model's are. Every layer stays, so that each kind of layer
    is there whatever key chooses it. Raise ModelError if no such copy runs.
    """
    faults = []
    # RoPE settings may depend on a head's width, so that is narrowed only where many heads must stay.
    for narrow_heads in (True, False) if tp > 1 else (False,):
        try:
            with silenced(), preserved_rng(), torch.no_grad():
                model = random_model(_shrunk(config, tp, ep, narrow_heads), "eager", trust_remote_code)
                model(input_ids=torch.arange(7)[None], use_cache=False)
            return model
        except Exception as error:  # A shrunk config may upset the model in any way.
            faults.append(model_fault(error))
    raise ModelError(f"no small copy of it runs ({faults[-1]})")


def random_model(config: PreTrainedConfig, attention: str, trust_remote_code: bool) -> PreTrainedModel:
    """Return a model with the same weights on every call, large enough for each mechanism to matter."""
    options: dict[str, Any] = {
        "attention": attention,
        "dtype": torch.float32,
        "trust_remote_code": trust_remote_code,
    }
    with torch.device("meta"):
        on_meta = from_config(config, **options)
    if sum(tensor.numel() for tensor in (*on_meta.parameters(), *on_meta.buffers())) > _MAX_PARAMETERS:
        raise NotImplementedError("its config does not shrink")
    with preserved_rng(), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = from_config(config, **options)
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=0.7 * max(parameter.shape[-2:]) ** -0.5)
            elif parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.eval()
    return model


@contextmanager
def silenced() -> Iterator[None]:
    """Silence warnings inside the block, since those of a shrunk config say nothing about the real one."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _shrunk(config: PreTrainedConfig, tp: int, ep: int, narrow_heads: bool) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    limits = (
        _UPPER_LIMITS
        | dict.fromkeys(_WIDTHS, math.lcm(32, tp))
        | dict.fromkeys(_EXPERT_COUNTS, math.lcm(4, ep))
    )
    parts = (
        config,
        config.get_text_config(decoder=True),
        *(vars(config).get(key) for key in config.sub_configs),
    )
    for part in {id(part): part for part in parts if part}.values():
        settings = vars(part)
        for key, limit in limits.items():
            if isinstance(settings.get(key), list):
                settings[key] = [_capped(item, limit) for item in settings[key]]
            elif key in settings:
                settings[key] = _capped(settings[key], limit)
        _narrow(part, tp, narrow_heads)
    return config


def _capped(value: Any, limit: float) -> Any:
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
    for key in ("num_key_value_heads", "num_kv_heads", "num_global_key_value_heads"):
        if isinstance(settings.get(key), int):
            settings[key] = fewer if settings[key] == heads else math.gcd(tp, settings[key])
    if narrow_heads and isinstance(settings.get("head_dim"), int):
        settings["head_dim"] = min(settings["head_dim"], _NARROW_HEAD)
    if {"mamba_n_heads", "mamba_expand", "mamba_d_head"} <= settings.keys():
        inner = settings.get("mamba_d_ssm") or settings["mamba_expand"] * narrow
        settings.update(mamba_n_heads=2, mamba_n_groups=1, mamba_d_head=inner // 2)
    for key in ("word_embed_proj_dim", "embedding_size"):
        if settings.get(key) == width:
            settings[key] = narrow
