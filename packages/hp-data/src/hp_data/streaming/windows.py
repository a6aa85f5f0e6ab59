"""A source's order: shards are shuffled, several are read at once into a window, and that is shuffled too.

The order depends on no rank. Each shard is read by one rank, and the others learn only its count of rows.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from hp_data.dataset.order import seeded_permutation
from hp_data.schema import Origin
from hp_data.sources.rows import Row
from hp_data.streaming.shards import Lane, Place, Shards

T = TypeVar("T")
# A run's order follows from these, so they never change.
_FEWEST_LANES, _ROWS_A_LANE, _CHARACTERS_A_ROW, _FEWEST_CHARACTERS = 16, 625, 1 << 13, 1 << 22
_READING_THREADS = 16


class Ranks(Protocol):
    """The processes that share the reading. Every one of them makes each call."""

    rank: int
    size: int

    def on_each_rank(self, work: Callable[[], T]) -> list[T]:
        """Return each rank's result of `work`. If any rank fails, all raise."""

    def exchange(self, outgoing: Mapping[int, T]) -> list[T]:
        """Send each value to the rank that is its key, and return those that came."""


class Alone:
    """The `Ranks` of one process."""

    rank, size = 0, 1

    def on_each_rank(self, work: Callable[[], T]) -> list[T]:
        return [work()]

    def exchange(self, outgoing: Mapping[int, T]) -> list[T]:
        return list(outgoing.values())


class Start(NamedTuple):
    """Where a window begins. All but `passes` count from the beginning of the pass."""

    passes: int = 0
    rows: int = 0
    covered: int = 0  # stored bytes
    opened: int = 0  # shards
    lanes: tuple[tuple[int, Place], ...] = ()  # the open shards, each by its turn in the pass


@dataclass(frozen=True)
class Window:
    """Some rows in the order of training. A rank holds only those that it has read."""

    start: Start
    after: Start
    size: int
    own: dict[int, tuple[Origin, Row]]  # by their place in the window, each with its shard's origin
    expected: float  # the rows of the whole pass, by those read so far

    @property
    def ends_pass(self) -> bool:
        return self.after.passes > self.start.passes


class Windows:
    """Reads a source's windows of about `size` rows. Without a `seed`, they keep the files' order."""

    def __init__(self, shards: Shards, size: int, seed: tuple[object, ...] | None, ranks: Ranks) -> None:
        self._shards, self._size, self._seed, self._ranks = shards, size, seed, ranks
        self._width = min(max(_FEWEST_LANES, size // _ROWS_A_LANE), size) if seed else 1
        self._lanes: dict[int, Lane] = {}
        self._order = lru_cache(1)(lambda passes: self._shuffled(len(shards), "shards", passes))

    def read(self, start: Start) -> Window:
        """Return the window at `start`, which must be the first, or follow the one before."""
        lanes, opened, covered = dict(start.lanes), start.opened, start.covered
        count, room = 0, max(self._size * _CHARACTERS_A_ROW, _FEWEST_CHARACTERS)
        own: dict[int, tuple[Origin, Row]] = {}
        while count < self._size and room > 0:
            fresh = range(opened, min(opened + self._width - len(lanes), len(self._shards)))
            lanes, opened = lanes | dict.fromkeys(fresh, Place()), opened + len(fresh)
            if not lanes:
                break
            rows: dict[int, list[Row]] = {}
            each = (-(-(self._size - count) // len(lanes)), -(-room // len(lanes)))
            told = self._ranks.on_each_rank(partial(self._read_own, start.passes, lanes, *each, rows))
            for turn, length, size, place, has_ended in sorted(one for some in told for one in some):
                if turn in rows:
                    lane = self._lanes.pop(turn) if has_ended else self._lanes[turn]
                    own |= {count + at: (lane.origin, row) for at, row in enumerate(rows[turn])}
                count, room, covered = (
                    count + length,
                    room - size,
                    covered + place.covered - lanes[turn].covered,
                )
                lanes[turn] = place
                if has_ended:
                    del lanes[turn]
        after = Start(start.passes, start.rows + count, covered, opened, tuple(lanes.items()))
        expected = max(after.rows * self._shards.pin.size / max(covered, 1), after.rows)
        if not lanes and opened == len(self._shards):
            after, expected = Start(start.passes + 1), after.rows
        places = np.argsort(self._shuffled(count, "rows", start.passes, start.rows)).tolist()
        return Window(start, after, count, {places[index]: row for index, row in own.items()}, expected)

    def close(self) -> None:
        while self._lanes:
            self._lanes.popitem()[1].close()

    def _read_own(
        self, passes: int, lanes: dict[int, Place], count: int, size: int, rows: dict[int, list[Row]]
    ) -> list[tuple[int, int, int, Place, bool]]:
        """Put the next rows of this rank's shards in `rows`, and return what all ranks must know of them."""
        turns = [turn for turn in lanes if (turn + passes) % self._ranks.size == self._ranks.rank]
        for turn in (turn for turn in turns if turn not in self._lanes):
            self._lanes[turn] = Lane(self._shards, self._shards[int(self._order(passes)[turn])], lanes[turn])
        mine = [self._lanes[turn] for turn in turns]
        with ThreadPoolExecutor(1 if self._shards.store.is_local else _READING_THREADS) as pool:
            rows.update(zip(turns, pool.map(lambda lane: lane.read(count, size), mine), strict=True))
        return [
            (turn, len(rows[turn]), sum(row.size for row in rows[turn]), lane.place, lane.has_ended)
            for turn, lane in zip(turns, mine, strict=True)
        ]

    def _shuffled(self, count: int, *salt: object) -> NDArray[np.int64]:
        if not self._seed:
            return np.arange(count)
        return seeded_permutation(np.arange(count, dtype=np.uint64), *self._seed, *salt)
