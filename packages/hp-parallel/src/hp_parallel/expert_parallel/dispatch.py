"""Expert parallelism: each token goes to the ranks that hold its experts, and none is dropped."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hp_mesh import Axis, MeshContext
from hp_parallel.collectives import all_gather, all_to_all
from hp_parallel.expert_parallel.stacked import combine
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
    """Send `tokens` [n, width] to their `chosen` [n, k] experts, and combine by the `weights` [n, k]."""
    tokens, chosen, weights = (*args, *kwargs.values())
    order = chosen.flatten().argsort(stable=True)
    ones = torch.ones_like(order, dtype=chosen.dtype)
    counts = chosen.new_zeros(ep.size * local_experts).index_add_(0, chosen.flatten(), ones)
    arriving = all_to_all(counts, ep, [local_experts] * ep.size, [local_experts] * ep.size)
    sent, received = torch.stack([counts, arriving]).view(2, ep.size, local_experts).sum(-1).tolist()
    rows = all_to_all(tokens[order // chosen.shape[1]], ep, sent, received)
    expert_ids = torch.arange(local_experts, device=rows.device).repeat(ep.size)
    expert_ids = expert_ids.repeat_interleave(arriving, output_size=len(rows))
    # With one more row, a rank whose experts are all idle still has gradients and joins the backward.
    rows, expert_ids = F.pad(rows, (0, 0, 0, 1)), F.pad(expert_ids, (0, 1))[:, None]
    results = forward(rows, expert_ids, torch.ones_like(expert_ids, dtype=weights.dtype))[:-1]
    return combine(all_to_all(results, ep, received, sent), order, weights)
