"""Shards a micro-batch for one rank. This happens on the host, so that it never waits for the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hp_kernels import document_ranges
from hp_losses import VocabShard, multi_token_rows
from hp_mesh import Axis
from hp_models.architecture.families import Family
from hp_models.features.moe import RoutedTokens, Routers
from hp_models.features.vision import MediumInput, Vision
from hp_models.forward.attention import AttentionRanges
from hp_models.forward.inputs import HeadTargets, ModelInputs
from hp_models.forward.objective import LossNormalizer, Objective
from hp_parallel import ContextCut


class MicroBatch(NamedTuple):
    """A whole micro-batch on the host. `ModelWithLoss.prepare` describes the fields."""

    input_ids: Tensor
    positions: Tensor
    cu_seqlens: Tensor
    loss_positions: Tensor
    targets: Tensor
    weights: Tensor
    shared: Tensor
    documents: int
    media: Sequence[MediumInput]


@dataclass(frozen=True)
class InputSharder:
    """Turns a whole micro-batch into one rank's `ModelInputs`. The last fields say how it is sharded."""

    model: PreTrainedModel
    family: Family
    objective: Objective
    routers: Routers
    vision: Vision | None
    cp: Axis
    tp: Axis
    to_device: Callable[[Tensor], Tensor]
    sequence_parallel: bool
    vocab_parallel: bool
    single_rank: bool

    def shard(self, batch: MicroBatch, totals: LossNormalizer | None, *, plain: bool) -> ModelInputs:
        """Return this rank's inputs. With `plain`, or without `totals`, they are for cross-entropy alone."""
        to_device = self.to_device
        sharder = ContextCut(batch.cu_seqlens, self.cp)
        paths = document_paths(batch.cu_seqlens, batch.shared)
        scales, balance_weight = [1 / totals.weight if totals else 1.0], 0.0
        if totals and not plain:
            scales += self._mtp_scales(totals)
            # Without sequence parallelism, every TP rank computes the balance loss of the same tokens.
            copies = 1 if self.sequence_parallel else self.tp.size
            balance_weight = self.objective.moe_balance_weight / (totals.documents * copies)
        if totals:
            scales = [scale * totals.loss_scale for scale in scales]
            balance_weight *= totals.loss_scale
        by_depth = [self._head_targets(batch, sharder, depth, scale) for depth, scale in enumerate(scales)]

        positions, media, bidirectional = batch.positions, None, []
        if vision := self.vision:
            slots = vision.find_slots(batch.input_ids, batch.cu_seqlens, batch.media)
            media = vision.local_media(
                batch.media, slots, sharder, self.tp, to_device, alone=self.single_rank
            )
            positions = vision.position_ids(self.model, batch.input_ids, positions, paths, batch.media, slots)
            bidirectional = vision.bidirectional_spans(slots)

        def ranges_of(chunk: int | None, two_way: Sequence[tuple[int, int]]) -> Tensor:
            return sharder.ranges(
                document_ranges(batch.cu_seqlens, shared=batch.shared, chunk=chunk, two_way=two_way)
            )

        sliding = None
        if bidirectional and vision and vision.two_way_only_in_windows:
            sliding, bidirectional = ranges_of(None, bidirectional), []
        ranges = [
            ranges_of(chunk, bidirectional) for chunk in dict.fromkeys((None, self.family.attention_chunk))
        ]
        # At a later depth, a document's last tokens get the next one's ids. They predict nothing.
        ids = [batch.input_ids.roll(-depth)[sharder.tokens] for depth in range(len(scales))]
        return ModelInputs(
            whole_ids=batch.input_ids,
            paths=paths,
            input_ids=list(map(to_device, ids)),
            host_ids=ids,
            positions=to_device(positions[..., sharder.tokens]),
            media=media,
            documents=AttentionRanges(ranges[0], ranges[-1], sharder, sliding),
            rows=[targets for targets, _ in by_depth],
            computed=to_device(by_depth[0][1]),
            target_count=len(batch.targets),
            shard=self._vocab_shard(),
            routed=self._routed_tokens(paths, sharder.tokens, batch.documents, balance_weight),
            learning=totals is not None and not plain,
        )

    def _mtp_scales(self, totals: LossNormalizer) -> list[float]:
        depth = self.objective.mtp_depth
        if len(totals.mtp_scales) != depth:
            raise ValueError(f"totals has {len(totals.mtp_scales)} scales for {depth} depths")
        return [self.objective.mtp_weight * scale for scale in totals.mtp_scales]

    def _head_targets(
        self, batch: MicroBatch, sharder: ContextCut, depth: int, scale: float
    ) -> tuple[HeadTargets, Tensor]:
        """Return this rank's targets at one depth, and their indices among the micro-batch's targets."""
        tp, to_device = self.tp, self.to_device
        indices, tokens = multi_token_rows(batch.positions, batch.loss_positions, depth)
        held, local_tokens = sharder.rows(tokens)
        indices = indices[held]
        if not self.vocab_parallel:
            # Each TP rank has the whole head, so they divide the targets among them.
            indices, local_tokens = (t.tensor_split(tp.size)[tp.rank] for t in (indices, local_tokens))
        tensors = (local_tokens, batch.targets[indices], batch.weights[indices] * scale)
        return HeadTargets(*map(to_device, tensors)), indices

    def _vocab_shard(self) -> VocabShard | None:
        if not self.vocab_parallel:
            return None
        tp, size = self.tp, self.family.vocab_size
        assert tp.group is not None
        return VocabShard(tp.group, tp.share(size).start, size)

    def _routed_tokens(
        self, paths: list[Tensor], tokens: Tensor, documents: int, weight: float
    ) -> RoutedTokens | None:
        if not self.routers.names:
            return None
        axes = [self.cp]
        if self.sequence_parallel:
            tokens, axes = tokens.chunk(self.tp.size)[self.tp.rank], [self.cp, self.tp]
        return RoutedTokens.of(paths, tokens, documents, weight, axes, self.to_device)


def document_paths(cu_seqlens: Tensor, shared: Tensor) -> list[Tensor]:
    """Return each document's token indices: the prefix that it shares with the one before, then its own."""
    paths = [cu_seqlens[:0]]
    for own, prefix_length in zip(pairwise(cu_seqlens.tolist()), shared.tolist(), strict=True):
        paths.append(torch.cat([paths[-1][:prefix_length], torch.arange(*own)]))
    return paths[1:]
