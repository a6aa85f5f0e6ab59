"""Holds records out for evaluation, in whole groups that share no prompt with the rest."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hp_base import counted
from hp_data.config import DataConfig
from hp_data.dataset.corpus import Corpus, RecordNumbers
from hp_data.dataset.order import seeded_permutation
from hp_data.dataset.prompts import PromptSet, Use
from hp_data.errors import DataError

_FEWEST_WITH_A_COMMON_OPENING = (10, 2)  # the second, if nothing could be held out otherwise

Mask = NDArray[np.bool_]


def hold_out(corpus: Corpus, config: DataConfig, trained_before: PromptSet) -> RecordNumbers:
    """Return about `eval_fraction` of each source's records, in file order.

    They avoid the prompts that the model was `trained_before` on, unless that leaves none.
    """
    if not config.eval_fraction:
        return np.empty(0, np.int64)
    pools = [corpus.kept(source) for source in range(len(corpus.names))]
    totals = np.array([len(pool) for pool in pools])
    quotas = np.array([share_of(total, config.eval_fraction) for total in totals])
    for name, total, quota in zip(corpus.names, totals, quotas, strict=True):
        if quota >= total > 0:
            raise DataError(
                f"data.eval_fraction={config.eval_fraction} leaves nothing to train on in "
                f"{name}, which has {counted(total, 'record')}.\nLower it, or add records."
            )
    if config.old_rules:  # Those runs split each source by the hashes of its records' tokens.
        shuffled = (p[seeded_permutation(corpus.records["hash"][p], config.seed, "held out")] for p in pools)
        return np.sort(np.concatenate([pool[:quota] for pool, quota in zip(shuffled, quotas, strict=True)]))
    records, sources = np.concatenate(pools), np.repeat(np.arange(len(pools)), totals)
    for fewest in _FEWEST_WITH_A_COMMON_OPENING:
        groups = _Groups(*corpus.prompts_of(records), sources, fewest)
        order = seeded_permutation(groups.digests, config.seed, "held out")
        sizes = np.zeros((len(order), len(pools)), np.int32)
        np.add.at(sizes, (groups.of_record, sources), 1)
        for known in (trained_before, PromptSet()):
            if len(chosen := _fill(order[groups.free(known)[order]], sizes, quotas, totals)):
                return records[np.isin(groups.of_record, chosen)]
    raise DataError(
        f"data.eval_fraction={config.eval_fraction} can hold nothing out: the records share their prompts or "
        f"their first turns with {corpus.origin(int(records[0]))}, and a held-out prompt is never "
        "trained on.\nAdd records with other prompts, or replace data.eval_fraction with data.eval_source."
    )


def share_of(records: int, fraction: float) -> int:
    """Return how many of a source's records `eval_fraction` asks for."""
    return max(1, round(fraction * int(records))) if records else 0


class _Groups:
    """The records that must stay together, since one has a loss on a prompt that another has.

    The first three arguments have an entry for each prompt of each record, and `sources` for each record.
    """

    def __init__(
        self,
        prompts: NDArray[Any],
        uses: NDArray[np.uint8],
        owners: RecordNumbers,
        sources: RecordNumbers,
        fewest: int,
    ) -> None:
        turns, system = prompts["turns"], prompts["system"]
        # A prompt without a system message matches the same turns under any.
        digests = np.where(np.isin(turns, turns[system == 0]), turns, turns ^ system)
        keys = np.unique(digests, return_inverse=True)[1]
        common = np.isin(keys, _common_openings(keys, uses, owners, sources, fewest))
        self._prompts, self._owners = prompts, owners
        self._learned, self._needs_common = (uses != Use.CONTEXT) & ~common, (uses == Use.MAIN) & common
        linking = np.isin(keys, keys[self._learned])
        self.of_record = _components(keys[linking], owners[linking], len(sources))
        # A group's digest decides its place in the draw, which thus does not depend on the file's order.
        self.digests = np.full(self.of_record.max() + 1, np.iinfo(np.uint64).max, np.uint64)
        np.minimum.at(self.digests, self.of_record[owners[linking]], digests[linking])

    def free(self, trained: PromptSet) -> Mask:
        """Return a mask of the groups that may be held out."""
        bound = self._needs_common | (self._learned & trained.holds(self._prompts))
        return ~np.isin(np.arange(len(self.digests)), self.of_record[self._owners[bound]])


def _common_openings(
    keys: RecordNumbers, uses: NDArray[np.uint8], owners: RecordNumbers, sources: RecordNumbers, fewest: int
) -> RecordNumbers:
    """Return the prompts, such as a greeting, through which most of a source's conversations pass.

    They would make one group of it. They are trained on instead, and their answers are not evaluated.
    """
    found, main = [], uses == Use.MAIN
    # A conversation counts once, however many records repeat it or hold a beginning of it.
    ends = np.flatnonzero(main & ~np.isin(keys, keys[~main]))
    for source in np.unique(sources):
        own = ends[sources[owners[ends]] == source]
        conversations = owners[own[np.unique(keys[own], return_index=True)[1]]]
        passing = np.bincount(keys[~main & np.isin(owners, conversations)])
        found.append(np.flatnonzero((2 * passing > len(conversations)) & (passing >= fewest)))
    return np.concatenate(found)


def _components(keys: RecordNumbers, owners: RecordNumbers, count: int) -> RecordNumbers:
    """Number the connected components of `count` records, where those that own one key are connected."""
    labels = np.arange(count)
    while True:
        lowest, merged = np.full(keys.max(initial=0) + 1, count), labels.copy()
        np.minimum.at(lowest, keys, labels[owners])
        np.minimum.at(merged, owners, lowest[keys])
        if np.array_equal(merged := merged[merged], labels):
            return np.unique(labels, return_inverse=True)[1]
        labels = merged


def _fill(
    groups: RecordNumbers, sizes: NDArray[np.int32], quotas: RecordNumbers, totals: RecordNumbers
) -> RecordNumbers:
    """Take, in their order, the groups that fit the quotas. `sizes` has a row a group, a column a source."""
    chosen, room, left = [groups[:0]], quotas.copy(), groups
    while len(left := left[(sizes[left] <= room).all(axis=1)]):
        count = int((np.cumsum(sizes[left], axis=0) <= room).all(axis=1).sum())
        chosen.append(left[:count])
        room, left = room - sizes[left[:count]].sum(axis=0), left[count:]
    # A source whose groups are too large gives its smallest, if that comes nearer or is all that it gives.
    spare = np.maximum(totals // 2 - quotas, 0)
    for source in np.flatnonzero(room):
        left = groups[~np.isin(groups, np.concatenate(chosen))]
        left = left[(sizes[left, source] > 0) & (sizes[left] <= room + spare).all(axis=1)]
        if len(left):
            group = left[np.argmin(sizes[left].sum(axis=1))]
            if room[source] == quotas[source] or sizes[group, source] < 2 * room[source]:
                chosen.append(np.array([group]))
                room = room - sizes[group]
    return np.concatenate(chosen)
