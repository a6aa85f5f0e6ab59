"""Attention over packed documents, registered with transformers as an attention implementation."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from hp_kernels import attend
from hp_parallel import ContextCut

PACKED = "hp_packed"
_SCALES_QUERIES = "hp_scales_queries"


@dataclass(frozen=True)
class AttentionRanges:
    """Which tokens attend to which. It is handed down through the model's keyword arguments."""

    whole: torch.Tensor  # for layers that see whole documents or a sliding window
    chunked: torch.Tensor  # for layers that attend within chunks
    cut: ContextCut
    sliding: torch.Tensor | None = None  # for sliding layers, where those differ from `whole`
    positions: torch.Tensor | None = None  # [local tokens], for layers that scale their queries by them
    predicting: torch.Tensor | None = None  # the local tokens whose last hidden states are read


@dataclass(frozen=True)
class _LocalMask:
    """A stand-in for a local mask, since some families tell a layer its window in no other way."""

    window: int | None  # None means the config's attention chunks.

    def __getitem__(self, index: tuple[slice, ...]) -> "_LocalMask":
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise NotImplementedError("the model takes a part of its attention mask")
        return self


def _mask(
    *, config: PreTrainedConfig, local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> _LocalMask | None:
    if use_vmap:
        raise NotImplementedError("the model adds a pattern of its own to the attention mask")
    if local_size is None:
        return None
    return _LocalMask(None if local_size == vars(config).get("attention_chunk_size") else local_size)


def take_over_query_scaling(model: nn.Module) -> bool:
    """Let hp's attention do Llama 4's temperature tuning, and return whether any layer has it.

    The model's own code counts positions from the start of the call, and so of the whole pack.
    """
    tuned = [
        m for m in map(vars, model.modules()) if m.get("attn_temperature_tuning") and not m.get("use_rope")
    ]
    for attributes in tuned:
        attributes.update({"attn_temperature_tuning": False, _SCALES_QUERIES: True})
    return any(_SCALES_QUERIES in vars(module) for module in model.modules())


def _attention(
    module: Any,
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
    one_row = query.shape[0] == 1 and query.shape[2] == key.shape[2]
    if not (isinstance(attention_mask, _LocalMask | None) and one_row):
        raise NotImplementedError("the model builds its own attention mask or keys")
    for name, argument in others.items():
        if isinstance(argument, torch.Tensor) and name not in ("position_ids", "cache_position"):
            raise NotImplementedError(f"the model's attention takes {name}")
    window = attention_mask.window if attention_mask else None
    ranges = hp_documents.chunked if attention_mask and window is None else hp_documents.whole
    if window and hp_documents.sliding is not None:
        ranges = hp_documents.sliding
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    if _SCALES_QUERIES in vars(module):
        assert hp_documents.positions is not None
        steps = (hp_documents.positions + 1) // module.floor_scale
        q = (q * (steps.float().log1p() * module.attn_scale + 1)[:, None, None]).to(q.dtype)
    k, v = hp_documents.cut.gather(k, v)
    out = attend(q, k, v, ranges, scale=scaling, window=window, softcap=softcap, sinks=s_aux, dropout=dropout)
    return out.unsqueeze(0), None


AttentionInterface.register(PACKED, _attention)
AttentionMaskInterface.register(PACKED, _mask)
