"""Cross-entropy of one chunk of logits, which are overwritten with their own gradient.

A score is a logit in fp32, after scaling and soft-capping.
"""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from hp_losses._compat import all_gather
from hp_losses.vocab_parallel import own_columns

_LOG2_E = 1 / math.log(2)
RowTriple = tuple[Tensor, Tensor, Tensor]


class HeadOptions(NamedTuple):
    """The options of `chunked_cross_entropy`, as the plain values that a custom operator can take."""

    scale: float
    softcap: float | None
    label_smoothing: float
    z_loss: float
    group: str  # the name of the process group that shards the vocabulary, or ""
    ranks: int
    vocab_start: int  # of this rank's shard
    vocab_size: int  # over all shards
    chunk_rows: int


class HeadKernel(Protocol):
    """A fused kernel for the two passes over logits [rows, columns]. Every other tensor is [rows]."""

    def is_supported(self, logits: Tensor, scale: float, softcap: float | None) -> bool:
        """Return whether the kernel is to be used for these logits. It must not communicate."""

    def statistics(self, logits: Tensor, scale: float, softcap: float | None) -> RowTriple:
        """Return each row's largest score, its sum of exp(score - largest), and its sum of scores."""

    def write_gradient(
        self,
        logits: Tensor,
        targets: Tensor,
        largest: Tensor,
        factors: RowTriple,
        scale: float,
        softcap: float | None,
    ) -> None:
        """Overwrite `logits` with a * exp(score - largest) - b * one_hot(targets) - c, for `factors` a, b, c.

        With a soft cap, that is multiplied by the derivative of its tanh. A target of -1 is in no column.
        """


_kernel: HeadKernel | None = None


def use_head_kernel(kernel: HeadKernel | None) -> None:
    """Give `chunked_cross_entropy` a fused kernel, such as `hp_kernels.FusedCrossEntropy()`."""
    global _kernel
    _kernel = kernel


def loss_and_gradient(
    logits: Tensor, targets: Tensor, weights: Tensor | None, options: HeadOptions
) -> tuple[Tensor, Tensor]:
    """Return each row's loss and log-sum-exp. With `weights`, `logits` becomes the total's gradient."""
    if _kernel and _kernel.is_supported(logits, options.scale, options.softcap):
        return _fused(_kernel, logits, targets, weights, options)
    return _unfused(logits, targets, weights, options)


def scores_of(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    """Return the logits in fp32, scaled and soft-capped."""
    scores = logits.float() if scale == 1 else logits.float() * scale
    return scores if softcap is None else (scores / softcap).tanh_().mul_(softcap)


def _unfused(
    logits: Tensor, targets: Tensor, weights: Tensor | None, options: HeadOptions
) -> tuple[Tensor, Tensor]:
    smoothing, size = options.label_smoothing, options.vocab_size
    scores = logits.float() if options.scale == 1 else logits.float() * options.scale
    tanh = None
    if options.softcap is not None:
        tanh = (scores / options.softcap).tanh_()
        scores = tanh * options.softcap
    if options.group:
        owned, columns = own_columns(targets, options.vocab_start, logits.shape[1])
    else:
        owned, columns = torch.ones_like(targets), targets
    # On a CPU, log_softmax's sum loses small terms, which a real model's gradients feel at 1e-3.
    largest, target_score = scores.amax(-1), scores.gather(1, columns[:, None])[:, 0]
    score_sum = scores.sum(-1) if smoothing else torch.zeros_like(largest)
    powers = scores.sub_(largest[:, None]).mul_(_LOG2_E).exp2_()  # on a CPU, twice as fast as exp
    total, own_largest = powers.sum(-1), largest
    if options.group:
        mine = torch.stack([largest, total, target_score * owned, score_sum])
        largest, total, target_score, score_sum = _merge_shards(mine, options)
    lse, logprob = largest + total.log(), target_score - largest - total.log()
    if weights is not None:
        weights = weights * options.scale
        # d loss / d score = p (1 + 2 z lse) - (1 - smoothing) [target] - smoothing / size
        of_softmax = (own_largest - largest).exp() / total * (1 + 2 * options.z_loss * lse) * weights
        gradient = powers.mul_(of_softmax[:, None])
        gradient.scatter_add_(1, columns[:, None], ((smoothing - 1) * weights * owned)[:, None])
        if smoothing:
            gradient.sub_((smoothing / size * weights)[:, None])
        if tanh is not None:
            gradient.mul_(1 - tanh.square_())
        logits.copy_(gradient)
    return (smoothing - 1) * logprob + smoothing * (lse - score_sum / size), lse


def _fused(
    kernel: HeadKernel, logits: Tensor, targets: Tensor, weights: Tensor | None, options: HeadOptions
) -> tuple[Tensor, Tensor]:
    smoothing, size = options.label_smoothing, options.vocab_size
    scale, softcap = options.scale, options.softcap
    columns = targets
    if options.group:
        owned, columns = own_columns(targets, options.vocab_start, logits.shape[1])
    largest, total, score_sum = kernel.statistics(logits, scale, softcap)
    target_score = scores_of(logits.gather(1, columns[:, None])[:, 0], scale, softcap)
    if options.group:
        mine = torch.stack([largest, total, target_score * owned, score_sum])
        largest, total, target_score, score_sum = _merge_shards(mine, options)
        columns = columns.where(owned, -1)
    lse, losses = largest + total.log(), total.log() + (largest - target_score)
    if weights is not None:
        weights = weights * scale
        of_softmax = (1 + 2 * options.z_loss * lse) * weights / total
        factors = (of_softmax, (1 - smoothing) * weights, smoothing / size * weights)
        kernel.write_gradient(logits, columns, largest, factors, scale, softcap)
    return (1 - smoothing) * losses + smoothing * (lse - score_sum / size) if smoothing else losses, lse


def _merge_shards(mine: Tensor, options: HeadOptions) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Merge each shard's largest score, sum of exp(score - largest), target's score and sum of scores."""
    maxima, totals, target_scores, score_sums = all_gather(mine[None], options.ranks, options.group).unbind(1)
    largest = maxima.amax(0)
    return largest, (totals * (maxima - largest).exp()).sum(0), target_scores.sum(0), score_sums.sum(0)
