"""torch's classification losses, for scores whose last dimension is sharded over ranks.

Every rank gets the whole loss, and its backward gives each the gradient of its own columns.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

Reduction = Literal["none", "sum", "mean"]


@dataclass(frozen=True)
class VocabShard:
    """This rank's part of a vocabulary of `size` tokens, which begins at `start`. Shards may be uneven."""

    group: "dist.ProcessGroup"
    start: int
    size: int

    @classmethod
    def of(cls, columns: int, group: "dist.ProcessGroup") -> "VocabShard":
        """Make the shard from each rank's number of columns, in rank order. Every rank calls it."""
        counts = [0] * group.size()
        dist.all_gather_object(counts, columns, group)
        return cls(group, sum(counts[: group.rank()]), sum(counts))


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    shard: VocabShard,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> Tensor:
    """Return `F.cross_entropy` of `logits` [..., own columns].

    `target` [...] and `weight` [size] are not sharded.
    `z_loss` times the squared log-sum-exp joins each row's loss, weighted like its target.
    """
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    largest = torch.nn.functional.pad(logits.detach(), (0, 1), value=-torch.inf).amax(-1)
    dist.all_reduce(largest, dist.ReduceOp.MAX, shard.group)
    lse = _AllReduce.apply((logits - largest[..., None]).exp().sum(-1), shard.group).log() + largest
    counted, scales = _target_weights(target, weight, ignore_index, shard, logits.dtype)
    losses = (1 - label_smoothing) * scales * (lse - _target_scores(logits, target, shard))
    if label_smoothing:
        classes = logits.new_ones(shard.size) if weight is None else weight.to(logits.dtype)
        own_classes = classes[shard.start : shard.start + logits.shape[-1]]
        weighted = _AllReduce.apply(logits @ own_classes, shard.group)
        losses = losses + label_smoothing * (lse * classes.sum() - weighted) / shard.size
    if z_loss:
        losses = losses + z_loss * scales * lse.square()
    return _reduced(losses.where(counted, 0), scales, reduction)


def nll_loss(
    log_probabilities: Tensor,
    target: Tensor,
    shard: VocabShard,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor:
    """Return `F.nll_loss` of `log_probabilities` [..., own columns]. The rest is as for `cross_entropy`."""
    counted, scales = _target_weights(target, weight, ignore_index, shard, log_probabilities.dtype)
    losses = -scales * _target_scores(log_probabilities, target, shard)
    return _reduced(losses.where(counted, 0), scales, reduction)


def own_columns(columns: Tensor, start: int, count: int) -> tuple[Tensor, Tensor]:
    """Return which of `columns` lie in a shard, and their indices in it. The others get index 0."""
    owned = (columns >= start) & (columns < start + count)
    return owned, (columns - start) * owned


class _AllReduce(torch.autograd.Function):
    """Every rank goes on with the same sum, so each already has its whole gradient."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: "dist.ProcessGroup") -> Tensor:
        total = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _target_weights(
    target: Tensor, weight: Tensor | None, ignore_index: int, shard: VocabShard, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    if weight is not None and weight.shape != (shard.size,):
        raise ValueError(
            f"weight has the shape {tuple(weight.shape)}; give one for each of {shard.size} classes"
        )
    counted = target != ignore_index
    # Looking the target up refuses one that no rank holds.
    classes = torch.ones(shard.size, device=target.device) if weight is None else weight
    scales = classes.index_select(0, (target * counted).flatten()).view(target.shape)
    return counted, scales.to(dtype) * counted


def _target_scores(scores: Tensor, target: Tensor, shard: VocabShard) -> Tensor:
    if scores.shape[:-1] != target.shape:
        raise ValueError(
            f"scores {tuple(scores.shape)} do not go with targets {tuple(target.shape)}; classes come last"
        )
    owned, indices = own_columns(target, shard.start, scores.shape[-1])
    mine = scores.gather(-1, indices[..., None])[..., 0] if scores.shape[-1] else scores.sum(-1)
    picked: Tensor = _AllReduce.apply(mine.where(owned, 0), shard.group)
    return picked


def _reduced(losses: Tensor, scales: Tensor, reduction: Reduction) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction={reduction!r} is unknown; use none, sum or mean")
    return losses if reduction == "none" else losses.sum() / (scales.sum() if reduction == "mean" else 1)
