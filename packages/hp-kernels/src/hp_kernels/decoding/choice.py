"""The choice of each row's next token: by choice.cpp on a CPU, or by torch and Triton with no host read."""

from enum import IntEnum
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from hp_kernels.decoding.layers import triton_check, triton_takes
from hp_kernels.self_check import CPU_KERNELS_OFF, SelfCheck, random_tensors, require_built, require_close
from hp_mesh import Kernels

KERNELS = Kernels(Path(__file__).with_suffix(".cpp"))
_BLOCK = 256  # the tokens in each block of the vocabulary


class Strategy(IntEnum):
    """The most that any row asks for. Each does all that the earlier ones do, at a higher cost in torch."""

    GREEDY = 0
    TEMPERATURE = 1
    NUCLEUS = 2


def noise_size(vocabulary: int) -> int:
    """Return how many random numbers one choice takes."""
    return _BLOCK + -(-vocabulary // _BLOCK)


def choose_tokens(logits: Tensor, settings: Tensor, strategy: Strategy) -> Tensor:
    """Return each row's token, its log-probability, that at its temperature, and the entropy at that.

    `logits` is [rows, vocabulary], and the result fp32 [rows, 4]. A row of `settings`, in fp32, has the
    temperature, `top_p`, and `noise_size` draws from the exponential distribution. At temperature 0 the
    likeliest token wins, and the last two results are 0.

    A block of the vocabulary is drawn and then a token in it, each as the winner of an exponential race.
    Rounding changes a race only at a near tie, while it would shift every bound of a cumulative sum.
    """
    if logits.is_cpu and logits.dtype in (torch.float32, torch.bfloat16) and CHECK.passes():
        return _in_cpp(logits, settings)
    return _in_torch(logits, settings, strategy)


def _in_cpp(logits: Tensor, settings: Tensor) -> Tensor:
    (rows, size), threads = logits.shape, torch.get_num_threads()
    out, scratch = settings.new_empty(rows, 4), settings.new_empty(threads, size + -size % _BLOCK)
    is_bf16 = logits.dtype == torch.bfloat16
    KERNELS("choose", logits.contiguous(), settings.contiguous(), scratch, out, rows, size, is_bf16, threads)
    return out


def _in_torch(logits: Tensor, settings: Tensor, strategy: Strategy) -> Tensor:
    # torch gives a row to one block of threads, so at a few rows most of a GPU would be idle.
    split = triton_takes(logits) and _SPLIT.passes(logits.device, logits.shape[1])
    logprobs, peaks, tokens = torch.ops.hp.log_softmax(logits.float()) if split else plain_log_softmax(logits)
    at_temperature = logprobs.new_zeros(len(logits), 2)
    if strategy > Strategy.GREEDY:
        samples = settings[:, :1] > 0
        scaled = (logprobs - peaks) / settings[:, :1].where(samples, 1)
        scaled = torch.ops.hp.log_softmax(scaled)[0] if split else scaled.log_softmax(-1)
        weights = scaled.exp()
        kept = _nucleus(weights, settings[:, 1:2]) if strategy == Strategy.NUCLEUS else weights
        tokens = _draw(kept, settings[:, 2:]).clamp(max=logits.shape[1] - 1).where(samples, tokens)
        # A token that is ruled out adds 0 times minus infinity.
        entropies = -weights.mul_(scaled).nansum(-1, keepdim=True)
        at_temperature = torch.cat([scaled.gather(1, tokens), entropies], 1).where(samples, 0)
    return torch.cat([tokens.float(), logprobs.gather(1, tokens), at_temperature], 1)


def plain_log_softmax(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the log-probabilities in fp32, and each row's largest and its token, as [rows, 1]."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    peaks, tokens = logprobs.max(-1, keepdim=True)
    return logprobs, peaks, tokens


def _nucleus(weights: Tensor, top_p: Tensor) -> Tensor:
    """Keep the fewest likely tokens that hold `top_p` of the weight, and those that tie with the last."""
    descending = weights.sort(-1, descending=True).values
    total = descending.cumsum(-1)
    last = (total < top_p * total[:, -1:]).sum(-1, keepdim=True)
    return weights.where((weights >= descending.gather(1, last)) | (top_p == 1), 0)


def _draw(weights: Tensor, noise: Tensor) -> Tensor:
    blocks, times = F.pad(weights, (0, -weights.shape[1] % _BLOCK)), noise.clamp(min=1e-30)
    block = (blocks.unflatten(1, (-1, _BLOCK)).sum(-1) / times[:, _BLOCK:]).argmax(-1, keepdim=True)
    tokens = block * _BLOCK + torch.arange(_BLOCK, device=block.device)
    winner: Tensor = (blocks.gather(1, tokens) / times[:, :_BLOCK]).argmax(-1, keepdim=True)
    return winner.add(block, alpha=_BLOCK)


def _trial() -> None:
    require_built(KERNELS)
    for dtype in (torch.float32, torch.bfloat16):
        logits, noise = random_tensors([(4, 601), (4, noise_size(601))], torch.device("cpu"), dtype)
        own = torch.tensor([[0, 1], [1, 1], [0.6, 1], [1.5, 0.3]], dtype=torch.float32, device="cpu")
        settings = torch.cat([own, noise.float().abs()], 1)
        expected = _in_torch(logits, settings, Strategy.NUCLEUS)
        require_close("the choice of tokens", _in_cpp(logits, settings).T, expected.T, 1e-5)


def _try_split(device: torch.device, vocabulary: int) -> None:
    (logits,) = random_tensors([(2, vocabulary)], device, torch.float32)
    require_close("it", torch.ops.hp.log_softmax(logits), plain_log_softmax(logits), 1e-5)


CHECK = SelfCheck(CPU_KERNELS_OFF, _trial)
_SPLIT = triton_check("the log-softmax", _try_split)
