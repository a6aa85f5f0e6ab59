"""Gradient accumulation fusion in a graph: kernels add to the fp32 sums that parameters offer.

Each sum is an input of the graph, and one more input says whether this is the step's first micro-batch.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from hp_graph.sharding import GraphParameter
from hp_kernels import gradient_claim, set_gradient_sum

Uses = dict[str, bool]  # for each sum that a graph uses, whether its first kernel can overwrite it


def with_sums(parameters: Sequence[GraphParameter]) -> list[GraphParameter]:
    return [each for each in parameters if gradient_claim(each.parameter)]


def fake_sums(summed: Sequence[GraphParameter]) -> list[Tensor]:
    sums = [torch.empty(each.shape, dtype=torch.float32, device=each.parameter.device) for each in summed]
    return [*sums, torch.empty((), dtype=torch.bool, device="cpu")] if sums else []


def offer_sums(parameters: Mapping[str, Tensor], fakes: Sequence[Tensor]) -> Uses:
    """Give the traced parameters their `fake_sums`. The result fills as the trace goes on."""
    uses: Uses = {}

    def get(name: str, total: Tensor) -> Tensor:
        uses.setdefault(name, False)
        return total

    def claim(name: str, total: Tensor) -> tuple[Tensor, Tensor | None]:
        overwrites = None if name in uses else fakes[-1]
        uses.setdefault(name, True)
        return total, overwrites

    for (name, parameter), total in zip(parameters.items(), fakes[:-1], strict=True):
        set_gradient_sum(parameter, partial(get, name, total), partial(claim, name, total))
    return uses


def claim_sums(summed: Sequence[GraphParameter], uses: Uses) -> list[Tensor | None]:
    """Return the real inputs for `fake_sums`. A sum that the graph leaves alone stays unclaimed."""
    claims = {e.name: claim() for e in summed if e.name in uses and (claim := gradient_claim(e.parameter))}
    overwrites = all(is_new for name, (_, is_new) in claims.items() if uses[name])
    for name, (total, is_new) in claims.items():
        if is_new and not (overwrites and uses[name]):
            total.zero_()
    sums = [claims[each.name][0] if each.name in claims else None for each in summed]
    return [*sums, torch.tensor(overwrites, device="cpu")] if sums else []
