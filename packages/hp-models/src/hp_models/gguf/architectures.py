"""The families that convert, and their settings under llama.cpp's keys."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

from hp_models.errors import ModelError


@dataclass(frozen=True)
class Architecture:
    """How llama.cpp holds a family's model."""

    name: str
    pairs_neighbours: bool = False  # Its RoPE pairs neighbouring rows, and transformers' a head's halves.
    biases: bool = False
    activation: str = "silu"
    norm_offset: float = 0.0  # what the family adds to a norm's weight


_LLAMA = Architecture("llama", pairs_neighbours=True, biases=True)
ARCHITECTURES = {
    "gemma3_text": Architecture("gemma3", activation="gelu_pytorch_tanh", norm_offset=1.0),
    "granite": Architecture("granite", pairs_neighbours=True, biases=True),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _LLAMA,
    "qwen2": Architecture("qwen2", biases=True),
    "qwen3": Architecture("qwen3"),
    "qwen3_moe": Architecture("qwen3moe"),
}
_GEMMA_PERIOD, _GEMMA_LOCAL_THETA, _GEMMA_27B_LAYERS = 6, 10_000, 62


def refusal(what: str) -> ModelError:
    return ModelError(
        f"hp cannot write {what} as GGUF.\n"
        "Leave --format out, and give that export to convert_hf_to_gguf.py in llama.cpp's source tree."
    )


def architecture_of(config: PreTrainedConfig) -> Architecture:
    """Return a model's architecture, or refuse a model that llama.cpp would compute otherwise."""
    if not (found := ARCHITECTURES.get(config.model_type)):
        raise refusal(f"a {config.model_type}, but only {', '.join(ARCHITECTURES)},")
    if setting := next(_unequalled(found, config.to_dict()), None):
        raise refusal(f"a {config.model_type} with {setting}")
    return found


def _unequalled(architecture: Architecture, settings: dict[str, Any]) -> Iterator[str]:
    activation, rope = settings.get("hidden_act") or settings.get("hidden_activation"), rope_of(settings)
    kinds = ("default", "linear", *(["llama3"] if architecture is _LLAMA else []))
    if activation != architecture.activation:
        yield f"the activation {activation}"
    if rope["rope_type"] not in kinds or rope.get("partial_rotary_factor", 1) != 1:
        yield f"{rope['rope_type']} or partial RoPE"
    if not architecture.biases and settings.get("attention_bias"):
        yield "biases"
    if architecture.name == "qwen3moe" and (
        settings["mlp_only_layers"] or settings["decoder_sparse_step"] != 1 or not settings["norm_topk_prob"]
    ):
        yield "dense layers, or without norm_topk_prob"
    if architecture.name == "gemma3":
        layers, local = settings["num_hidden_layers"], settings["rope_parameters"]["sliding_attention"]
        usual = ["sliding_attention" if (n + 1) % _GEMMA_PERIOD else "full_attention" for n in range(layers)]
        width = settings["hidden_size"] // settings["num_attention_heads"]
        scalar = width if layers == _GEMMA_27B_LAYERS else settings["head_dim"]
        if settings["layer_types"] != usual or (local["rope_type"], local["rope_theta"]) != (
            "default",
            _GEMMA_LOCAL_THETA,
        ):
            yield "other sliding layers than Google's models have"
        if (
            settings["query_pre_attn_scalar"] != scalar
            or settings["attn_logit_softcapping"]
            or settings["use_bidirectional_attention"]
        ):
            yield "other attention than Google's models have"


def rope_of(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the RoPE of the layers that see whole sequences."""
    return dict(settings["rope_parameters"].get("full_attention", settings["rope_parameters"]))


def head_width(settings: dict[str, Any]) -> int:
    return int(settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"])


def context_length(architecture: Architecture, settings: dict[str, Any]) -> int:
    """Where llama.cpp has no window for a family, its result is the model's only up to the window's size."""
    window = None if architecture.name == "gemma3" else settings.get("sliding_window")
    return int(min(filter(None, (settings["max_position_embeddings"], window))))


def add_settings(writer: Any, architecture: Architecture, config: PreTrainedConfig) -> None:
    from gguf import RopeScalingType

    settings = config.to_dict()
    rope, width = rope_of(settings), head_width(settings)
    writer.add_block_count(settings["num_hidden_layers"])
    writer.add_vocab_size(settings["vocab_size"])
    writer.add_context_length(context_length(architecture, settings))
    writer.add_embedding_length(settings["hidden_size"])
    writer.add_feed_forward_length(settings["intermediate_size"])
    writer.add_head_count(settings["num_attention_heads"])
    writer.add_head_count_kv(settings["num_key_value_heads"])
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(width)
    writer.add_layer_norm_rms_eps(settings["rms_norm_eps"])
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    optional = {
        "num_local_experts": writer.add_expert_count,
        "num_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
    } | ({"sliding_window": writer.add_sliding_window} if architecture.name == "gemma3" else {})
    for key, add in optional.items():
        if settings.get(key):
            add(settings[key])
