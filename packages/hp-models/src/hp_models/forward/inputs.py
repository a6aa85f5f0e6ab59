"""A rank's share of a micro-batch. It is worked out on the host, so the device is never read for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from hp_losses import VocabShard
from hp_models.features.moe import Routed
from hp_models.features.vision import Placed
from hp_models.forward.attention import Documents


@dataclass(frozen=True)
class LossNormalizer:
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
class ModelInputs:
    """Made by `ModelWithLoss.prepare`. Lists have an entry for each depth, the model's own first."""

    whole_ids: Tensor  # [all tokens], on the host
    paths: list[Tensor]  # each document's rows in those, on the host
    input_ids: list[Tensor]  # [own tokens]
    positions: Tensor  # [own tokens], or [3, own tokens]
    media: Placed | None
    documents: Documents
    rows: list[Rows]
    computed: Tensor  # which of the micro-batch's targets `rows[0]` are
    target_count: int
    shard: VocabShard | None
    routed: Routed | None  # None without routers
    learning: bool  # False: the plain cross-entropy alone


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory the copy joins the device's queue, and the host goes on to the next micro-batch."""
    pins = device.type == "cuda" and tensor.is_cpu and torch.cuda.is_initialized()
    return (tensor.pin_memory() if pins else tensor).to(device, non_blocking=True)


def document_paths(bounds: Tensor, shared: Tensor) -> list[Tensor]:
    """Each document's rows: those that it takes from the one before, and its own."""
    paths = [bounds[:0]]
    for own, count in zip(pairwise(bounds.tolist()), shared.tolist(), strict=True):
        paths.append(torch.cat([paths[-1][:count], torch.arange(*own)]))
    return paths[1:]


def ids_ahead(input_ids: Tensor, depth: int) -> Tensor:
    """Each row's token `depth` places on. The last rows of a document get another's, and predict nothing."""
    return torch.roll(input_ids, -depth)
