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
_LOCAL_THEN_GLOBAL = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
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
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},  # state across documents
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
    settings = _COMMON | FAMILIES.get(family, {}) | changes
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
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
    return model


def save_tiny(
    folder: Path, family: str = "llama", *, chat_template: str | None = CHATML, **changes: Any
) -> Path:
    tiny_model(family, **changes).save_pretrained(folder)
    tiny_tokenizer(chat_template).save_pretrained(folder)
    return folder
