"""How each kind of pass attends: to chunks of prompts, to a prompt with images, and to one token a row."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from hp_kernels import PAGE, AttentionRange, Pages, PageTable, Scoring, attend, paged_attention
from hp_mesh import to_device
from hp_sampling.engine.attention import Layer
from hp_sampling.engine.kv_cache import LayerShape


class Chunk(NamedTuple):
    """A sequence's next tokens, which follow the `start` tokens in its `pages`."""

    token_ids: Sequence[int]
    start: int
    pages: Sequence[int]
    shift: int = 0  # what the model's positions differ by, since an image may take fewer than its tokens


class CacheIsFilled(Exception):
    """The last layer has stored its keys, and the rest of the model would compute nothing that is kept."""


def as_tensor(numbers: Sequence[int] | Sequence[Sequence[int]], device: torch.device) -> Tensor:
    return to_device(torch.tensor(numbers, dtype=torch.int64, device="cpu"), device)


class Survey:
    """A pass that notes what each call of attention would store. Its results are of no use."""

    def __init__(self) -> None:
        self.shapes: list[LayerShape] = []

    def __call__(self, layer: Layer) -> Tensor:
        (batch, heads, tokens, _), key, value = layer.query.shape, layer.key, layer.value
        self.shapes.append(LayerShape(key.shape[1], key.shape[3], value.shape[3], key.dtype))
        return value.new_zeros(batch, tokens, heads, value.shape[3])


class _Filling:
    """A pass over chunks that lie end to end in one row."""

    def __init__(self, cache: Sequence[Pages], chunks: Sequence[Chunk], device: torch.device) -> None:
        self._cache, self._chunks, self._device, self.calls = cache, chunks, device, 0
        places = [
            (one.pages[at // PAGE], at % PAGE)
            for one in chunks
            for at in range(one.start, one.start + len(one.token_ids))
        ]
        self._pages, self._slots = as_tensor(list(zip(*places, strict=True)), device)

    def _store(self, layer: Layer) -> tuple[Pages, Tensor, Tensor, Tensor]:
        """Store a layer's keys and values, and return its pages and its tensors as [tokens, heads, width]."""
        query, key, value = (one[0].transpose(0, 1) for one in layer[:3])
        fits = len(layer.key) == 1 and len(query) == len(key) == len(self._slots)
        if not fits or self.calls == len(self._cache):
            raise NotImplementedError("the model attends to other keys than its tokens'")
        pages, self.calls = self._cache[self.calls], self.calls + 1
        pages.write(self._pages, self._slots, key, value)
        return pages, query, key, value


class _Past(NamedTuple):
    """The cached tokens that a pass's chunks see under one window."""

    pages: Tensor
    slots: Tensor  # their places among those pages' tokens
    ranges: Tensor  # over the pass's own keys, and then these


class Prefill(_Filling):
    """With `stops_early`, it raises `CacheIsFilled` in the last layer."""

    def __init__(
        self, cache: Sequence[Pages], chunks: Sequence[Chunk], device: torch.device, *, stops_early: bool
    ) -> None:
        super().__init__(cache, chunks, device)
        self._stops_early, self._pasts = stops_early, dict[tuple[int | None, bool], _Past]()

    def __call__(self, layer: Layer) -> Tensor:
        pages, query, key, value = self._store(layer)
        if self._stops_early and self.calls == len(self._cache):
            raise CacheIsFilled
        scale, window, chunked, softcap, sinks = layer.scoring
        if (window, chunked) not in self._pasts:
            self._pasts[window, chunked] = self._past(layer.scoring)
        past = self._pasts[window, chunked]
        if len(past.slots):
            keys, values = (one.index_select(0, past.slots) for one in pages.read(past.pages))
            key, value = torch.cat([key, keys]), torch.cat([value, values])
        window = None if chunked else window
        return attend(
            query, key, value, past.ranges, scale=scale, window=window, softcap=softcap, sinks=sinks
        )[None]

    def _past(self, scoring: Scoring) -> _Past:
        bounds = list(accumulate((len(one.token_ids) for one in self._chunks), initial=0))
        read, slots, ranges = dict[int, int](), list[int](), list[AttentionRange]()
        for (_, start, pages, _), (begin, end) in zip(self._chunks, pairwise(bounds), strict=True):
            size = scoring.window if scoring.chunked else None
            cuts = sorted({begin, end, *(range(begin + -start % size, end, size) if size else ())})
            for a, b in pairwise(cuts):
                ranges.append(AttentionRange(a, b, a, b, 1, start + a - begin, start + a - begin))
            if (first := scoring.first(start)) < start:
                at = bounds[-1] + len(slots)
                ranges.append(AttentionRange(begin, cuts[1], at, at + start - first, 0, start, first))
                for left in range(first - first % PAGE, start, PAGE):
                    base = PAGE * read.setdefault(pages[left // PAGE], len(read)) - left
                    slots += range(base + max(left, first), base + min(left + PAGE, start))
        device = self._device
        return _Past(
            as_tensor(list(read), device), as_tensor(slots, device), torch.tensor(ranges, device="cpu")
        )


class MediaPrefill(_Filling):
    """A pass over one whole prompt, under the model's own masks."""

    def __call__(self, layer: Layer) -> Tensor:
        self._store(layer)
        query, key, value, scoring, visible = layer
        if visible is None:
            raise NotImplementedError("the model makes its masks in its own way")
        return scoring.attend(query, key, value, visible).transpose(1, 2).contiguous()


class Decode:
    """A pass over one new token in each row."""

    def __init__(self, cache: Sequence[Pages], table: PageTable) -> None:
        self._cache, self._table = iter(cache), table

    def __call__(self, layer: Layer) -> Tensor:
        query, key, value = (one.squeeze(2) for one in layer[:3])
        return paged_attention(query, key, value, next(self._cache), self._table, layer.scoring)[:, None]
