"""The output head and cross-entropy in one pass, a chunk of rows at a time."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

# Logits that a CPU turns into gradients at once: the fp32 copies stay in its cache.
_CPU_BLOCK = 1 << 20


class TokenLoss(NamedTuple):
    total: torch.Tensor  # the weighted sum: a differentiable fp32 scalar
    per_row: torch.Tensor  # [rows] each row's loss before weighting, detached


def chunked_cross_entropy(
    hidden: torch.Tensor,
    head_weight: torch.Tensor,
    targets: torch.Tensor,
    weights: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    chunk_rows: int = 512,
) -> TokenLoss:
    """Cross-entropy of `softcap * tanh(scale * (hidden @ head_weight.T + bias) / softcap)`.

    `hidden` is [rows, width], the supervised rows only; `head_weight` [vocabulary, width];
    `targets` and `weights` [rows]. Nothing is sharded. Gradients are computed beside the loss,
    so no more than `chunk_rows` rows of logits ever exist and none is computed twice.
    """
    if hidden.ndim != 2 or not targets.shape == weights.shape == hidden.shape[:1]:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (hidden, targets, weights))
        raise ValueError(f"expected hidden [rows, width], targets [rows] and weights [rows]; got {shapes}")
    if not torch.is_grad_enabled():
        hidden, head_weight = hidden.detach(), head_weight.detach()
        bias = None if bias is None else bias.detach()
    return TokenLoss(
        *_Head.apply(hidden, head_weight, bias, targets, weights.float(), scale, softcap, chunk_rows)
    )


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        head: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        weights: torch.Tensor,
        scale: float,
        softcap: float | None,
        chunk_rows: int,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        needed = ctx.needs_input_grad[:3]
        losses = torch.empty_like(weights)
        d_hidden = torch.empty_like(hidden) if needed[0] else None
        d_head = d_bias = None
        block_rows = max(1, _CPU_BLOCK // len(head)) if hidden.is_cpu else chunk_rows
        for start in range(0, max(len(hidden), 1), chunk_rows):
            rows = slice(start, start + chunk_rows)
            logits = F.linear(hidden[rows], head, bias)
            blocks = (
                tensor.split(block_rows) for tensor in (logits, targets[rows], weights[rows], losses[rows])
            )
            for block, block_targets, block_weights, block_losses in zip(*blocks, strict=True):
                slopes = block_weights if any(needed) else None
                block_losses.copy_(_loss_and_gradient(block, block_targets, slopes, scale, softcap))
            if d_hidden is not None:
                torch.mm(logits, head, out=d_hidden[rows])
            if needed[1]:
                d_head = _add(d_head, logits.T @ hidden[rows])
            if needed[2]:
                d_bias = _add(d_bias, logits.sum(0, dtype=torch.float32))
        ctx.save_for_backward(d_hidden, *(None if g is None else g.to(head.dtype) for g in (d_head, d_bias)))
        ctx.mark_non_differentiable(losses)
        return losses.dot(weights), losses

    @staticmethod
    def backward(ctx: Any, d_total: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *(None if g is None else g * d_total for g in ctx.saved_tensors), *[None] * 5


def _add(total: torch.Tensor | None, term: torch.Tensor) -> torch.Tensor:
    """Sum in fp32, without the conversion where there is only one term."""
    return term if total is None else total.float().add_(term)


def _loss_and_gradient(
    logits: torch.Tensor,
    targets: torch.Tensor,
    weights: torch.Tensor | None,
    scale: float,
    softcap: float | None,
) -> torch.Tensor:
    """Each row's loss. Given `weights`, `logits` is overwritten with the weighted sum's gradient."""
    scores = logits.float() if scale == 1 else logits.float() * scale
    squashed = None
    if softcap is not None:
        squashed = (scores / softcap).tanh_()
        scores = squashed * softcap
    log_probabilities = scores.log_softmax(-1)
    picked = log_probabilities.gather(1, targets[:, None])
    if weights is not None:
        gradient = log_probabilities.exp_().scatter_(1, targets[:, None], picked.expm1())
        if squashed is not None:
            gradient.mul_(1 - squashed.square_())
        logits.copy_(gradient.mul_((weights * scale)[:, None]))
    return -picked[:, 0]
