"""Tiny random models of real families, with a tokenizer in which a token is a byte."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCABULARY = 256 + len(_SPECIAL)  # odd and not a multiple of 3, on purpose

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_LOCAL_THEN_GLOBAL: dict[str, Any] = {
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
# Each has something that a fast path can get wrong. None leaves a common key out.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},  # biases
    "qwen3": {"head_dim": 8},  # per-head norms
    "mistral": {"sliding_window": 8},
    "gemma2": {"head_dim": 8, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}
    | _LOCAL_THEN_GLOBAL,
    "gemma3_text": {"head_dim": 8} | _LOCAL_THEN_GLOBAL,
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "num_key_value_heads": None},
    "phi3": {},  # fused projections
    "granite": {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "attention_multiplier": 0.5},
    "mixtral": _EXPERTS,  # fused as it loads
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8},
    "granitemoe": _EXPERTS | {"tie_word_embeddings": True, "logits_scaling": 2.0},
    "gpt_oss": _EXPERTS
    | _LOCAL_THEN_GLOBAL
    | {"head_dim": 8, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "deepseek_v3": {  # latent attention, shared experts, sigmoid routing
        **{"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "v_head_dim": 8},
        **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "first_k_dense_replace": 1, "n_routed_experts": 4},
        **{"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 16},
    },
    "bloom": {"num_key_value_heads": None},  # It has its own attention, so it runs one document at a time.
}
_CONV = {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}
_DELTA = {
    **{"layer_types": ["linear_attention", "full_attention"], "head_dim": 16, "linear_num_key_heads": 2},
    **{"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 6},
    "rms_norm_eps": 1e-2,  # So narrow a head may give nearly 0, whose norm would blow rounding up.
}
_ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_MAMBA2 = {
    "mamba_n_heads": 4,
    "mamba_n_groups": 2,
    "mamba_d_state": 8,
    "mamba_d_head": 16,
    "mamba_chunk_size": 8,
}
# These have layers that carry state along the sequence, from layer to layer, or count positions themselves.
HYBRIDS: dict[str, dict[str, Any]] = {
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _ROUTED | {"shared_expert_intermediate_size": 16},
    "qwen3_next": _DELTA | _ROUTED | {"shared_expert_intermediate_size": 16},
    "lfm2": _CONV,
    "lfm2_moe": _CONV | _ROUTED | {"num_dense_layers": 1},
    "nemotron_h": {
        **{
            "layers_block_type": ["mamba", "attention", "mlp", "moe"],
            "num_hidden_layers": None,
            "head_dim": 8,
        },
        **{"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 8},
        **{"n_routed_experts": 4, "moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16},
    },
    "granitemoehybrid": _MAMBA2
    | _EXPERTS
    | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 16},
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4},
    "minimax": _EXPERTS
    | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8, "block_size": 16},
    "zaya": {"head_dim": 8, "num_experts": 4, "moe_intermediate_size": 16, "router_hidden_size": 8},
    "mamba": {"state_size": 4, "intermediate_size": None},
    "gemma4_text": {
        **{"num_hidden_layers": 4, "layer_types": 2 * _LOCAL_THEN_GLOBAL["layer_types"], "sliding_window": 8},
        **{"head_dim": 8, "global_head_dim": 16, "num_kv_shared_layers": 2, "final_logit_softcapping": 2.0},
        **{"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY},
        "rms_norm_eps": 0.1,  # Its scores are not scaled down, so narrow heads would blow rounding up.
    },
    "llama4_text": {
        **{"head_dim": 8, "no_rope_layers": [1, 0], "attention_chunk_size": 16, "floor_scale": 8},
        **{"attn_scale": 0.5, "num_local_experts": 4, "intermediate_size_mlp": 48, "moe_layers": [1]},
    },
}


def tiny_tokenizer(chat_template: str | None = CHATML, **options: Any) -> PreTrainedTokenizerFast:
    alphabet = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=chat_template,
        **options,
    )


def tiny_config(family: str, **changes: Any) -> PreTrainedConfig:
    settings = _COMMON | (FAMILIES | HYBRIDS).get(family, {}) | changes
    kept = {key: value for key, value in settings.items() if value is not None or key.endswith("_id")}
    return AutoConfig.for_model(family, **kept)


def tiny_model(family: str, **changes: Any) -> PreTrainedModel:
    """In fp32 with eager attention."""
    config = tiny_config(family, **changes)
    return with_large_weights(lambda: AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def with_large_weights(build: Callable[[], PreTrainedModel]) -> PreTrainedModel:
    """Large enough for windows, caps and biases to matter, and the same on every call."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = build()
        for name, parameter in model.named_parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
            if name.endswith("A_log"):  # As initialized, a state fades within one token.
                parameter.sub_(3)
    return model


def save_tiny(
    folder: Path, family: str = "llama", *, chat_template: str | None = CHATML, **changes: Any
) -> Path:
    tiny_model(family, **changes).save_pretrained(folder)
    tiny_tokenizer(chat_template).save_pretrained(folder)
    return folder
