"""Draws a run's records from its streamed sources, and says where it stands, so that a resume can seek."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from hp_data.errors import DataError
from hp_data.streaming.shards import Place
from hp_data.streaming.sieve import Sieve, Sifted
from hp_data.streaming.windows import Ranks, Start, Window, Windows

_FEWEST_SIFTED = 8


class Cursor(NamedTuple):
    """A place in one source's order."""

    start: Start = Start()
    taken: int = 0  # rows of that window
    drawn: int = 0  # records, which the other sources keep pace with


@dataclass(frozen=True)
class Position:
    """A place in a stream. Checkpoints hold it as JSON."""

    epoch: int
    drawn: int  # in that epoch
    epoch_size: int  # its records, as far as can be told by now
    shards: tuple[int, ...]  # how many each source has
    shares: tuple[float, ...]  # each source's, which the cursors' counts have kept to
    cursors: tuple[Cursor, ...]
    fates: Mapping[str, int]  # the count of each kind of record that was not trained on whole

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "Position":
        cursors = (
            Cursor(Start(*start[:-1], tuple((turn, Place(*at)) for turn, at in start[-1])), *counts)  # type: ignore[call-arg]
            for start, *counts in stored["cursors"]
        )
        sources = {key: tuple(stored[key]) for key in ("shards", "shares")}
        return cls(**{**stored, **sources, "cursors": tuple(cursors)})


class Draw(NamedTuple):
    """A step's records."""

    records: list[tuple[int, Sifted]]  # each with the index of its source; other ranks' have no samples
    left_out: list[Sifted]  # those that were cut, dropped or skipped on the way
    position: Position


class Dealer(NamedTuple):
    """It divides a step's records among groups of ranks, so that no rank gets all."""

    groups: Sequence[Sequence[int]]  # each one's ranks
    deal: Callable[[list[int], list[int]], Sequence[int]]  # each record's group, by its tokens and samples


class _Next(NamedTuple):
    sifted: Sifted | None  # None at the end of a pass
    start: Start
    taken: int
    rows_left: float  # in the pass, with this one


class Feed:
    """One source's records, pass after pass."""

    def __init__(self, name: str, windows: Windows, sieve: Sieve, ranks: Ranks, cursor: Cursor) -> None:
        self.name, self.windows, self._sieve, self.ranks, self.cursor = name, windows, sieve, ranks, cursor
        self.at_once = _FEWEST_SIFTED  # It changes how often the ranks meet, and nothing else.
        self._rows = self._all(cursor.start, cursor.taken)
        self._next: _Next | None = None

    def peek(self) -> _Next:
        self._next = self._next or next(self._rows)
        return self._next

    def pop(self) -> None:
        head, self._next = self.peek(), None
        is_drawn = bool(head.sifted and head.sifted.sample_count)
        self.cursor = Cursor(head.start, head.taken, self.cursor.drawn + is_drawn)

    def _all(self, start: Start, taken: int) -> Iterator[_Next]:
        while True:
            window = self.windows.read(start)
            while taken < window.size:
                places = range(taken, min(taken + self.at_once, window.size))
                own: dict[int, Sifted] = {}
                found = self.ranks.on_each_rank(partial(self._sift, window, places, own))
                outlines = {at: outline for some in found for at, outline in some}
                for at in places:
                    sifted = own.pop(at, None) or Sifted(*outlines[at])
                    yield _Next(sifted, start, at + 1, window.expected - start.rows - at)
                taken = places.stop
            if window.ends_pass:
                yield _Next(None, window.after, 0, 0)
            start, taken = window.after, 0
            del window  # Two would take twice the memory.

    def _sift(self, window: Window, places: range, own: dict[int, Sifted]) -> list[tuple[int, Any]]:
        """Put this rank's rows in `own`, and return their outlines, as plain tuples, which travel faster."""
        own |= {at: self._sieve(*window.own[at]) for at in places if at in window.own}
        return [(at, tuple(sifted.outline())) for at, sifted in own.items()]


