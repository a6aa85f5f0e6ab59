"""The advantages and the clipped loss of GRPO (Shao et al., 2024) and its variants."""

import torch
from torch import Tensor

_LEAST_DEVIATION, _MOST_CORRECTION = 1e-4, 2


def group_advantages(rewards: Tensor, *, scaled: bool = True) -> Tensor:
    """Return how far each of `rewards` [groups, completions] lies above its group's mean.

    With `scaled`, that is in the group's standard deviations. A group of equal rewards gets exactly 0.
    """
    centred = (rewards - rewards.mean(-1, keepdim=True)).where((rewards != rewards[:, :1]).any(-1, True), 0)
    return centred / (rewards.std(-1, keepdim=True) + _LEAST_DEVIATION) if scaled else centred


def policy_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantage: Tensor | float,
    *,
    epsilon: float,
    epsilon_high: float,
    beta: float = 0.0,
    reference_logprobs: Tensor | None = None,
    sequence_level: bool = False,
) -> Tensor:
    """Return the loss of each of one completion's tokens. The log-probabilities are [tokens].

    `old_logprobs` are those under the weights that sampled it. With `sequence_level`, as in GSPO, all its
    tokens have one probability ratio, the geometric mean of theirs.
    """
    log_ratio = logprobs - old_logprobs
    ratio = (log_ratio.mean().expand_as(log_ratio) if sequence_level else log_ratio).exp()
    loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon_high) * advantage)
    if not beta:
        return loss
    if reference_logprobs is None:
        raise ValueError("a KL term needs reference_logprobs")
    return loss + beta * ratio * kl_estimate(logprobs, reference_logprobs)


def sampler_correction(old_logprobs: Tensor, sampler_logprobs: Tensor) -> Tensor:
    """Return the truncated importance weight of each token that another implementation of the policy drew."""
    return (old_logprobs - sampler_logprobs).detach().exp().clamp(max=_MOST_CORRECTION)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Return each sampled token's estimate of the KL from the reference, which is never negative."""
    difference = reference_logprobs - logprobs
    return difference.expm1() - difference
