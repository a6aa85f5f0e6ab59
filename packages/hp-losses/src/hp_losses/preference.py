"""The losses of preference tuning. Every tensor is [records], and so is each result.

A log-ratio is an answer's summed log-probability less that under the reference. A mean log-probability is
that sum over the number of the answer's tokens.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

# The odds of an answer whose probability rounds to 1 would be infinite.
_MOST_CERTAIN = -1e-7


def dpo_loss(chosen: Tensor, rejected: Tensor, *, beta: float, label_smoothing: float = 0.0) -> Tensor:
    """Return the loss of direct preference optimization (Rafailov et al., 2023), from log-ratios."""
    margin = beta * (chosen - rejected)
    return -(1 - label_smoothing) * F.logsigmoid(margin) - label_smoothing * F.logsigmoid(-margin)


def ipo_loss(chosen: Tensor, rejected: Tensor, *, beta: float) -> Tensor:
    """Return the loss of IPO (Azar et al., 2023), from log-ratios that are divided by their tokens."""
    return (chosen - rejected - 1 / (2 * beta)).square()


def simpo_loss(chosen: Tensor, rejected: Tensor, *, beta: float, margin: float) -> Tensor:
    """Return the loss of SimPO (Meng et al., 2024), from mean log-probabilities."""
    return -F.logsigmoid(beta * (chosen - rejected) - margin)


def orpo_loss(chosen: Tensor, rejected: Tensor, *, beta: float) -> Tensor:
    """Return the loss of ORPO (Hong et al., 2024), from mean log-probabilities."""
    return -chosen - beta * F.logsigmoid(_log_odds(chosen) - _log_odds(rejected))


def kto_loss(
    log_ratios: Tensor,
    good: Tensor,
    *,
    baseline: Tensor | float,
    beta: float,
    good_weight: float = 1.0,
    bad_weight: float = 1.0,
) -> Tensor:
    """Return the loss of KTO (Ethayarajh et al., 2024). `good` holds the labels, as booleans."""
    gain = beta * (log_ratios - baseline)
    return torch.where(good, good_weight * torch.sigmoid(-gain), bad_weight * torch.sigmoid(gain))


def _log_odds(logprobs: Tensor) -> Tensor:
    return logprobs - logprobs.clamp(max=_MOST_CERTAIN).expm1().neg().log()
