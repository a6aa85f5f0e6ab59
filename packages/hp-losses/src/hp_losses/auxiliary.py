"""DeepSeek-V3's auxiliary losses: multi-token prediction (section 2.2) and balance (equations 17 to 20).

At depth k, row i predicts token i + k + 1. The loss is the output head's on the rows and weights given here.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from hp_losses._compat import all_reduce


def multi_token_rows(positions: Tensor, loss_positions: Tensor, depth: int) -> tuple[Tensor, Tensor]:
    """Return the targets that `depth` predicts, as indices into `loss_positions`, and the row for each.

    `positions` [tokens] count from 0 in each document; `loss_positions` [targets] are the rows at depth 0.
    """
    kept = (positions[loss_positions] >= depth).nonzero()[:, 0]
    return kept, loss_positions[kept] - depth


def multi_token_scales(document_weights: Sequence[Tensor], depths: int) -> list[float]:
    """Return the factor on each depth's weighted sum, from depth 1, that gives the mean of their mean losses.

    `document_weights` has, for each document of the whole step, the weight of predicting each token.
    """
    totals = (
        sum(float(weights[depth + 1 :].double().sum()) for weights in document_weights)
        for depth in range(1, depths + 1)
    )
    return [1 / (depths * total) if total else 0.0 for total in totals]


def moe_balance_loss(
    scores: Tensor,
    chosen: Tensor,
    documents: Tensor,
    document_weights: Tensor,
    *,
    groups: "Sequence[dist.ProcessGroup]" = (),
) -> Tensor:
    """Return the sum over layers and documents of weight x sum_i f_i P_i, which is 1 for an even load.

    `scores` [layers, tokens, experts] are the routers' affinities, not negative; `chosen` is
    [layers, tokens, k]; `documents` [tokens] indexes `document_weights`. Where the tokens are spread
    over `groups`, the ranks' results add up to the whole.
    """
    layers, _, experts = scores.shape
    picks = torch.zeros(scores.shape, device=scores.device).scatter(-1, chosen, 1.0)
    counts = picks.new_zeros(layers, document_weights.shape[0], experts).index_add(1, documents, picks)
    for group in groups:
        counts = all_reduce(counts, group.group_name)
    lengths = (counts.sum(-1, keepdim=True) / chosen.shape[-1]).clamp_min(1)
    load = counts * experts / (chosen.shape[-1] * lengths)
    shares = scores.float() / scores.float().sum(-1, keepdim=True)
    return ((load * document_weights[:, None] / lengths)[:, documents] * shares).sum()
