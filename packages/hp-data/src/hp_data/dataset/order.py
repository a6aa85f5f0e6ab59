"""The order of records, which depends only on the seed and the data."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hp_base import seed_of
from hp_data.dataset.corpus import RecordNumbers


def seeded_permutation(values: NDArray[np.uint64], *salt: object) -> RecordNumbers:
    """Return a permutation of the indices of `values`. It uses SplitMix64, so no library can change it."""
    x = values + np.uint64(seed_of(salt, size=8))
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.argsort(x ^ (x >> np.uint64(31)), kind="stable")


class Order:
    """An endless sequence of record numbers. An epoch is as many draws as there are records.

    With `weights`, each pool gets that share of every epoch, evenly spread, and goes on where it left off.
    """

    def __init__(
        self, pools: Sequence[RecordNumbers], weights: Sequence[float] | None, *, shuffle: bool, seed: int
    ) -> None:
        self.epoch_size = sum(map(len, pools))
        if weights is None:
            self.draws = [len(pool) for pool in pools]
            self._pools, self._quotas = [np.concatenate(pools)], [self.epoch_size]
        else:
            self.draws = _apportion(self.epoch_size, weights)
            self._pools, self._quotas = list(pools), self.draws
        self._shuffle, self._seed = shuffle, seed
        self._latest: tuple[int, RecordNumbers] | None = None

    def take(self, cursor: int, count: int) -> RecordNumbers:
        """Return up to `count` records after the first `cursor`. There are fewer where the epoch ends."""
        epoch, start = divmod(cursor, self.epoch_size)
        if self._latest is None or self._latest[0] != epoch:
            self._latest = epoch, self._epoch(epoch)
        return self._latest[1][start : start + count]

    def _epoch(self, epoch: int) -> RecordNumbers:
        drawn = [self._draw(pool, epoch * quota, quota) for pool, quota in enumerate(self._quotas)]
        places = np.concatenate([(np.arange(quota) + 0.5) / quota for quota in self._quotas])
        return np.concatenate(drawn)[np.argsort(places, kind="stable")]

    def _draw(self, pool: int, start: int, count: int) -> RecordNumbers:
        """Return `count` records from `start` on in a pool's endless sequence of shuffled passes."""
        records = self._pools[pool]
        first, skipped = divmod(start, len(records))
        indices = np.arange(len(records), dtype=np.uint64)
        passes = [
            records[seeded_permutation(indices, self._seed, pool, number)] if self._shuffle else records
            for number in range(first, (start + count - 1) // len(records) + 1)
        ]
        return np.concatenate(passes)[skipped : skipped + count]


def _apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Divide `total` into whole shares in proportion to `weights`, none of them 0."""
    exact = np.array(weights) * total / sum(weights)
    shares = np.maximum(exact.astype(np.int64), 1)
    while shares.sum() < total:
        shares[np.argmax(exact - shares)] += 1
    while shares.sum() > total:
        shares[np.argmax(shares)] -= 1
    return [int(share) for share in shares]
