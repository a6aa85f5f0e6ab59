"""The settings, the normalizer and the result of the loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Objective:
    """The terms that are minimized beside the next token's cross-entropy."""

    mtp_depth: int = 0
    mtp_weight: float = 0.3
    moe_balance_weight: float = 0.0
    label_smoothing: float = 0.0
    z_loss: float = 0.0

    @property
    def terms(self) -> list[str]:
        """The keys of `LossOutput.terms` that these settings turn on."""
        settings = {
            "z_loss": self.z_loss,
            "mtp_loss": self.mtp_depth,
            "moe_balance_loss": self.moe_balance_weight,
        }
        return [name for name, setting in settings.items() if setting]


class LossMode(NamedTuple):
    """The settings of `ModelWithLoss.loss_mode`."""

    temperature: float = 1.0
    plain: bool = False


@dataclass(frozen=True)
class LossNormalizer:
    """The totals of a whole step that its loss sums are divided by. They are known before the first forward.

    Attributes:
        weight: The sum of the targets' weights, which divides the cross-entropy.
        documents: The number of documents, which divides the balance loss.
        mtp_scales: A factor for each depth of multi-token prediction, from `hp_losses.multi_token_scales`.
        loss_scale: A factor on the whole loss and on each of its terms, for training in fp16.
    """

    weight: float
    documents: int = 1
    mtp_scales: Sequence[float] = ()
    loss_scale: float = 1.0


class LossOutput(NamedTuple):
    """One micro-batch's loss on one rank. `per_row` and `terms` are detached, and add up over the ranks.

    Attributes:
        total: The scalar to call `backward` on.
        per_row: Each target's cross-entropy before weighting, [targets]. It is 0 where another rank has it.
        terms: The other terms that `total` includes.
    """

    total: Tensor
    per_row: Tensor
    terms: dict[str, Tensor]
