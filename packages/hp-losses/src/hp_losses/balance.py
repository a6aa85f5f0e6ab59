"""The sequence-wise balance loss for experts (DeepSeek-V3, equations 17 to 20)."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from hp_losses._compat import all_reduce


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
