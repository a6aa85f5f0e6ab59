"""Attention over packed documents, registered with transformers as an attention implementation."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from hp_parallel import ContextParallelSharder, attend

PACKED = "hp_packed"


@dataclass(frozen=True)
class AttentionRanges:
    """Which tokens attend to which. It is handed down through the model's keyword arguments."""

    whole: torch.Tensor  # for layers that see whole documents or a sliding window
    chunked: torch.Tensor  # for layers that attend within chunks
    cut: ContextParallelSharder


@dataclass(frozen=True)
class _LocalMask:
    """This stands in for a local mask, since some families tell a layer its window in no other way."""

    window: int | None  # None means the config's attention chunks.


def _mask(
    *, config: PreTrainedConfig, local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> _LocalMask | None:
    if use_vmap:
        raise NotImplementedError("the model adds a pattern of its own to the attention mask")
    if local_size is None:
        return None
    return _LocalMask(None if local_size == vars(config).get("attention_chunk_size") else local_size)


def _attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    hp_documents: AttentionRanges | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Attend from [1, heads, tokens, width] to [1, tokens, heads, width], or refuse what would be wrong."""
    if hp_documents is None:
        raise NotImplementedError("the model does not hand document bounds to its attention")
    if (
        not isinstance(attention_mask, _LocalMask | None)
        or query.shape[0] != 1
        or query.shape[2] != key.shape[2]
    ):
        raise NotImplementedError("the model builds its own attention mask or keys")
    for name, argument in others.items():
        if isinstance(argument, torch.Tensor) and name not in ("position_ids", "cache_position"):
            raise NotImplementedError(f"the model's attention takes {name}")
    window = attention_mask.window if attention_mask else None
    ranges = hp_documents.chunked if attention_mask and window is None else hp_documents.whole
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    k, v = hp_documents.cut.gather(k, v)
    out = attend(q, k, v, ranges, scale=scaling, window=window, softcap=softcap, sinks=s_aux, dropout=dropout)
    return out.unsqueeze(0), None


AttentionInterface.register(PACKED, _attention)
AttentionMaskInterface.register(PACKED, _mask)
