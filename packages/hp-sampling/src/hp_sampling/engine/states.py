"""The states of convolution, linear-attention and state-space layers, as transformers' cache has them."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from hp_sampling._compat import foreach_copy_

States = list[Tensor]  # one for each of a model's states, [sequences, ...]
_MOST_SNAPSHOTS = 256  # Each is compared with each new prompt.


def copy_states(targets: States, sources: States) -> None:
    """Copy with one launch for each type, however many layers there are."""
    for dtype in {one.dtype for one in targets}:
        to, of = ([one for one in some if one.dtype == dtype] for some in (targets, sources))
        foreach_copy_(to, of)


def copies_of(states: States) -> States:
    copy_states(copies := [torch.empty_like(one) for one in states], states)
    return copies


class StatesOnly(DynamicCache):
    """A cache that holds no keys and values, since the engine's attention has those."""

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def places(self) -> list[tuple[dict[Any, Any], Any]]:
        """Return the dict and the key of each state that a pass has left."""
        holders = (
            vars(layer).get(name, {}) for layer in self.layers for name in ("conv_states", "recurrent_states")
        )
        return [(holder, key) for holder in holders for key in holder if holder[key] is not None]

    def states(self) -> States:
        return [holder[key] for holder, key in self.places()]

    @contextmanager
    def holding(self, states: States) -> Iterator["StatesOnly"]:
        """Let a pass go on from these states, and update them in place. This cache must have seen a pass."""
        places, before = self.places(), self.states()
        for state, (holder, key) in zip(states, places, strict=True):
            holder[key] = state
        try:
            yield self
            for state, (holder, key) in zip(states, places, strict=True):
                if holder[key] is not state:
                    state.copy_(holder[key])
        finally:
            for state, (holder, key) in zip(before, places, strict=True):
                holder[key] = state


class RowStates:
    """The states of the sequences that are decoding, which fill the first rows without gaps."""

    def __init__(self, like: States) -> None:
        self.tensors = [one.new_zeros(0, *one.shape[1:]) for one in like]

    def make_room(self, rows: int) -> None:
        for at, old in enumerate(self.tensors):
            if len(old) < rows:
                self.tensors[at] = old.new_zeros(rows, *old.shape[1:])
                self.tensors[at][: len(old)] = old

    def rows(self, start: int, end: int) -> States:
        return [one[start:end] for one in self.tensors]

    def write(self, row: int, states: States | None) -> None:
        """Give a row these states, or those from before any token."""
        own = self.rows(row, row + 1)
        copy_states(own, states or [torch.zeros_like(one) for one in own])


class Snapshots:
    """Copies of states, by the tokens that led to them. A state cannot be taken back to an earlier token."""

    def __init__(self, most: int) -> None:
        self._most = min(most, _MOST_SNAPSHOTS)
        self._saved = OrderedDict[tuple[object, tuple[int, ...]], States]()

    def save(self, root: object, token_ids: Sequence[int], states: States) -> None:
        if self._most and (key := (root, tuple(token_ids))) not in self._saved:
            if len(self._saved) == self._most:
                self._saved.popitem(last=False)
            self._saved[key] = copies_of(states)

    def longest(self, root: object, token_ids: Sequence[int], least: int = 1) -> tuple[int, States | None]:
        """Return the most of these tokens that a snapshot has seen, if `least` or more, and a copy of it."""
        own = tuple(token_ids)
        found = [
            ids for of, ids in self._saved if of is root and len(ids) >= least and own[: len(ids)] == ids
        ]
        if not found:
            return 0, None
        self._saved.move_to_end(key := (root, max(found, key=len)))
        return len(key[1]), copies_of(self._saved[key])
