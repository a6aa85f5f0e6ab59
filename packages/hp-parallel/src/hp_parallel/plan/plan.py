"""A sharding plan: data that says what becomes of each module, checked before anything is changed."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from torch import nn

from hp_mesh import Layout
from hp_parallel.plan.styles import COLWISE_STYLES, PlanError, Split, Style, splits_of

Schedule = Literal["1f1b", "interleaved", "zero_bubble"]


@dataclass(frozen=True)
class ShardSpec:
    """How one parameter is laid out over TP, EP and PP ranks."""

    split: Split | None = None
    expert: bool = False  # If true, it lies on the experts' mesh.
    stage_ranks: frozenset[int] = frozenset({0})  # These pipeline ranks hold it.


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Says how each module is sharded, and which pipeline stage runs it.

    `styles` is by the full name of a module or parameter, and what has none is replicated.

    `stages` names each pipeline stage's modules; stage i runs on pipeline rank i modulo their number,
    and a module in no stage is on all. With `same_output` the TP ranks return the same tensors, and
    share their gradient. Without it, the model's own loss sees to that.
    """

    styles: Mapping[str, Style] = field(default_factory=dict)
    sequence_parallel: bool = False
    stages: tuple[tuple[str, ...], ...] = ()
    schedule: Schedule = "1f1b"
    same_output: bool = True

    def check(self, model: nn.Module, layout: Layout) -> dict[str, ShardSpec]:
        """Return each parameter's ShardSpec by its first name, or raise PlanError. It needs no ranks."""
        modules, named = dict(model.named_modules()), dict(model.named_parameters(remove_duplicate=False))
        splits: dict[str, Split] = {}
        for name, style in self.styles.items():
            if name not in modules and name not in named:
                raise PlanError(f"the plan names {name}, which the model lacks.\nDerive it from this model.")
            unit = getattr(modules.get(name.rpartition(".")[0], model), "head_dim", None)
            target = modules[name] if name in modules else named[name]
            splits |= splits_of(name, target, style, unit if isinstance(unit, int) else 1)
        _check_sizes({name: (tuple(named[name].shape), split) for name, split in splits.items()}, layout)
        self._check_pairs()
        if len(self.stages) % layout.pp or bool(self.stages) != (layout.pp > 1):
            raise PlanError(
                f"the plan has {len(self.stages)} stages, for pp_size={layout.pp}.\nDerive it anew."
            )

        aliases: dict[nn.Parameter, list[str]] = {}
        for name, parameter in named.items():
            aliases.setdefault(parameter, []).append(name)
        experts = [name for name, style in self.styles.items() if style == "experts"]
        specs = {}
        for parameter, names in aliases.items():
            if len({splits.get(name) for name in names}) > 1:
                raise PlanError(
                    f"{' and '.join(names)} {tuple(parameter.shape)} are one tensor, and the plan shards "
                    "them differently.\nGive them one style."
                )
            ranks = frozenset(rank for name in names for rank in self._stage_ranks(name, layout.pp))
            if len(ranks) not in (1, layout.pp) and ranks != {0, layout.pp - 1}:
                raise PlanError(
                    f"{names[0]} is shared by stages in the middle of the pipeline.\nUse pp_size=1."
                )
            split = splits.get(names[0])
            expert = any(inside(names[0], name) for name in experts)
            specs[names[0]] = ShardSpec(split, expert, ranks)
        return specs

    def __str__(self) -> str:
        alike = Counter(
            (re.sub(r"(?<![^.])\d+(?![^.])", "*", name), str(s)) for name, s in self.styles.items()
        )
        width = max((len(pattern) for pattern, _ in alike), default=0)
        lines = [f"{pattern:<{width}}  {style} ({count})" for (pattern, style), count in alike.items()]
        if self.sequence_parallel:
            lines.append("sequence parallel between those")
        for index, names in enumerate(self.stages):
            shown = [name for at, name in enumerate(names) if not _between_siblings(names, at)]
            lines.append(f"stage {index} ({self.schedule}, {len(names)} modules): {', '.join(shown)}")
        return "\n".join(lines) or "every module stays whole"

    def _stage_ranks(self, name: str, pp: int) -> list[int]:
        stages = [index for index, names in enumerate(self.stages) if any(inside(name, n) for n in names)]
        return [index % pp for index in stages or range(pp)]

    def _check_pairs(self) -> None:
        """Check that a layer with a sharded output has one beside it that takes a sharded input."""
        sides: dict[str, dict[bool, str]] = {}
        for name, style in self.styles.items():
            if style in (*COLWISE_STYLES, "rowwise"):
                sides.setdefault(name.rpartition(".")[0], {})[style == "rowwise"] = name
        for found in sides.values():
            if len(found) == 1:
                ((is_rowwise, name),) = found.items()
                other = "colwise" if is_rowwise else "rowwise"
                alone = "rowwise_split_input" if is_rowwise else "colwise_gather_output"
                raise PlanError(
                    f"{name} is {self.styles[name]}, and no layer beside it is {other}.\n"
                    f"Pair it with one, or make it {alone} or replicate."
                )


def inside(name: str, module: str) -> bool:
    """Return whether `name` is the name `module`, or that of something inside it."""
    return f"{name}.".startswith(f"{module}.")


def _between_siblings(names: tuple[str, ...], at: int) -> bool:
    return 0 < at < len(names) - 1 and len({name.rpartition(".")[0] for name in names[at - 1 : at + 2]}) == 1


def _check_sizes(splits: Mapping[str, tuple[tuple[int, ...], Split]], layout: Layout) -> None:
    counts = {}
    for name, (shape, split) in splits.items():
        if not -len(shape) <= split.dim < len(shape):
            raise PlanError(f"{name} {shape} has no dimension {split.dim}.\nUse 0 to {len(shape) - 1}.")
        if shape[split.dim] % split.parts:
            raise PlanError(f"{name} {shape} is not {split.parts} equal parts.\nUse colwise_gather_output.")
        size = shape[split.dim] // split.parts
        counts[name] = size if size % split.unit else size // split.unit
    # The smallest count comes first, since key-value heads limit TP more than query heads do.
    for name in sorted(counts, key=counts.__getitem__):
        (shape, split), count = splits[name], counts[name]
        ranks = layout.tp if split.axis == "tp" else layout.ep
        if count < ranks or (count % ranks and not split.uneven):
            even = [counts[n] for n, (_, s) in splits.items() if s.axis == split.axis and not s.uneven]
            common = math.gcd(*even)
            fitting = " or ".join(str(n) for n in range(1, min(common, count) + 1) if common % n == 0) or "1"
            what = f"{count} elements in dimension {split.dim}"
            what = f"{count} heads" if count * split.unit == shape[split.dim] and split.unit > 1 else what
            instead = ", or split the sequence with cp_size" if split.axis == "tp" else ""
            raise PlanError(
                f"{split.axis}_size={ranks} does not divide the {what if instead else f'{count} experts'} of "
                f"{name} {shape}.\nUse {split.axis}_size {fitting}{instead}."
            )
