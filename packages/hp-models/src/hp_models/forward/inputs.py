"""One rank's shard of a micro-batch, as `ModelWithLoss.forward` takes it."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from hp_losses import Teacher, VocabShard
from hp_models.features.moe import RoutedTokens
from hp_models.features.vision import LocalMedia
from hp_models.forward.attention import AttentionRanges


@dataclass(frozen=True)
class HeadTargets:
    """What the output head predicts on this rank at one depth. Each tensor is [n]."""

    rows: Tensor  # the local tokens whose hidden states make the predictions
    targets: Tensor
    weights: Tensor  # already divided by the normalizer


@dataclass(frozen=True)
class Reweighting:
    """A task in which the targets' weights follow from their cross-entropies, which are computed first.

    `factors` gets what `LossOutput.per_row` will be, and returns a factor [targets] on each target's weight.
    """

    factors: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class HiddenStates:
    """A task in which the head computes nothing, and `LossOutput.per_row` is its input, [targets, width]."""


# A Teacher has a hidden state for each of the micro-batch's targets, and adds the term "divergence".
HeadTask = Reweighting | HiddenStates | Teacher


@dataclass(frozen=True)
class ModelInputs:
    """The result of `ModelWithLoss.prepare`. Local tokens are those that this context-parallel rank holds.

    Attributes:
        whole_ids: All token ids of the micro-batch, [tokens], on the host.
        paths: Each document's indices into `whole_ids`, its shared prefix included, on the host.
        input_ids: The local ids, [local tokens], for the model itself and then for each MTP depth.
        host_ids: The same, on the host.
        positions: The local position ids, [local tokens] or [3, local tokens].
        media: The images and videos that have local tokens, or None in a model without a vision tower.
        documents: Which tokens attend to which.
        rows: The head's targets, for the model itself and then for each MTP depth.
        computed: Which of the micro-batch's targets `rows[0]` holds.
        target_count: The number of targets in the whole micro-batch.
        shard: This rank's part of the vocabulary, if the head is sharded.
        routed: The tokens that this rank's routers see, or None in a model without routers.
        learning: Whether the objective's further terms apply. If not, the loss is the plain cross-entropy.
        task: What the head does in place of the cross-entropy with the given weights.
    """

    whole_ids: Tensor
    paths: list[Tensor]
    input_ids: list[Tensor]
    host_ids: list[Tensor]
    positions: Tensor
    media: LocalMedia | None
    documents: AttentionRanges
    rows: list[HeadTargets]
    computed: Tensor
    target_count: int
    shard: VocabShard | None
    routed: RoutedTokens | None
    learning: bool
    task: HeadTask | None = None
