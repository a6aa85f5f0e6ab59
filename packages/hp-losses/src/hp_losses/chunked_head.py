"""The output head and cross-entropy in one pass, a chunk of rows at a time."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from hp_losses.vocab_parallel import VocabShard, own_columns

# Logits that a CPU turns into gradients at once: the fp32 copies stay in its cache.
_CPU_BLOCK = 1 << 20


class TokenLoss(NamedTuple):
    total: Tensor  # the weighted sum, z-loss included: a differentiable fp32 scalar
    per_row: Tensor  # [rows] each row's cross-entropy before weighting, detached
    z_term: Tensor  # the z-loss's part of `total`, detached


@dataclass(frozen=True)
class _Settings:
    scale: float
    softcap: float | None
    label_smoothing: float
    z_loss: float
    shard: VocabShard | None
    chunk_rows: int


def chunked_cross_entropy(
    hidden: Tensor,
    head_weight: Tensor,
    targets: Tensor,
    weights: Tensor,
    *,
    bias: Tensor | None = None,
    added: tuple[Tensor, Tensor] | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    shard: VocabShard | None = None,
    chunk_rows: int = 512,
) -> TokenLoss:
    """Cross-entropy of `softcap * tanh(scale * (hidden @ head_weight.T + bias) / softcap)`.

    `hidden` is [rows, width], the supervised rows only; `head_weight` [vocabulary, width];
    `targets` and `weights` [rows]. `added` is token ids [n] and values [rows, n] that join their logits
    like the bias. Gradients are computed beside the loss, so no more than `chunk_rows` rows of logits
    ever exist and none is computed twice.

    With `shard`, `head_weight` and `bias` are this rank's part. Every rank gets the whole loss, and
    the gradients of `hidden` and `added` are shares that add up over the ranks.
    """
    if hidden.ndim != 2 or not targets.shape == weights.shape == hidden.shape[:1]:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (hidden, targets, weights))
        raise ValueError(f"expected hidden [rows, width], targets [rows] and weights [rows]; got {shapes}")
    places = values = None
    if added is not None:
        owned, places = own_columns(added[0], shard.start if shard else 0, len(head_weight))
        values = added[1] * owned
    learned = [hidden, head_weight, bias, values]
    if not torch.is_grad_enabled():
        learned = [None if tensor is None else tensor.detach() for tensor in learned]
    settings = _Settings(scale, softcap, label_smoothing, z_loss, shard, chunk_rows)
    return TokenLoss(*_Head.apply(*learned, places, targets, weights.float(), settings))


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        bias: Tensor | None,
        values: Tensor | None,
        places: Tensor,
        targets: Tensor,
        weights: Tensor,
        settings: _Settings,
    ) -> tuple[Tensor, Tensor, Tensor]:
        needed = ctx.needs_input_grad[:4]
        losses, lse = torch.empty_like(weights), torch.empty_like(weights)
        d_hidden = torch.empty_like(hidden) if needed[0] else None
        d_values = torch.empty_like(values) if values is not None and needed[3] else None
        d_head = d_bias = None
        # Each block of a shard would cost a collective.
        small = hidden.is_cpu and settings.shard is None
        block_rows = max(1, _CPU_BLOCK // len(head)) if small else settings.chunk_rows
        for start in range(0, max(len(hidden), 1), settings.chunk_rows):
            rows = slice(start, start + settings.chunk_rows)
            logits = F.linear(hidden[rows], head, bias)
            if values is not None:
                logits.index_add_(1, places, values[rows])
            blocks = (
                t.split(block_rows) for t in (logits, targets[rows], weights[rows], losses[rows], lse[rows])
            )
            for block, block_targets, slopes, block_losses, block_lse in zip(*blocks, strict=True):
                found = _loss_and_gradient(block, block_targets, slopes if any(needed) else None, settings)
                block_losses[:], block_lse[:] = found
            if d_hidden is not None:
                torch.mm(logits, head, out=d_hidden[rows])
            if needed[1]:
                d_head = _add(d_head, logits.T @ hidden[rows])
            if needed[2]:
                d_bias = _add(d_bias, logits.sum(0, dtype=torch.float32))
            if d_values is not None:
                d_values[rows] = logits[:, places]
        ctx.save_for_backward(
            d_hidden, *(None if g is None else g.to(head.dtype) for g in (d_head, d_bias)), d_values
        )
        z_term = settings.z_loss * lse.square().dot(weights)
        ctx.mark_non_differentiable(losses, z_term)
        return losses.dot(weights) + z_term, losses, z_term

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if g is None else g * d_total for g in ctx.saved_tensors), *[None] * 4


def _add(total: Tensor | None, term: Tensor) -> Tensor:
    """Sum in fp32, without the conversion where there is only one term."""
    return term if total is None else total.float().add_(term)


def _loss_and_gradient(
    logits: Tensor, targets: Tensor, weights: Tensor | None, settings: _Settings
) -> tuple[Tensor, Tensor]:
    """Each row's loss and log-sum-exp. Given `weights`, `logits` becomes the weighted sum's gradient."""
    shard, smoothing = settings.shard, settings.label_smoothing
    scores = logits.float() if settings.scale == 1 else logits.float() * settings.scale
    squashed = None
    if settings.softcap is not None:
        squashed = (scores / settings.softcap).tanh_()
        scores = squashed * settings.softcap
    size = shard.size if shard else logits.shape[1]
    owned, places = (
        own_columns(targets, shard.start, logits.shape[1]) if shard else (torch.ones_like(targets), targets)
    )
    log_probabilities = scores.log_softmax(-1)  # among this rank's columns
    picked, picked_score = (tensor.gather(1, places[:, None])[:, 0] for tensor in (log_probabilities, scores))
    own_lse = lse = picked_score - picked
    score_sum = scores.sum(-1) if smoothing else torch.zeros_like(lse)
    if shard:
        mine = torch.stack([own_lse, picked_score * owned, score_sum])
        everyones = [torch.empty_like(mine) for _ in range(shard.group.size())]
        dist.all_gather(everyones, mine, shard.group)
        lses, picked_scores, score_sums = torch.stack(everyones, 1)
        lse, score_sum = lses.logsumexp(0), score_sums.sum(0)
        picked = picked_scores.sum(0) - lse
    if weights is not None:
        weights = weights * settings.scale
        # d loss / d score = p (1 + 2 z lse) - (1 - smoothing) [target] - smoothing / size
        spread = (own_lse - lse).exp() * (1 + 2 * settings.z_loss * lse) * weights
        gradient = log_probabilities.exp_().mul_(spread[:, None])
        gradient.scatter_add_(1, places[:, None], ((smoothing - 1) * weights * owned)[:, None])
        if smoothing:
            gradient.sub_((smoothing / size * weights)[:, None])
        if squashed is not None:
            gradient.mul_(1 - squashed.square_())
        logits.copy_(gradient)
    return (smoothing - 1) * picked + smoothing * (lse - score_sum / size), lse
