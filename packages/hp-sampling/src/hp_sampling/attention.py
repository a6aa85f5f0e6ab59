"""An attention implementation for transformers that hands each layer's call to prefill or to decode."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

NAME = "hp_sampling"

DecodeKernel = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor | None]
_decode_kernel: DecodeKernel | None = None


def use_decode_kernel(kernel: DecodeKernel | None) -> None:
    """Give every sampler a kernel for attention from single tokens, such as `hp_kernels.decode_attention`.

    It takes the query, key, value, mask and scale of `scaled_dot_product_attention`, and may return None.
    """
    global _decode_kernel
    _decode_kernel = kernel


@dataclass(frozen=True)
class AttentionWindow:
    """How far back a layer sees: everywhere, over a sliding window of `size`, or within a chunk of it."""

    size: int | None = None
    chunked: bool = False

    def first(self, positions: Tensor) -> Tensor:
        """Return the first position that each of these attends to."""
        if self.size is None:
            return torch.zeros_like(positions)
        return positions - positions % self.size if self.chunked else (positions - self.size + 1).clamp(min=0)


@dataclass(frozen=True)
class Layer:
    """What one call of attention asks for."""

    window: AttentionWindow
    scale: float
    softcap: float | None
    sinks: Tensor | None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        """Attend from `query` [batch, heads, n, width] to fewer or as many heads. `bias` is [batch, n, keys].

        The heads that share keys are folded into the queries, so that no key is repeated.
        """
        (batch, heads, count, _), groups = query.shape, key.shape[1]
        query = query.reshape(batch, groups, -1, query.shape[-1])
        if bias is not None:
            bias = (bias if count == 1 else bias.repeat(1, heads // groups, 1))[:, None]
        if self.softcap is None and self.sinks is None:
            out = None
            if _decode_kernel and count == 1 and bias is not None:
                out = _decode_kernel(query, key, value, bias, self.scale)
            if out is None:
                out = F.scaled_dot_product_attention(query, key, value, bias, scale=self.scale)
            return out.reshape(batch, heads, count, -1)
        scores = (query @ key.mT).float() * self.scale
        if self.softcap is not None:
            scores = (scores / self.softcap).tanh() * self.softcap
        scores = scores if bias is None else scores + bias
        total = scores.logsumexp(-1, keepdim=True)
        if self.sinks is not None:
            total = total.logaddexp(self.sinks.float().repeat_interleave(count).view(groups, -1, 1))
        return ((scores - total).exp().to(value.dtype) @ value).reshape(batch, heads, count, -1)


# Prefill or decode takes a layer's queries, and its new keys and values, each [batch, heads, tokens, width].
ForwardMode = Callable[[Layer, Tensor, Tensor, Tensor], Tensor]
_MODE: ContextVar[ForwardMode] = ContextVar("forward mode")


@contextmanager
def forward_mode(mode: ForwardMode) -> Iterator[None]:
    token = _MODE.set(mode)
    try:
        yield
    finally:
        _MODE.reset(token)


def as_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Return what is added to the scores for a boolean mask."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _window(
    *, config: PreTrainedConfig, local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> AttentionWindow | None:
    """Stand in for a mask, which is the only place where some families state a layer's window."""
    if use_vmap:
        raise NotImplementedError("the model adds a pattern of its own to the attention mask")
    chunked = local_size == vars(config).get("attention_chunk_size")
    return None if local_size is None else AttentionWindow(local_size, chunked)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: object = None, **options: Any
) -> tuple[Tensor, None]:
    unknown = {name for name, given in options.items() if isinstance(given, Tensor)}
    unknown -= {"s_aux", "position_ids", "cache_position"}
    if unknown or not isinstance(attention_mask, AttentionWindow | None):
        raise NotImplementedError("the model's attention takes a mask or a bias of its own")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    layer = Layer(attention_mask or AttentionWindow(), scale, options.get("softcap"), options.get("s_aux"))
    return _MODE.get()(layer, query, key, value).transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _window)
