"""A rank's share of a micro-batch. It is worked out on the host, so the device is never read for it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hp_losses import VocabShard
from hp_mesh import Axis
from hp_models.attention import Documents
from hp_models.media import Placed


@dataclass(frozen=True)
class Totals:
    """What a whole step's sums are divided by, known before its first forward."""

    weight: float
    documents: int = 1
    mtp_scales: Sequence[float] = ()  # from hp_losses.multi_token_scales


@dataclass(frozen=True)
class Rows:
    """What the head computes at one depth, each [n]."""

    rows: Tensor
    targets: Tensor
    weights: Tensor


@dataclass(frozen=True)
class Routed:
    """The tokens that this rank's routers see."""

    places: Tensor  # [tokens] in the whole micro-batch, on the host
    documents: Tensor  # [tokens]
    real: Tensor  # [tokens] which are no filler, on the host
    document_weights: Tensor  # [documents] in the balance loss; 0 for filler
    axes: Sequence[Axis]  # along which other ranks see a document's other tokens


@dataclass(frozen=True)
class Inputs:
    """Made by `Stage.prepare`. Lists have an entry for each depth, the model's own first."""

    whole_ids: Tensor  # [all tokens], on the host
    bounds: Tensor  # [documents + 1], on the host
    input_ids: list[Tensor]  # [own tokens]
    positions: Tensor  # [own tokens], or [3, own tokens]
    media: Placed | None
    documents: Documents
    rows: list[Rows]
    computed: Tensor  # which of the micro-batch's targets `rows[0]` are
    target_count: int
    shard: VocabShard | None
    routed: Routed
    learning: bool  # False: the plain cross-entropy alone


def ids_ahead(input_ids: Tensor, depth: int) -> Tensor:
    """Each row's token `depth` places on. The last rows of a document get another's, and predict nothing."""
    return torch.roll(input_ids, -depth)