class StreamReader:
    """Every rank makes each call, and gets the same records.

    With `cycles`, the sources have the position's `shares`, each starts again when it runs out, and an
    epoch is a fixed number of draws. Without, the shares only spread the sources over one pass of each.
    """

    def __init__(self, feeds: Sequence[Feed], at: Position, kept: float, *, cycles: bool) -> None:
        self._feeds, self._kept, self._cycles = feeds, kept, cycles
        self.position, self._fates, self._left_out = at, Counter(at.fates), list[Sifted]()

    def take(self, count: int, dealer: Dealer | None = None) -> Draw:
        """Return up to `count` records. There are fewer where the epoch ends."""
        feeds, at, records = self._feeds, self.position, list[tuple[int, Sifted]]()
        for feed in feeds:
            feed.at_once = max(count // len(feeds), _FEWEST_SIFTED)
        wanted = min(count, at.epoch_size - at.drawn) if self._cycles else count
        while (open_ := [n for n, feed in enumerate(feeds) if self._has_more(feed)]) and len(
            records
        ) < wanted:
            source = min(open_, key=lambda n: (feeds[n].cursor.drawn + 0.5) / at.shares[n])
            records.append((source, self._pop(feeds[source])))
        epoch, drawn, size = at.epoch, at.drawn + len(records), at.epoch_size
        if not drawn:
            raise _nothing_in(" and ".join(feed.name for feed in feeds))
        if not open_:
            for feed in feeds:
                feed.pop()
                feed.cursor = feed.cursor._replace(drawn=0)
            size = drawn
        elif not self._cycles:
            size = drawn + max(round(self._kept * sum(feeds[n].peek().rows_left for n in open_)), 1)
        if drawn == size:
            epoch, drawn = epoch + 1, 0
        cursors = tuple(feed.cursor for feed in feeds)
        self.position = Position(epoch, drawn, size, at.shards, at.shares, cursors, dict(self._fates))
        if not records:  # A resume has found the rest of the epoch skipped, or gone.
            return self.take(count, dealer)
        left_out, self._left_out = self._left_out, []
        return Draw(self._delivered(records, dealer), left_out, self.position)

    def close(self) -> None:
        for feed in self._feeds:
            feed.windows.close()

    def _delivered(
        self, records: list[tuple[int, Sifted]], dealer: Dealer | None
    ) -> list[tuple[int, Sifted]]:
        """Send the content of the records that this rank has read to the ranks that need it."""
        ranks, own = self._feeds[0].ranks, {at: one for at, one in enumerate(records) if one[1].samples}
        if dealer:
            groups = dealer.deal([one.tokens for _, one in records], [one.sample_count for _, one in records])
            outgoing = defaultdict[int, dict[int, tuple[int, Sifted]]](dict)
            for at, (source, sifted) in own.items():
                records[at] = source, sifted.outline()
                for rank in dealer.groups[groups[at]]:
                    outgoing[rank][at] = source, sifted
        for some in ranks.exchange(outgoing) if dealer else ranks.on_each_rank(lambda: own):
            for at, record in some.items():
                records[at] = record
        return records

    def _has_more(self, feed: Feed) -> bool:
        """Pass over the rows that give nothing, and return whether one follows in this epoch."""
        ends = 0
        while not ((sifted := feed.peek().sifted) and (sifted.sample_count or sifted.fate == "refused")):
            if sifted:
                self._pop(feed)
            elif not self._cycles:
                return False
            elif (ends := ends + 1) > 1:
                raise _nothing_in(feed.name)
            else:
                feed.pop()
        return True

    def _pop(self, feed: Feed) -> Sifted:
        sifted = feed.peek().sifted
        assert sifted
        if sifted.fate == "refused":
            raise DataError(sifted.problem)
        feed.pop()
        if sifted.fate != "kept":
            self._fates[sifted.fate] += 1
        if sifted.fate not in ("kept", "held_out"):
            self._left_out.append(sifted.outline())
        return sifted


def _nothing_in(name: str) -> DataError:
    return DataError(f"{name}: a whole pass gave no record to train on.\nCheck what `data` says of it.")
