"""Which layouts, models and options do not go together: one table, checked before weights load.

`python tools/config_reference.py support` prints it for the docs. Whatever it does not list goes together.
"""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hp_base import InputError
from hp_kernels import FourBit
from hp_mesh import Layout
from hp_models import ModelWithLoss
from hp_parallel import is_stacked_experts
from hp_trainer.config.schema import Config
from hp_trainer.trainer.model.builder import fp8_layers


@dataclass(frozen=True)
class Case:
    """The combination that the table is asked about. The model is still on `meta`."""

    config: Config
    layout: Layout
    model: ModelWithLoss
    longest: int  # the longest sample's tokens
    media: bool = False


@dataclass(frozen=True)
class Limit:
    """One row of the table: `option` does not go with `clashes_with` where `applies` is true."""

    option: str
    clashes_with: str
    cause: str
    fix: str
    applies: Callable[[Case], object]


def _optimizers(case: Case) -> set[str | None]:
    return {case.config.optimizer.name, *(group.name for group in case.config.optimizer.groups)}


def _switches_rope(case: Case) -> bool:
    return case.longest > (case.model.family.rope_changes_above or case.longest)


def _quantized(case: Case) -> bool:
    return bool(case.model.frozen.formats)


def _fp8(case: Case) -> bool:
    return case.config.training.low_precision == "fp8"


