"""The settings that differ between model families, as read from a config. The probe checks them."""

from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

# For each prefix of a model type, this has the config key that scales the logits, and whether it divides.
_LOGIT_SCALES = {
    "cohere": ("logit_scale", False),
    "falcon_h1": ("lm_head_multiplier", False),
    "granite": ("logits_scaling", True),
    "hyperclovax": ("logits_scaling", False),
}
_LOGIT_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
_POSITIONS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
_ACTIVE_EXPERTS = ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts")


@dataclass(frozen=True)
class VisionFamily:
    """How a vision-language family treats the tokens of an image."""

    two_way: bool = False  # Attention among an image's tokens is bidirectional.
    three_axes: bool = False  # Positions count time, height and width (M-RoPE).
    only_in_windows: bool = False  # It is bidirectional only in sliding layers, and if the config says so.
    drops_blank_tiles: bool = False  # It reads the pixels to find the tiles that pad a batch.
    needs_packing: bool = True  # Its media are tested only with hp's attention, which also has their masks.


# No probe can make up a family's pixels, so these are the ones that tests compare with their own forward.
VISION = {
    **dict.fromkeys(("llava", "mistral3", "lfm2_vl"), VisionFamily()),
    **dict.fromkeys(("idefics3", "smolvlm"), VisionFamily(drops_blank_tiles=True)),
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe"), VisionFamily(three_axes=True)),
    "qwen4": VisionFamily(three_axes=True, needs_packing=False),
    "gemma3": VisionFamily(two_way=True),
    "gemma4": VisionFamily(two_way=True, only_in_windows=True),
}


@dataclass(frozen=True)
class Family:
    """What hp needs to know of a model's language decoder, under the same names for every family.

    Attributes:
        head_dim: The width of an attention head's queries and keys. Single layers may have another.
        extrapolates: Whether positions past `max_positions` are computed by a fixed rule.
        rope_changes_above: The length above which a document switches RoPE's frequencies for its whole call.
        rope_grows: Whether RoPE's frequencies follow the longest document so far.
        attention_chunk: The size of the chunks that some layers attend within.
        active_experts: The number of experts that each token is routed to.
        drops_layers: Whether training skips layers at random.
        shares_kv: Whether some layers attend to the keys and values of earlier ones.
        per_layer_inputs: Whether each layer gets an embedding of its own.
        router_state: Whether each layer's router hands a state to the next one.
    """

    vocab_size: int
    head_dim: int
    logit_scale: float
    logit_softcap: float | None
    max_positions: int | None
    extrapolates: bool
    rope_changes_above: int | None
    rope_grows: bool
    attention_chunk: int | None
    active_experts: int
    drops_layers: bool
    shares_kv: bool = False
    per_layer_inputs: bool = False
    router_state: bool = False

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "Family":
        """Read the settings from a model's config."""
        text = config.get_text_config(decoder=True)
        settings = text.to_dict()
        scale = 1.0
        for prefix, (key, divides) in _LOGIT_SCALES.items():
            if text.model_type.startswith(prefix) and settings.get(key) is not None:
                scale = 1 / settings[key] if divides else settings[key]
        rope = settings.get("rope_parameters") or {}
        ropes = [part for part in rope.values() if isinstance(part, dict)] or [rope]
        positions = _first(settings, _POSITIONS)
        switches = [
            part["original_max_position_embeddings"] for part in ropes if part.get("rope_type") == "longrope"
        ]
        # Dynamic RoPE remembers the longest document so far, which would tie the result to the layout.
        dynamic = any("dynamic" in str(part.get("rope_type")) for part in ropes)
        active = _first(settings, _ACTIVE_EXPERTS)
        share = size_in(text, "hidden_size", default=64) // size_in(text, "num_attention_heads", default=1)
        return cls(
            vocab_size=text.vocab_size,
            head_dim=size_in(text, "qk_head_dim", "head_dim", default=share),
            logit_scale=scale,
            logit_softcap=_first(settings, _LOGIT_CAPS),
            max_positions=positions if positions and positions > 0 else None,
            extrapolates=bool(rope) and not dynamic,
            rope_changes_above=min(switches, default=None),
            rope_grows=dynamic,
            attention_chunk=settings.get("attention_chunk_size"),
            active_experts=active if isinstance(active, int) else 1,
            drops_layers=bool(_first(settings, ("layerdrop", "decoder_layerdrop"))),
            shares_kv=bool(settings.get("num_kv_shared_layers")),
            per_layer_inputs=bool(settings.get("hidden_size_per_layer_input")),
            router_state=bool(settings.get("router_hidden_size")),
        )


def size_in(config: PreTrainedConfig, *keys: str, default: int) -> int:
    """Return the first of these settings that is one positive number, and not a list by layer."""
    # A setting that single layers override cannot be read as an attribute.
    values = (vars(config).get(config.attribute_map.get(key, key)) for key in keys)
    return next((value for value in values if isinstance(value, int) and value > 0), default)


def _first(settings: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((settings[key] for key in keys if settings.get(key)), None)
