"""Partitioning a model's layers into pipeline stages of about equal work."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from torch import nn

from hp_parallel.plan.plan import Schedule
from hp_parallel.plan.styles import PlanError

_STAGES_PER_RANK = {"1f1b": 1, "interleaved": 2, "zero_bubble": 2}


def partition_layers(
    model: nn.Module,
    layers: list[str],
    first: Sequence[str],
    last: Sequence[str],
    costs: Mapping[str, float],
    pp: int,
    schedule: Schedule,
) -> list[tuple[str, ...]]:
    """Return the names of each stage's modules, with `first` and `last` at the two ends."""
    count = pp * _STAGES_PER_RANK[schedule]
    if len(layers) < count:
        fewer = "a smaller pp_size" + (", or pp_schedule=1f1b" if count > pp else "")
        raise PlanError(
            f"pp_size={pp} with the {schedule} schedule makes {count} stages, and the model has "
            f"{len(layers)} layers.\nUse {fewer}."
        )

    def cost(name: str) -> float:
        module = model.get_submodule(name)
        size = 0 if isinstance(module, nn.Embedding) else sum(p.numel() for p in module.parameters())
        return costs.get(name, size)

    work = [cost(name) for name in layers]
    work[0] += sum(map(cost, first))
    work[-1] += sum(map(cost, last))
    stages = [tuple(layers[start:end]) for start, end in pairwise(_balanced_boundaries(work, count))]
    return [(*first, *stages[0]), *stages[1:-1], (*stages[-1], *last)]


def _balanced_boundaries(work: list[float], count: int) -> list[int]:
    """Return the boundaries of `count` stages, none empty, with the least sum of squared work."""
    before = [0, *accumulate(work)]
    best: dict[int, tuple[float, list[int]]] = {0: (0, [0])}
    for stages in range(1, count + 1):
        best = {
            end: min(
                (s + (before[end] - before[at]) ** 2, [*edges, end])
                for at, (s, edges) in best.items()
                if at < end
            )
            for end in range(stages, len(work) + 1)
        }
    return best[len(work)][1]
