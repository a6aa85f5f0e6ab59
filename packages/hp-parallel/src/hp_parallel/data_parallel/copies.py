"""Many tensors copied in few launches."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from hp_parallel._compat import foreach_copy_

BUCKET_ELEMENTS = 1 << 24
Pairs = Sequence[tuple[Tensor, Tensor]]


def buckets_of(tensors: Sequence[Tensor]) -> Iterator[slice]:
    """Yield runs of tensors that fit a bucket together. A larger tensor stands alone."""
    start, room = 0, BUCKET_ELEMENTS
    for at, tensor in enumerate(tensors):
        if at > start and tensor.numel() > room:
            yield slice(start, at)
            start, room = at, BUCKET_ELEMENTS
        room -= tensor.numel()
    if tensors:
        yield slice(start, len(tensors))


def copy_each(pairs: Pairs) -> None:
    """Copy the second of each pair into the first."""
    if pairs:
        foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


@contextmanager
def exchanged(pairs: Pairs) -> Iterator[None]:
    """Swap the values of each pair for a while. Nothing is allocated once the first has changed."""
    buckets = [pairs[some] for some in buckets_of([first for first, _ in pairs])]
    most = max(sum(first.numel() for first, _ in bucket) for bucket in buckets)
    scratch = pairs[0][1].new_empty(most, dtype=torch.float32)

    def swap(bucket: Pairs) -> None:
        firsts, seconds = zip(*bucket, strict=True)
        parts = scratch[: sum(sizes := [one.numel() for one in firsts])].split(sizes)
        aside = [part.view(one.shape) for part, one in zip(parts, firsts, strict=True)]
        for targets, sources in ((aside, firsts), (firsts, seconds), (seconds, aside)):
            foreach_copy_(targets, sources)

    with ExitStack() as stack:
        for bucket in buckets:
            swap(bucket)
            stack.callback(swap, bucket)
        yield
