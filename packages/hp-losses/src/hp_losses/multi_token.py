"""Multi-token prediction (DeepSeek-V3, section 2.2): at depth k, row i predicts token i + k + 1.

The loss is the output head's on the rows and weights given here.
"""

from collections.abc import Sequence

from torch import Tensor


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
