"""Derives a model's sharding plan, from transformers' own tensor-parallel plan where the family has one."""

from collections.abc import Mapping
from functools import partial
from typing import Literal

from torch import nn

from hp_mesh import Layout
from hp_models.architecture.modules import SCORE, name_of
from hp_models.errors import ModelError
from hp_models.features.mtp import MTP_PREFIX
from hp_models.model_with_loss import ModelWithLoss
from hp_parallel import Custom, Plan, PlanError, derive_plan, is_expert_weight

# transformers' other styles only say which gradients to sum, and hp-parallel sums them all.
_STYLES = {style: style for style in ("colwise", "rowwise", "colwise_gather_output", "rowwise_split_input")}
_STYLES |= {"unit_colwise": "colwise", "packed_colwise": "packed_colwise"}


def plan_stage(
    wrapper: ModelWithLoss,
    layout: Layout,
    *,
    sequence_parallel: bool = False,
    loss_parallel: bool = True,
    schedule: Literal["1f1b", "interleaved", "zero_bubble"] = "1f1b",
    overrides: Mapping[str, str | Custom] | None = None,
) -> Plan:
    """Return the plan by which `hp_parallel.distribute` lays the model out.

    With `loss_parallel` each TP rank has a shard of the head. Without it, each has a share of the targets.
    """
    model = wrapper.model
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    first, last = name_of(model, embedding), wrapper.head_name
    hints = _hints(wrapper)
    shard_head = loss_parallel and wrapper.path.chunked_head and not wrapper.score
    if isinstance(embedding, nn.Embedding) and (shard_head or embedding.weight is not head.weight):
        hints[first] = "vocab"
    if shard_head and (first in hints or embedding.weight is not head.weight):
        hints[last] = "vocab"
    costs = {name: _cost_per_token(model.get_submodule(name), wrapper) for name in wrapper.layer_names}
    costs[last] = head.weight.numel() * (1 + wrapper.objective.mtp_depth)
    costs[last] *= wrapper.target_share if wrapper.path.chunked_head else 1
    score = [SCORE] if wrapper.score else []
    derive = partial(
        derive_plan,
        model,
        wrapper.blocks,
        layout,
        hints=hints,
        overrides=overrides,
        sequence_parallel=sequence_parallel,
        schedule=schedule,
        last=[last, first, MTP_PREFIX] if wrapper.objective.mtp_depth else [last, *score],
        costs=costs,
        same_output=False,
    )
    vision = wrapper.vision
    try:
        plan = derive(first=[first, *(vision.parts if vision else ())])
        # A later stage that adds the tower's features needs a tower too.
        if vision and plan.stages and not set(vision.deep_layers) <= set(plan.stages[0]):
            plan = derive(first=[first])
    except PlanError as error:
        raise ModelError(str(error)) from None
    # The loss reads the head's weight itself.
    on_head = {name: style for name, style in plan.styles.items() if f"{name}.".startswith(f"{last}.")}
    if on_head not in ({}, {last: "vocab"} if wrapper.path.chunked_head else {}):
        raise ModelError(
            f"the output head {last} cannot be {next(iter(on_head.values()))}.\nMake it vocab or replicate."
        )
    return plan


def _hints(wrapper: ModelWithLoss) -> dict[str, str | Custom]:
    """Return the style that transformers' plan gives each module of the blocks."""
    tp_plan = wrapper.model.config.get_text_config(decoder=True).base_model_tp_plan or {}
    inside = {
        pattern.partition(".*.")[2]: _STYLES[style] for pattern, style in tp_plan.items() if style in _STYLES
    }
    hints: dict[str, str | Custom] = {}
    for block in wrapper.blocks:
        prefix = name_of(wrapper.model, block)
        for name, _ in block.named_modules():
            parent = block.get_submodule(name.rpartition(".")[0])
            # transformers gathers a fused gate and up projection, whose halves can each be sharded.
            fused = [key for key, _ in parent.named_children() if key == "gate_up_proj"]
            if name and name in inside and not fused:
                hints[f"{prefix}.{name}"] = inside[name]
    return hints


def _cost_per_token(layer: nn.Module, wrapper: ModelWithLoss) -> float:
    """Return the number of a layer's weights that one token uses, which leaves out idle experts."""
    active = wrapper.family.active_experts
    return sum(
        p.numel() * (min(active / len(p), 1) if is_expert_weight(name, p) else 1)
        for name, p in layer.named_parameters()
    )
