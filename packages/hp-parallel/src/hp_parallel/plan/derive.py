"""Deriving a plan from a module's structure and names."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate

from torch import nn

from hp_mesh import Layout
from hp_parallel.plan.partition import partition_layers
from hp_parallel.plan.plan import Plan, Schedule, inside
from hp_parallel.plan.styles import PlanError, Style, base_layer, is_linear, is_stacked_experts

# Each pair has the names that well-known models give to colwise layers and to the rowwise one after them.
_PAIRS = (
    ({"q_proj", "k_proj", "v_proj"}, "o_proj"),
    ({"q_proj", "k_proj", "v_proj"}, "out_proj"),
    ({"wq", "wk", "wv"}, "wo"),
    ({"gate_proj", "up_proj"}, "down_proj"),
    ({"gate_up_proj"}, "down_proj"),
    ({"up_proj"}, "down_proj"),
    ({"w1", "w3"}, "w2"),
    ({"fc1"}, "fc2"),
    ({"fc_in"}, "fc_out"),
    ({"c_fc"}, "c_proj"),
    ({"dense_h_to_4h"}, "dense_4h_to_h"),
)


def derive_plan(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    layout: Layout,
    *,
    hints: Mapping[str, Style] | None = None,
    overrides: Mapping[str, Style] | None = None,
    sequence_parallel: bool = False,
    schedule: Schedule = "1f1b",
    first: Sequence[str] = (),
    last: Sequence[str] = (),
    costs: Mapping[str, float] | None = None,
    same_output: bool = True,
) -> Plan:
    """Return a checked plan for `model`, whose repeated layers are `blocks`.

    `hints` are styles by full name, as a model's author gives them; linear layers with no hinted
    neighbour go by their names. `overrides` win, and are by pattern: `*` stands for any text, and the
    start of a name may be left out. In a pipeline, the modules named in `first` and `last` are on those
    stages only, and `costs` gives a module's work where its number of parameters would mislead.
    """
    names = {module: name for name, module in model.named_modules()}
    styles: dict[str, Style] = {}
    for block in blocks:
        for name, module in block.named_modules(prefix=names[block]):
            if is_stacked_experts(module):
                if max(layout.ep, layout.tp) > 1 or layout.edp_shard != layout.dp_shard:
                    styles[name] = "experts"
            elif layout.tp > 1 and not any(is_linear(model.get_submodule(n)) for n in _ancestors(name)):
                styles |= _linear_styles(name, module, hints or {}, layout.tp)
    if layout.tp > 1:
        styles |= hints or {}
    for pattern, style in (overrides or {}).items():
        for name in _matches(model, pattern):
            styles = {other: s for other, s in styles.items() if not inside(other, name)} | {name: style}
    if layout.ep > 1 and "experts" not in styles.values():
        raise PlanError(
            f"ep_size={layout.ep} needs stacked experts, and the model has none.\n"
            "Use ep_size=1, or stack a list of experts with hp_parallel.stack_experts."
        )
    stages: list[tuple[str, ...]] = []
    if layout.pp > 1:
        parent = names[blocks[0]].rpartition(".")[0] if blocks else None
        layers = [names[block] for block in blocks if names[block].rpartition(".")[0] == parent]
        stages = partition_layers(model, layers, first, last, costs or {}, layout.pp, schedule)
    plan = Plan(
        styles={name: style for name, style in styles.items() if style != "replicate"},
        sequence_parallel=sequence_parallel and layout.tp > 1,
        stages=tuple(stages),
        schedule=schedule,
        same_output=same_output,
    )
    plan.check(model, layout)
    return plan


def _ancestors(name: str) -> list[str]:
    return list(accumulate(name.split("."), lambda outer, inner: f"{outer}.{inner}"))


def _linear_styles(name: str, module: nn.Module, hints: Mapping[str, Style], tp: int) -> dict[str, Style]:
    linears = {key: child for key, child in module.named_children() if is_linear(child)}
    if any(f"{name}.{key}" in hints for key in linears) or isinstance(module, nn.ModuleList | nn.ModuleDict):
        return {}
    # Anything else with weights, such as a norm between the two, may need the whole width.
    others = {key.partition(".")[0] for key, _ in module.named_parameters()} - set(linears)
    # A module that counts its heads may shape its tensors by that count.
    counts_heads = any(re.fullmatch(r"n(um)?_(attention_)?heads?", key) for key in vars(module))
    for colwise, rowwise in _PAIRS if others <= {"sinks"} and not counts_heads else ():
        if set(linears) == {*colwise, rowwise}:
            style = "packed_colwise" if colwise == {"gate_up_proj"} else "colwise"
            styles = dict.fromkeys(linears, style) | {rowwise: "rowwise"} | dict.fromkeys(others, "shard(0)")
            return {f"{name}.{key}": style for key, style in styles.items()}
    # This is exact whatever the module does, at the price of a collective for each layer.
    # Beside experts or a convolution, a layer is a router or has its weight read directly.
    if any(p.ndim > 2 for p in module.parameters()):
        return {}
    return {
        f"{name}.{key}": "colwise_gather_output"
        for key, child in linears.items()
        if not any(size % tp for size in base_layer(child).get_parameter("weight").shape)
    }


def _matches(model: nn.Module, pattern: str) -> list[str]:
    """Return the outermost modules that match a pattern, or else the parameters that do."""
    for names in (dict(model.named_modules()), dict(model.named_parameters(remove_duplicate=False))):
        found = [n for n in names if n and (fnmatchcase(n, pattern) or fnmatchcase(n, f"*.{pattern}"))]
        if found:
            return [name for name in found if not set(_ancestors(name)[:-1]).intersection(found)]
    linears = (re.sub(r"\.\d+\.", ".*.", name) for name, module in model.named_modules() if is_linear(module))
    raise PlanError(
        f"the plan's override {pattern!r} matches no module or parameter.\n"
        f"Patterns are like {', '.join(list(dict.fromkeys(linears))[:3])}."
    )
