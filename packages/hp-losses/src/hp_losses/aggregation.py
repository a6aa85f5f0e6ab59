"""Ways to average a step's loss, as scales on its token weights.

`token_weighted`, the weighted sum over the total weight, needs no scale.
"""

import torch


def rank_average_scales(record_weights: torch.Tensor, ranks: int) -> torch.Tensor:
    """Return the factor on each record's token weights that turns their mean into a mean of slice means.

    `record_weights` [records] holds each record's total weight. The records are split, in order, into
    `ranks` slices, the longer ones first. A slice without weight has no mean and is not counted.
    The total weight stays as it was.
    """
    slices = record_weights.double().tensor_split(ranks)
    counted = sum(bool(part.sum() > 0) for part in slices)
    share = record_weights.double().sum() / max(counted, 1)
    return torch.cat(
        [torch.full_like(part, float(share / part.sum()) if part.any() else 0) for part in slices]
    )
