"""An attention implementation for transformers that hands each layer's call to the engine's current pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import sdpa_mask

from hp_kernels import Scoring

NAME = "hp_sampling"


@dataclass(frozen=True)
class Mask:
    """Stands in for a mask, which is the only place where some families state a layer's window."""

    window: int | None = None
    chunked: bool = False
    visible: Tensor | None = None  # [1, 1, tokens, tokens], in a pass that follows the model's own pattern

    def __getitem__(self, index: tuple[slice, ...]) -> "Mask":
        """Gemma 4 slices its masks to the tokens whose logits are kept, which here are all."""
        if any(part.start or part.stop is not None for part in index):
            raise NotImplementedError("the model drops queries")
        return self


class Layer(NamedTuple):
    """One call of attention. The tensors are [batch, heads, tokens, width]."""

    query: Tensor
    key: Tensor
    value: Tensor
    scoring: Scoring
    visible: Tensor | None


# A pass returns a layer's attention, [batch, tokens, heads, width].
ForwardMode = Callable[[Layer], Tensor]
_MODE: ContextVar[tuple[ForwardMode, bool]] = ContextVar("forward mode")


@contextmanager
def forward_mode(mode: ForwardMode, *, own_masks: bool = False) -> Iterator[None]:
    """Let `mode` attend. With `own_masks`, it gets the model's masks, which may let an image see ahead."""
    token = _MODE.set((mode, own_masks))
    try:
        yield
    finally:
        _MODE.reset(token)


def _mask(*, config: PreTrainedConfig, **options: Any) -> Mask | None:
    size, visible = options.get("local_size"), None
    if _MODE.get()[1]:
        options["allow_is_causal_skip"] = False
        visible = sdpa_mask(**options)
    elif options.get("use_vmap"):
        raise NotImplementedError("the model adds a pattern of its own to the attention mask")
    elif size is None:
        return None
    return Mask(size, size is not None and size == vars(config).get("attention_chunk_size"), visible)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: object = None, **options: Any
) -> tuple[Tensor, None]:
    mode, own_masks = _MODE.get()
    unknown = {name for name, given in options.items() if isinstance(given, Tensor)}
    unknown -= {"s_aux", "position_ids", "cache_position"}
    if (unknown and not own_masks) or not isinstance(attention_mask, Mask | None):
        raise NotImplementedError("the model's attention takes a mask or a bias of its own")
    mask = attention_mask or Mask()
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    scoring = Scoring(scale, mask.window, mask.chunked, options.get("softcap"), options.get("s_aux"))
    return mode(Layer(query, key, value, scoring, mask.visible)), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
