"""Chooses the next tokens. Each completion has a stream of noise of its own, so batches change nothing."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hp_base import seed_of
from hp_sampling.errors import SamplingError

_BLOCK = 256


def noise_of(seed: Sequence[int], prompt_ids: Sequence[int], number: int) -> np.random.Generator:
    """Return the stream of a prompt's completion `number`. Each position draws equally much from it."""
    return np.random.Generator(np.random.PCG64(seed_of((list(seed), list(prompt_ids), number), size=16)))


def choose_tokens(
    logits: Tensor, noise: Sequence[np.random.Generator], temperature: float, top_p: float
) -> tuple[list[int], list[list[float]]]:
    """Return a token for each row of `logits`, and its statistics as `Request` has them."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    found = logprobs.new_zeros(3, len(logits))
    if temperature == 0:
        tokens = logprobs.argmax(-1)
    else:
        scaled = logprobs
        if temperature != 1:
            scaled = ((logprobs - logprobs.amax(-1, keepdim=True)) / temperature).log_softmax(-1)
        weights = scaled.exp()
        kept = weights if top_p == 1 else _nucleus(weights, top_p)
        tokens = _draw(kept, noise).clamp(max=logits.shape[1] - 1)
        # A token that is ruled out adds 0 times minus infinity.
        found[1], found[2] = scaled.gather(1, tokens[:, None])[:, 0], -weights.mul_(scaled).nansum(-1)
    found[0] = logprobs.gather(1, tokens[:, None])[:, 0]
    chosen = found.T.tolist()
    if not all(math.isfinite(own[0]) for own in chosen):
        raise SamplingError(
            "the model's logits are not finite.\nCheck its weights, and if it runs in fp16, use bf16 or fp32."
        )
    return tokens.tolist(), chosen


def _nucleus(weights: Tensor, top_p: float) -> Tensor:
    """Keep the fewest likely tokens that hold `top_p` of the weight, and those that tie with the last."""
    descending = weights.sort(-1, descending=True).values
    total = descending.cumsum(-1)
    last = (total < top_p * total[:, -1:]).sum(-1, keepdim=True)
    return weights.where(weights >= descending.gather(1, last), 0)


def _draw(weights: Tensor, noise: Sequence[np.random.Generator]) -> Tensor:
    """Draw a block of the vocabulary and then a token in it, each as the winner of an exponential race.

    Rounding changes a race only at a near tie, while it would shift every bound of a cumulative sum.
    """
    blocks = F.pad(weights, (0, -weights.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    drawn = np.stack([stream.standard_exponential(blocks.shape[1] + _BLOCK) for stream in noise])
    times = torch.from_numpy(drawn).float().clamp(min=1e-30).to(weights.device)
    block = (blocks.sum(-1) / times[:, _BLOCK:]).argmax(-1)
    inside = blocks[torch.arange(len(block), device=block.device), block]
    return torch.add((inside / times[:, :_BLOCK]).argmax(-1), block, alpha=_BLOCK)
