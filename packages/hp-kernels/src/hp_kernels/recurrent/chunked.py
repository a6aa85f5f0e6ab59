"""The recurrences in plain torch, in their chunked forms. Memory is linear in the tokens.

All work inside the chunks is done at once. Only the states then pass from one wave of chunks to the next.
Every tensor is in fp32, and has its heads or channels in dimension 1.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hp_kernels.recurrent.segments import Chunks, Segments, chunks_of, with_halos

CHUNK = 64
# A decay for each channel needs a tensor of chunk x chunk x channels.
SMALL_CHUNK = 16
# Smaller decays change nothing in fp32, and would make denormal numbers, which are slow.
_LOWEST_LOG = -60.0
_NORM_EPS = 1e-6


def convolution(segments: Segments, x: Tensor, weight: Tensor, bias: Tensor, *, silu: bool) -> Tensor:
    """Convolve `x` [tokens, channels] with `weight` [1, channels, width], and add `bias` [1, channels]."""
    halo = weight.shape[2] - 1
    gather = with_halos(segments, halo, x.device)
    extended, out = gather.forward(x), bias
    for tap, factor in enumerate(weight[0].T.contiguous()):
        out = torch.addcmul(out, extended[tap : len(extended) - halo + tap], factor)
    out = out.index_select(0, gather.slots - halo)
    return F.silu(out) if silu else out


def linear_attention(segments: Segments, value: Tensor, query: Tensor, key: Tensor, decay: Tensor) -> Tensor:
    """Compute S = exp(decay) S + key value^T and query^T S, as in Mamba-2's state space duality."""
    chunks, (v, q, k, g) = _in_chunks(segments, value, query, key, decay)
    between, from_start = _decays(g)

    def step(state: Tensor | None, continued: int, *own: Tensor) -> tuple[Tensor, Tensor]:
        out, q, k, v, across = own
        return out if state is None else out + q @ state, _next_state(state, continued, k, v, across)

    within = _scores(q, k, between) @ v
    out = _scan(chunks, step, within, q * from_start, k * between[:, :, -1], v, from_start[:, :, -1])
    return chunks.gather.back(out.transpose(1, 2).flatten(0, 1))


def delta_rule(
    segments: Segments, value: Tensor, query: Tensor, key: Tensor, decay: Tensor, beta: Tensor, *, unit: bool
) -> Tensor:
    """Compute the gated delta rule. With `unit`, queries and keys are first scaled to length 1."""
    if unit:
        query, key = (x * (x.square().sum(-1, keepdim=True) + _NORM_EPS).rsqrt() for x in (query, key))
    chunks, (v, q, k, g, b) = _in_chunks(segments, value, query * key.shape[2] ** -0.5, key, decay, beta)
    between, from_start = _decays(g)
    # What a token writes depends on what the earlier ones in its chunk wrote: a triangular system.
    writes = torch.linalg.solve_triangular(
        (_scores(k, k, between) * b).tril(-1), torch.diag_embed(b[..., 0]), upper=False, unitriangular=True
    )

    def step(state: Tensor | None, continued: int, *own: Tensor) -> tuple[Tensor, Tensor]:
        scores, writes, q, k_read, k_written, v, across = own
        written = writes @ (v if state is None else v - k_read @ state)
        out = scores @ written if state is None else scores @ written + q @ state
        return out, _next_state(state, continued, k_written, written, across)

    decayed = q * from_start, k * from_start, k * between[:, :, -1]
    out = _scan(chunks, step, _scores(q, k, between), writes, *decayed, v, from_start[:, :, -1])
    return chunks.gather.back(out.transpose(1, 2).flatten(0, 1))


def selective_scan(segments: Segments, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Compute Mamba's scan, in which each channel of `x` [tokens, channels] has a state of its own."""
    chunks = chunks_of(segments, SMALL_CHUNK, x.device)
    x, dt, b, c = (chunks.gather.forward(t).unflatten(0, (-1, SMALL_CHUNK)) for t in (x, dt, b, c))
    decays = (dt[..., None] * a).clamp_min(_LOWEST_LOG).exp().unbind(1)
    added = ((dt * x)[..., None] * b).unbind(1)
    # A first pass finds what each chunk adds to the state, so that the second can start from the true one.
    total = added[0]
    for decay, more in zip(decays[1:], added[1:], strict=True):
        total = torch.addcmul(more, decay, total)

    def step(state: Tensor | None, continued: int, total: Tensor, across: Tensor) -> tuple[Tensor, Tensor]:
        state = torch.zeros_like(total) if state is None else state
        return state, torch.addcmul(total, across, state)[:continued]

    state, out = _scan(chunks, step, total, (dt.sum(1)[..., None] * a).clamp_min(_LOWEST_LOG).exp()), []
    for decay, more, reader in zip(decays, added, c.unbind(1), strict=True):
        state = torch.addcmul(more, decay, state)
        out.append((state @ reader.mT)[..., 0])
    return chunks.gather.back(torch.stack(out, 1).flatten(0, 1))


def chunk_size(decay: Tensor) -> int:
    """Return the chunk that suits a decay of [tokens, heads, 1 or key width]."""
    return CHUNK if decay.shape[2] == 1 else SMALL_CHUNK


def _in_chunks(
    segments: Segments, value: Tensor, query: Tensor, key: Tensor, decay: Tensor, *others: Tensor
) -> tuple[Chunks, Sequence[Tensor]]:
    """Return each tensor as [chunks, the values' heads, chunk, width]. Zeros leave a state as it is."""
    size, heads, tensors = chunk_size(decay), value.shape[1], list[Tensor]()
    chunks = chunks_of(segments, size, value.device)
    for x in (value, query, key, decay, *others):
        x = chunks.gather.forward(x).unflatten(0, (-1, size)).transpose(1, 2)
        tensors.append(x.contiguous() if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1))
    return chunks, tensors


def _decays(log: Tensor) -> tuple[Tensor, Tensor]:
    """Return the decay to each token from each earlier one [..., chunk, chunk, width], and from the start."""
    lower = log.new_ones(log.shape[2], log.shape[2]).tril()
    log = log.clamp_min(_LOWEST_LOG)
    # Each span is summed by itself, since a difference of two long sums would lose digits.
    spans = (log[:, :, :, None] * lower.tril(-1)[..., None]).cumsum(2)
    return spans.clamp_min(_LOWEST_LOG).exp() * lower[..., None], log.cumsum(2).clamp_min(_LOWEST_LOG).exp()


def _scores(left: Tensor, right: Tensor, between: Tensor) -> Tensor:
    if between.shape[-1] == 1:
        return (left @ right.mT) * between.squeeze(-1)
    return ((between * right[:, :, None]) @ left[..., None]).squeeze(-1)


def _next_state(state: Tensor | None, count: int, key: Tensor, value: Tensor, across: Tensor) -> Tensor:
    added = key[:count].mT @ value[:count]
    return added if state is None else torch.addcmul(added, across[:count, ..., None], state[:count])


def _scan(chunks: Chunks, step: Callable[..., tuple[Tensor, Tensor]], *tensors: Tensor) -> Tensor:
    """Call `step(state, continued, *a wave's part of the tensors)` for each wave, and join its outputs."""
    sizes, outputs, state = [wave.size for wave in chunks.waves], list[Tensor](), None
    for wave, *own in zip(chunks.waves, *(tensor.split(sizes) for tensor in tensors), strict=True):
        if state is not None and wave.parents is not None:
            state = state.index_select(0, wave.parents)
        out, state = step(state, wave.continued, *own)
        outputs.append(out)
    return torch.cat(outputs)