_FP8 = "training.low_precision=fp8"
_QUANTIZED = "a quantized model"
UNPACKED = "a model that runs one document at a time"
_STATEFUL = f"convolution, linear-attention or state-space layers, or {UNPACKED}"
_LONG_ROPE = "longrope, and a sample past its short context"
LIMITS = (
    Limit(
        "model.mtp_depth",
        "images and video",
        "a prediction module would embed their placeholders, and not their features",
        "Set it to 0",
        lambda case: case.media and case.config.model.mtp_depth,
    ),
    Limit(
        "images and video",
        f"{UNPACKED}, other than Qwen4",
        "their positions and masks come from our attention",
        "Use another language model",
        lambda case: case.media and not case.model.takes_media,
    ),
    Limit(
        "accelerator.cp_size",
        _STATEFUL,
        "its layers pass state along the sequence by other means than our attention",
        "Use FSDP or TP",
        lambda case: case.layout.cp > 1 and not case.model.capabilities.context_parallel,
    ),
    Limit(
        "accelerator.sequence_parallel",
        _STATEFUL,
        "its layers pass state along the sequence by other means than our attention",
        "Leave it off",
        lambda case: (
            case.layout.tp > 1
            and case.config.accelerator.sequence_parallel
            and not case.model.capabilities.context_parallel
        ),
    ),
    Limit(
        "accelerator.pp_size",
        "routers that hand a state from layer to layer",
        "only the hidden state passes between stages",
        "Use FSDP or TP",
        lambda case: case.layout.pp > 1 and case.model.family.router_state,
    ),
    Limit(
        "accelerator.pp_size or sequence_parallel",
        "embeddings for each layer, or keys and values that layers share",
        "only the hidden state passes between stages, or is sharded by token",
        "Use FSDP, CP or plain TP",
        lambda case: (
            (case.model.family.per_layer_inputs or case.model.family.shares_kv)
            and (case.layout.pp > 1 or (case.layout.tp > 1 and case.config.accelerator.sequence_parallel))
        ),
    ),
    Limit(
        "accelerator.cp_size",
        _LONG_ROPE,
        "each rank would choose frequencies by the positions that it holds",
        "Use TP with sequence_parallel, or lower data.max_seq_len",
        lambda case: case.layout.cp > 1 and _switches_rope(case),
    ),
    Limit(
        "accelerator.pp_size",
        f"{_LONG_ROPE}, in {UNPACKED}",
        "padding would change the frequencies of short samples",
        "Use FSDP, or lower data.max_seq_len",
        lambda case: case.layout.pp > 1 and _switches_rope(case) and not case.model.path.packed,
    ),
    Limit(
        "FSDP, TP, CP, PP or EP",
        "a model that skips layers at random (layerdrop)",
        "the ranks would wait for different layers",
        "Use replicas alone, with fsdp_config.dp_shard_size=1",
        lambda case: (
            case.model.family.drops_layers and (case.layout.dp_shard > 1 or case.layout.splits_the_model)
        ),
    ),
    Limit(
        "accelerator.ep_size or fsdp_config.edp_shard_size",
        "a model without experts, or with unusual ones such as Llama 4's and ZAYA's",
        "hp spreads only stacked experts that take each token's choices from a linear router",
        "Use FSDP or TP",
        lambda case: (
            max(case.layout.ep, case.config.fsdp_config.edp_shard_size or 1) > 1
            and not (case.model.routers.names and any(map(is_stacked_experts, case.model.modules())))
        ),
    ),
    Limit(
        "data.share_prefixes=true",
        f"dropout or other noise, model.mtp_depth, or {UNPACKED}",
        "the copies of a prefix would not compute the same",
        "Leave it at auto, which says what stands in the way",
        lambda case: case.config.data.share_prefixes is True and case.model.unshared,
    ),
    Limit(
        "fsdp_config.reshard_after_forward=true",
        "accelerator.pp_size",
        "a stage stays gathered through the step, since its micro-batches overlap",
        "Leave it at auto",
        lambda case: case.layout.pp > 1 and case.config.fsdp_config.reshard_after_forward is True,
    ),
    Limit(
        _FP8,
        "accelerator.tp_size",
        "each rank would take its scales from its own columns, so the result would depend on the layout",
        "Use FSDP, CP or PP",
        lambda case: _fp8(case) and case.layout.tp > 1,
    ),
    Limit(
        _FP8,
        "accelerator.pp_schedule=zero_bubble",
        "that schedule computes the linear layers itself",
        "Use 1f1b or interleaved",
        lambda case: (
            _fp8(case) and case.layout.pp > 1 and case.config.accelerator.pp_schedule == "zero_bubble"
        ),
    ),
    Limit(
        _FP8,
        "training.precision=fp32 or fp16",
        "FP8 matmuls on a GPU give bf16",
        "Use bf16",
        lambda case: _fp8(case) and case.config.training.precision in ("fp32", "fp16"),
    ),
    Limit(
        _FP8,
        "a decoder with no `nn.Linear` whose sizes divide by 16",
        "no layer could use it",
        "Leave it off",
        lambda case: _fp8(case) and not fp8_layers(case.model),
    ),
    Limit(
        _QUANTIZED,
        "accelerator.tp_size, ep_size or fsdp_config.edp_shard_size",
        "they shard a matrix by rows or experts, and its blocks and scales belong to the whole",
        "Use FSDP, CP or PP",
        lambda case: (
            _quantized(case)
            and max(case.layout.tp, case.layout.ep, case.config.fsdp_config.edp_shard_size or 1) > 1
        ),
    ),
    Limit(
        _QUANTIZED,
        _FP8,
        "FP8 matmuls read whole weights",
        "Leave training.low_precision off",
        lambda case: _quantized(case) and _fp8(case),
    ),
    Limit(
        "model.mlp_chunk_tokens",
        "a model whose MLPs are more than linear layers and an activation",
        "hp slices only what it has shown to treat each token alone",
        "Leave it at auto",
        lambda case: case.config.model.mlp_chunk_tokens not in ("auto", 0) and not case.model.mlps,
    ),
    Limit(
        "training.master_weights=bf16",
        "Muon",
        "its updates are not rounded stochastically",
        "Use adamw or adamw_8bit",
        lambda case: case.config.training.master_weights == "bf16" and "muon" in _optimizers(case),
    ),
)


def check_support(case: Case, further: Sequence[Limit] = ()) -> None:
    """Refuse the first combination that hp's table, or an app's `further` rows, rules out."""
    if _fp8(case) and importlib.util.find_spec("torchao") is None:
        raise InputError(f"{_FP8} needs torchao.\nInstall the app's extra fp8.")
    four_bits = any(isinstance(one, FourBit) for one in case.model.frozen.formats.values())
    if (four_bits or "adamw_8bit" in _optimizers(case)) and importlib.util.find_spec("bitsandbytes") is None:
        raise InputError(
            f"{'4-bit weights need' if four_bits else 'adamw_8bit needs'} bitsandbytes.\n"
            "Install the app's extra quantization, or run: pip install bitsandbytes"
        )
    for limit in (*further, *LIMITS):
        if limit.applies(case):
            raise InputError(
                f"{limit.option} does not go with {limit.clashes_with} ({case.config.model.name_or_path}): "
                f"{limit.cause}.\n{limit.fix}."
            )
