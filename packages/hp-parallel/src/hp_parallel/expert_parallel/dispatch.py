"""Expert parallelism: each token goes to the ranks that hold its experts, and none is dropped."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hp_mesh import Axis, MeshContext
from hp_parallel.collectives import all_gather, all_to_all
from hp_parallel.wrapping import wrap_forward

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


def apply_expert_parallel(experts: Any, mesh: MeshContext, *, sequence_parallel: bool) -> None:
    """Let stacked experts compute only this rank's, on the tokens of all ranks."""
    experts.num_experts //= mesh.ep.size
    if mesh.ep.size > 1:
        wrap_forward(experts, _dispatch_tokens, experts.num_experts, mesh.ep)
    if mesh.tp.size > 1 and not sequence_parallel:
        wrap_forward(experts, _split_tokens, mesh.tp)


def _split_tokens(forward: Experts, tp: Axis, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """Give each TP rank a part of the tokens, which they all hold, and gather the results."""
    tokens, chosen, weights = (*args, *kwargs.values())
    each = -(-len(tokens) // tp.size)
    mine = (
        F.pad(t, (0, 0, 0, each * tp.size - len(t))).split(each)[tp.rank] for t in (tokens, chosen, weights)
    )
    return all_gather(forward(*mine), tp, 0)[: len(tokens)]


def _dispatch_tokens(
    forward: Experts, local_experts: int, ep: Axis, *args: Tensor, **kwargs: Tensor
) -> Tensor:
    """Send `tokens` [n, width] to their `chosen` [n, k] experts, and combine by the `weights` [n, k].

    A token goes to a rank once, however many of its experts are there, and comes back as their sum.
    """
    tokens, chosen, weights = (*args, *kwargs.values())
    owners, each = (chosen // local_experts).T, [1] * ep.size
    choices = chosen.new_zeros(ep.size, len(tokens)).scatter_add_(0, owners, torch.ones_like(owners))
    goes = choices > 0  # [ranks, n]
    counts = torch.stack([goes.sum(1), choices.sum(1)], 1)
    arriving = all_to_all(counts, ep, each, each)
    rows_out, choices_out, rows_in, choices_in = torch.cat([counts, arriving], 1).T.tolist()
    sent = (~goes).flatten().argsort(stable=True)[: sum(rows_out)] % max(len(tokens), 1)
    # Each choice names its expert, and its token among those that the rank gets from this one.
    named = torch.stack([chosen % local_experts, (goes.cumsum(1) - 1).gather(0, owners).T], -1).flatten(0, 1)
    order = chosen.flatten().argsort(stable=True)
    experts, places = all_to_all(named[order], ep, choices_out, choices_in).unbind(1)
    firsts = arriving[:, 0].cumsum(0) - arriving[:, 0]
    places = places + firsts.repeat_interleave(arriving[:, 1], output_size=len(places))
    scales = all_to_all(weights.flatten()[order], ep, choices_out, choices_in)
    rows = all_to_all(tokens[sent], ep, rows_out, rows_in)
    # With one more row, a rank whose experts are all idle still has gradients and joins the backward.
    inputs = F.pad(rows, (0, 0, 0, 1))[F.pad(places, (0, 1), value=len(rows))]
    results = forward(inputs, F.pad(experts, (0, 1))[:, None], F.pad(scales, (0, 1))[:, None])[:-1]
    return _summed(all_to_all(_summed(results, places, len(rows)), ep, rows_in, rows_out), sent, len(tokens))


def _summed(rows: Tensor, places: Tensor, count: int) -> Tensor:
    """Add each row to its place among `count`, in fp32. On each device, only one way has a fixed order."""
    sums, wide = rows.new_zeros(count, rows.shape[1], dtype=torch.float32), rows.float()
    sums = sums.index_add(0, places, wide) if rows.is_cpu else sums.index_put([places], wide, accumulate=True)
    return sums.to(rows.dtype)
