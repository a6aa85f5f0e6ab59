"""The cache of keys and values, with a row for each running sequence, and the two passes that use it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hp_sampling.attention import AttentionWindow, Layer, as_bias

_GROWTH = 64  # A cache grows by at least so many tokens, since most answers end long before their limit.
_QUERIES_AT_ONCE = 512

KeysAndValues = tuple[Tensor, Tensor]


class LayerCache:
    """One layer's keys and values, [rows, heads, tokens, width]. A local layer's tokens form a ring."""

    def __init__(self, window: AttentionWindow, like: KeysAndValues, rows: int, max_tokens: int) -> None:
        self.window, self._most = window, min(max_tokens, window.size or max_tokens)
        self.tensors = [one.new_zeros(rows, one.shape[1], 0, one.shape[3]) for one in like]

    def row_bytes(self, tokens: int) -> int:
        """Return what one sequence of so many tokens takes."""
        token = sum(one.shape[1] * one.shape[3] * one.element_size() for one in self.tensors)
        return token * min(tokens, self.window.size or tokens)

    def with_room(self, tokens: int) -> list[Tensor]:
        """Return the keys and the values, once they have room for a sequence of so many tokens."""
        if (held := self.tensors[0].shape[2]) < min(tokens, self._most):
            size = min(tokens + max(_GROWTH, held // 2), self._most)
            self.tensors = [F.pad(one, (0, 0, 0, size - held)) for one in self.tensors]
        return self.tensors

    def write_prompt(self, rows: slice, new: KeysAndValues) -> None:
        """Give all of these rows one prompt's keys and values."""
        length = new[0].shape[2]
        for held, tensor in zip(self.with_room(length), new, strict=True):
            if (size := self.window.size) and length > size:
                tensor = tensor[:, :, -size:].roll(length % size, 2)
            held[rows, :, : tensor.shape[2]] = tensor


class KeyValueCache:
    """The layers' caches in the order of their calls, since a module may attend more than once."""

    def __init__(self, rows: int, max_tokens: int) -> None:
        self._rows, self._max_tokens = rows, max_tokens
        self.layers: list[LayerCache] = []

    def layer(self, index: int, window: AttentionWindow, like: KeysAndValues) -> LayerCache:
        if index == len(self.layers):
            self.layers.append(LayerCache(window, like, self._rows, self._max_tokens))
        return self.layers[index]


class PackedPrompt(NamedTuple):
    """A prompt's tokens in a packed pass, and the rows that go on from it."""

    tokens: slice
    rows: slice


class Prefill:
    """A pass over prompts that lie end to end, each of which follows `prefix`.

    Without a cache, it keeps each layer's keys and values in `kept`, as a prefix for later passes.
    """

    def __init__(
        self, cache: KeyValueCache | None, prompts: Sequence[PackedPrompt], prefix: Sequence[KeysAndValues]
    ) -> None:
        self._cache, self._prompts, self._prefix, self._calls = cache, prompts, prefix, 0
        self.kept: list[KeysAndValues] = []

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        index, self._calls, outputs = self._calls, self._calls + 1, []
        if len(key) != 1 or not query.shape[2] == key.shape[2] == self._prompts[-1].tokens.stop:
            raise NotImplementedError("the model attends to other keys than its tokens'")
        for tokens, rows in self._prompts:
            keys, values = key[:, :, tokens], value[:, :, tokens]
            if self._prefix:
                earlier = self._prefix[index]
                keys, values = torch.cat([earlier[0], keys], 2), torch.cat([earlier[1], values], 2)
            outputs += _causal(layer, query[:, :, tokens], keys, values)
            if self._cache:
                self._cache.layer(index, layer.window, (key, value)).write_prompt(rows, (keys, values))
            else:
                self.kept.append((keys, values))
        return torch.cat(outputs, 2)


def _causal(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Attend from a sequence's last tokens, a block at a time, which bounds the mask and skips most of it."""
    outputs, start = [], key.shape[2] - query.shape[2]
    for block in query.split(_QUERIES_AT_ONCE, 2):
        end = start + block.shape[2]
        first = max(0, start - layer.window.size + 1) if layer.window.size else 0
        seen = torch.arange(first, end, device=query.device)
        own = seen[start - first :, None]
        bias = as_bias((seen <= own) & (seen >= layer.window.first(own)), query.dtype)
        outputs.append(layer.attend(block, key[:, :, first:end], value[:, :, first:end], bias[None]))
        start = end
    return outputs


class Decode:
    """A pass over one new token for each of the first rows, at `positions` [rows], of which none is `end`."""

    def __init__(self, cache: KeyValueCache, positions: Tensor, end: int) -> None:
        self._layers, self._positions, self._end = iter(cache.layers), positions, end
        self._rows = torch.arange(len(positions), device=positions.device)
        self._places: dict[AttentionWindow, tuple[Tensor, Tensor]] = {}

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = next(self._layers).with_room(self._end)
        if layer.window not in self._places:
            self._places[layer.window] = self._place(layer.window, query.dtype)
        at, bias = self._places[layer.window]
        keys[self._rows, :, at], values[self._rows, :, at] = key.squeeze(2), value.squeeze(2)
        rows, _, seen = bias.shape
        return layer.attend(query, keys[:rows, :, :seen], values[:rows, :, :seen], bias)

    def _place(self, window: AttentionWindow, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return where each row's token goes, and the bias over the cache, [rows, 1, tokens]."""
        positions, size = self._positions, min(self._end, window.size or self._end)
        # A window fills its ring and a chunk starts it anew, so either sees the ring's first places.
        visible = (
            torch.arange(size, device=positions.device) <= (positions - window.first(positions))[:, None]
        )
        return positions % size, as_bias(visible[:, None], dtype)
