"""The divergence of a block of logits from a teacher's. The logits are overwritten with their gradient."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hp_losses._compat import all_gather, all_reduce
from hp_losses.logits_loss import HeadOptions, scores_of
from hp_losses.vocab_parallel import own_columns


@dataclass(frozen=True, kw_only=True)
class Teacher:
    """What a teacher's logits are made from, and how a student's are compared with them.

    With T and S the two distributions at `temperature`, a row's divergence is temperature^2 times KL(T || S)
    at `beta` 0, KL(S || T) at 1, and between them beta KL(T || M) + (1 - beta) KL(S || M), where
    M = beta T + (1 - beta) S. If the heads differ in size, T and S are over the ids that both have.
    """

    hidden: Tensor  # [rows, the teacher's width]
    head_weight: Tensor  # [the teacher's vocabulary, its width], whole even if the student's is sharded
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None
    beta: float = 0.0
    temperature: float = 1.0
    sft_weight: float = 0.0  # of the targets' cross-entropy, which is at temperature 1

    def logits(self, rows: slice, ids: slice, linear: Callable[..., Tensor]) -> Tensor:
        """Return the logits of these rows, for those of `ids` that the teacher has."""
        head = self.head_weight[ids]
        if not len(head):
            return self.hidden[rows, :0]
        return linear(self.hidden[rows], head, None if self.bias is None else self.bias[ids])


def divergence_and_gradient(
    logits: Tensor,
    taught: Tensor,
    targets: Tensor,
    weights: Tensor | None,
    teacher: Teacher,
    options: HeadOptions,
) -> tuple[Tensor, Tensor]:
    """Return each row's cross-entropy and divergence. With `weights`, `logits` becomes the total's gradient.

    `taught` holds the teacher's logits for the first of the columns of `logits`.
    """
    temperature, common = teacher.temperature, taught.shape[1]
    scores = scores_of(logits, options.scale, options.softcap)
    own = _log_softmax(scores, options)
    alike = temperature == 1 and options.vocab_size <= len(teacher.head_weight)
    log_s = own if alike else _log_softmax(scores[:, :common] / temperature, options)
    log_t = _log_softmax(scores_of(taught, teacher.scale, teacher.softcap) / temperature, options)
    divergence, gradient = _divergence(log_s, log_t, teacher.beta, options)
    owned, columns = own_columns(targets, options.vocab_start, logits.shape[1])
    cross_entropy = -_summed(own.gather(1, columns[:, None])[:, 0] * owned, options)
    if weights is not None:
        weights = weights[:, None] * options.scale
        gradient.mul_(weights * temperature)
        if teacher.sft_weight or common < logits.shape[1]:
            whole = own.exp_().scatter_add_(1, columns[:, None], -owned[:, None].float())
            whole.mul_(weights * teacher.sft_weight)[:, :common] += gradient
            gradient = whole
        if options.softcap is not None:
            gradient.mul_(1 - (scores / options.softcap).square_())
        logits.copy_(gradient)
    return cross_entropy, divergence * temperature**2


def _divergence(log_s: Tensor, log_t: Tensor, beta: float, options: HeadOptions) -> tuple[Tensor, Tensor]:
    """Return each row's divergence, and its gradient by the scores whose log-softmax is `log_s`."""

    def kl(p: Tensor, log_ratio: Tensor) -> Tensor:
        return _summed((p * log_ratio).sum(-1), options)

    s = log_s.exp()
    if beta == 0:
        return kl(t := log_t.exp(), log_t - log_s), s.sub_(t)
    log_m = log_t if beta == 1 else torch.logaddexp(log_t + math.log(beta), log_s + math.log1p(-beta))
    of_student = kl(s, log_ratio := log_s - log_m)
    # What flows through the mixture is the same for every id, so the softmax cancels it.
    gradient = log_ratio.sub_(of_student[:, None]).mul_(s)
    if beta == 1:
        return of_student, gradient
    return beta * kl(log_t.exp(), log_t - log_m) + (1 - beta) * of_student, gradient.mul_(1 - beta)


def _log_softmax(scores: Tensor, options: HeadOptions) -> Tensor:
    """On a CPU, the sum inside torch's own log_softmax loses small terms."""
    lse = scores.logsumexp(-1)
    if options.group:
        lse = all_gather(lse[None], options.ranks, options.group).logsumexp(0)
    return scores - lse[:, None]


def _summed(shares: Tensor, options: HeadOptions) -> Tensor:
    return all_reduce(shares, options.group) if options.group else shares
