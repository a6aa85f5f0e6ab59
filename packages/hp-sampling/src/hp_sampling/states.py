"""The states of convolution, linear-attention and state-space layers, in transformers' own cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from transformers import DynamicCache


class StatesOnly(DynamicCache):
    """A cache that holds no keys and values, since the sampler's attention has those."""

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def places(self) -> list[tuple[dict[Any, Any], Any]]:
        """Return the dict and the key of each state that a pass has left."""
        holders = (
            vars(layer).get(name, {}) for layer in self.layers for name in ("conv_states", "recurrent_states")
        )
        return [(holder, key) for holder in holders for key in holder if holder[key] is not None]


class StateCache:
    """Each of a model's states, with a row for each running sequence. `first` has seen one prompt."""

    def __init__(self, first: StatesOnly, rows: int) -> None:
        self._cache, self._places = first, first.places()
        self.tensors: list[Tensor] = [
            holder[key].new_zeros(rows, *holder[key].shape[1:]) for holder, key in self._places
        ]

    def write_prompt(self, rows: slice, filled: StatesOnly) -> None:
        for tensor, (holder, key) in zip(self.tensors, filled.places(), strict=True):
            tensor[rows] = holder[key]

    @contextmanager
    def first_rows(self, count: int) -> Iterator[StatesOnly]:
        """Yield a cache for one pass over so many rows."""
        views = [tensor[:count] for tensor in self.tensors]
        for view, (holder, key) in zip(views, self._places, strict=True):
            holder[key] = view
        yield self._cache
        for view, (holder, key) in zip(views, self._places, strict=True):
            if holder[key] is not view:
                view.copy_(holder[key])
