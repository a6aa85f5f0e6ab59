"""What a frozen vision tower gave for each image or video, kept on the host for the next epoch."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import count
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from hp_models._compat import pytree

R = TypeVar("R")


class TowerCache:
    """It fills `room` bytes and evicts nothing, since every epoch asks for all media once.

    Up to `for_a_step` further bytes stay while each update asks for them, and of those the oldest make way.

    Attributes:
        hits: How often each medium's result was reused. Its reader clears it.
    """

    def __init__(self, room: int, for_a_step: int = 0) -> None:
        self._room, self.hits = room, Counter[Hashable]()
        self._kept: dict[tuple[Hashable, int], tuple[list[Any], list[Any], Any]] = {}
        self._for_a_step, self._passing = for_a_step, dict[tuple[Hashable, int], int]()  # each one's bytes
        self._asked: set[Hashable] = set()  # since the last update

    def end_step(self) -> None:
        """Drop the passing results that this update did not use. The next may be on the same samples."""
        for key in [key for key in self._passing if key[0] not in self._asked]:
            self._drop(key)
        self._asked.clear()

    def holds(self, medium: Hashable) -> bool:
        return (medium, 0) in self._kept

    def drop_passing(self) -> None:
        self._asked.clear()
        self.end_step()

    def _drop(self, key: tuple[Hashable, int]) -> None:
        self._for_a_step += self._passing.pop(key)
        del self._kept[key]

    @torch.no_grad()
    def result(self, medium: Hashable, compute: Callable[[], R], call: int = 0) -> R:
        """Return a copy of the medium's earlier result, or else compute it."""
        self._asked.add(medium)
        if kept := self._kept.get((medium, call)):
            self.hits[medium] += not call
            leaves, devices, structure = kept
            copy: R = pytree.tree_unflatten(list(map(_copied, leaves, devices)), structure)
            return copy
        leaves, structure = pytree.tree_flatten(result := compute())
        if (size := sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))) <= self._room:
            self._room -= size
        else:
            while self._passing and size > self._for_a_step:
                self._drop(next(iter(self._passing)))
            if size > self._for_a_step:
                return result
            self._for_a_step -= size
            self._passing[medium, call] = size
        devices = [getattr(leaf, "device", None) for leaf in leaves]
        self._kept[medium, call] = [_copied(leaf, "cpu") for leaf in leaves], devices, structure
        return result

    def answering_for(self, tower: nn.Module, medium: Hashable) -> AbstractContextManager[None]:
        """Keep the tower's own results, for a projector that trains on them."""
        forward, calls = tower.forward, count()

        def answer(*args: Any, **kwargs: Any) -> Any:
            return self.result(medium, partial(forward, *args, **kwargs), next(calls))

        return with_method(tower, "forward", answer)


@contextmanager
def with_method(module: nn.Module, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Put another method in the place of one module's own, for a while."""
    own = vars(module).get(name)
    setattr(module, name, method)
    try:
        yield
    finally:
        delattr(module, name)
        vars(module).update({name: own} if own else {})


def _copied(leaf: Any, device: torch.device | str) -> Any:
    """The host never reads a kept tensor, so it need not wait for the copy."""
    return leaf.to(device, non_blocking=True, copy=True) if isinstance(leaf, Tensor) else leaf
