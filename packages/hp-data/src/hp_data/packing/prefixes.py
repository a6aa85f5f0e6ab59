"""Finds the prefixes that samples share, so that each is computed once.

The samples go into a radix tree. In its depth-first order, each sample begins like the one before it.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from hp_data.schema import Sample


@dataclass(frozen=True)
class PrefixSharedPack:
    """A list of samples in which each takes its first `shared` tokens from the one before it."""

    samples: Sequence[Sample] = ()
    shared: Sequence[int] = ()

    @classmethod
    def of(
        cls, samples: Sequence[Sample], min_shared: int | None, media_tokens: Collection[int]
    ) -> "PrefixSharedPack":
        """Order `samples` to share runs of at least `min_shared` tokens. With None, nothing is shared."""
        unshared = cls(samples, [0] * len(samples))
        if min_shared is None or len(samples) < 2:
            return unshared
        root = _RadixNode(np.zeros(0, np.int64), 0)
        for sample, tokens in zip(samples, _comparable_tokens(samples, media_tokens), strict=True):
            root.insert(tokens).samples.append(sample)
        order, common = zip(*root.depth_first(), strict=True)
        shared = list(_without_short_runs(common, min_shared))
        return cls(order, shared) if any(shared) else unshared

    def __len__(self) -> int:
        return len(self.samples)

    def slice(self, start: int, end: int) -> "PrefixSharedPack":
        """Return the samples from `start` to `end` as a pack, whose first sample shares nothing."""
        shared = [0, *self.shared[start + 1 : end]] if start < end else []
        return PrefixSharedPack(self.samples[start:end], shared)

    @cached_property
    def computed_lengths(self) -> list[int]:
        """The number of tokens that each sample computes itself, which is 0 for a duplicate."""
        return [len(sample) - shared for sample, shared in zip(self.samples, self.shared, strict=True)]

    @property
    def computed_tokens(self) -> int:
        return sum(self.computed_lengths)


@dataclass
class _RadixNode:
    """The prefix `tokens[:depth]`. A node exists only where a sample ends or two samples diverge."""

    tokens: NDArray[np.int64]
    depth: int
    children: dict[int, "_RadixNode"] = field(default_factory=dict)  # keyed by their next token
    samples: list[Sample] = field(default_factory=list)

    def insert(self, tokens: NDArray[np.int64]) -> "_RadixNode":
        """Return the node for `tokens`, creating it if needed. Each token is compared once."""
        node = self
        while node.depth < len(tokens):
            token = int(tokens[node.depth])
            child = node.children.setdefault(token, _RadixNode(tokens, len(tokens)))
            edge = slice(node.depth, min(child.depth, len(tokens)))
            differing = np.flatnonzero(child.tokens[edge] != tokens[edge])
            depth = node.depth + int(differing[0]) if len(differing) else edge.stop
            if depth < child.depth:
                child = node.children[token] = _RadixNode(tokens, depth, {int(child.tokens[depth]): child})
            node = child
        return node

    def depth_first(self) -> Iterator[tuple[Sample, int]]:
        """Yield each sample with the length of the prefix that it has in common with the one before."""
        pending, common = [(self, 0)], 0
        while pending:
            node, parent_depth = pending.pop()
            common = min(common, parent_depth)
            for sample in node.samples:
                yield sample, common
                common = node.depth
            pending += [(child, node.depth) for child in reversed(node.children.values())]


def _comparable_tokens(
    samples: Sequence[Sample], media_tokens: Collection[int]
) -> Iterator[NDArray[np.int64]]:
    """Yield each sample's token ids, with a distinct negative id for each distinct image or video."""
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


def _without_short_runs(common: Sequence[int], min_shared: int) -> Iterator[int]:
    """Shorten each shared prefix whose last run is short, since every run costs an attention call."""
    starts = [0]  # the positions at which the previous sample's runs begin
    for count in common:
        while starts[-1] > count:
            starts.pop()
        if count - starts[-1] >= min_shared:
            starts.append(count)
        yield starts[-1]
