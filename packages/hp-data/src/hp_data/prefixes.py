"""Samples in an order in which each begins like the one before it: a tree of prefixes, laid out flat."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from hp_data.samples import Sample


@dataclass(frozen=True)
class Chain:
    """Each sample takes its first `shared` tokens from the one before it, and computes the rest."""

    samples: Sequence[Sample] = ()
    shared: Sequence[int] = ()

    @classmethod
    def of(cls, samples: Sequence[Sample], least: int | None, media_tokens: Collection[int]) -> "Chain":
        """No run of fewer than `least` tokens is shared; None shares nothing."""
        apart = cls(samples, [0] * len(samples))
        if least is None or len(samples) < 2:
            return apart
        root = _Node(np.zeros(0, np.int64), 0)
        for sample, tokens in zip(samples, _identities(samples, media_tokens), strict=True):
            root.reach(tokens).samples.append(sample)
        order, common = zip(*root.depth_first(), strict=True)
        shared = list(_in_long_runs(common, least))
        return cls(order, shared) if any(shared) else apart

    def __len__(self) -> int:
        return len(self.samples)

    def part(self, start: int, end: int) -> "Chain":
        return Chain(self.samples[start:end], [0, *self.shared[start + 1 : end]] if start < end else [])

    @cached_property
    def own(self) -> list[int]:
        """The tokens that each sample computes. A twin has none."""
        return [len(sample) - shared for sample, shared in zip(self.samples, self.shared, strict=True)]

    @property
    def tokens(self) -> int:
        return sum(self.own)


@dataclass
class _Node:
    """Stands for `tokens[:depth]`. Only where samples end or part is there a node."""

    tokens: NDArray[np.int64]
    depth: int
    children: dict[int, "_Node"] = field(default_factory=dict)  # by their next token
    samples: list[Sample] = field(default_factory=list)

    def reach(self, tokens: NDArray[np.int64]) -> "_Node":
        """The node of `tokens`, made if need be. Each token is compared once."""
        node = self
        while node.depth < len(tokens):
            token = int(tokens[node.depth])
            child = node.children.setdefault(token, _Node(tokens, len(tokens)))
            edge = slice(node.depth, min(child.depth, len(tokens)))
            differing = np.flatnonzero(child.tokens[edge] != tokens[edge])
            depth = node.depth + int(differing[0]) if len(differing) else edge.stop
            if depth < child.depth:
                child = node.children[token] = _Node(tokens, depth, {int(child.tokens[depth]): child})
            node = child
        return node

    def depth_first(self) -> Iterator[tuple[Sample, int]]:
        """Each sample, with the tokens that it has in common with the one before."""
        pending, common = [(self, 0)], 0
        while pending:
            node, parent_depth = pending.pop()
            common = min(common, parent_depth)
            for sample in node.samples:
                yield sample, common
                common = node.depth
            pending += [(child, node.depth) for child in reversed(node.children.values())]


def _identities(samples: Sequence[Sample], media_tokens: Collection[int]) -> Iterator[NDArray[np.int64]]:
    """Token ids, in which a medium's tokens have a number that only the same medium gets."""
    numbers: dict[tuple[str, str, int], int] = {}
    for sample in samples:
        tokens = sample.input_ids.astype(np.int64)
        if sample.media:
            slots, counts = np.isin(tokens, list(media_tokens)), [one.slots for one in sample.media]
            if slots.sum() != sum(counts):
                raise ValueError("to share prefixes with media, Packing.media_tokens must name their tokens")
            known = [numbers.setdefault((m.kind, m.digest, m.slots), -1 - len(numbers)) for m in sample.media]
            tokens[slots] = np.repeat(known, counts)
        yield tokens


def _in_long_runs(common: Sequence[int], least: int) -> Iterator[int]:
    """Each run of shared rows costs attention a call, so a short last one is computed again instead."""
    starts = [0]  # the positions at which the last sample's runs begin
    for count in common:
        while starts[-1] > count:
            starts.pop()
        if count - starts[-1] >= least:
            starts.append(count)
        yield starts[-1]
