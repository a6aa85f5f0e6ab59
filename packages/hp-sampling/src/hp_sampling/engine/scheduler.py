"""Decides which sequences run, and gives them their pages and states. It computes nothing."""

from array import array
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from hp_kernels import PAGE
from hp_sampling.engine.generation import Generation
from hp_sampling.engine.media import MediaPrompts, MediaTree
from hp_sampling.engine.model_runner import ModelRunner
from hp_sampling.engine.passes import Chunk
from hp_sampling.engine.prefix_cache import Page, PrefixCache, longest_match
from hp_sampling.engine.states import Snapshots, States

_SNAPSHOT_PAYS_FROM = 32  # shared tokens, since it takes a pass of its own


class Limits(NamedTuple):
    rows: int
    pages: int  # A sequence that needs more runs alone.
    snapshots: int
    chunks: bool  # Whether a prompt can be read in several passes.


class Sequence:
    """A generation's place in the caches. Its last token is never among the `computed` ones.

    Attributes:
        states: Its own, until it decodes. From then on they are in its row.
        branch: Where it parts from an earlier prompt, and so where later ones may need a snapshot.
    """

    def __init__(self, generation: Generation) -> None:
        self.generation, self.token_ids = generation, list(generation.request.prompt.token_ids)
        self.root, self.pages, self.table = Page(), list[Page](), array("i")
        self.computed = self.branch = 0
        self.states: States | None = None
        self.media: MediaTree | None = None

    @property
    def unread(self) -> int:
        """The tokens that a pass over prompts has still to read."""
        return len(self.token_ids) - 1 - self.computed

    @property
    def shift(self) -> int:
        return self.media.shift if self.media else 0

    @property
    def most_pages(self) -> int:
        request = self.generation.request
        return pages_for(len(request.prompt.token_ids) + request.max_new_tokens)

    def chunk(self, tokens: int) -> Chunk:
        return Chunk(
            self.token_ids[self.computed : self.computed + tokens], self.computed, self.table, self.shift
        )


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Scheduler:
    """Sequences wait, are read, and decode, in the order in which they came.

    When the pages run out, the latest goes back to waiting, and is read again later.
    """

    def __init__(self, runner: ModelRunner, limits: Limits) -> None:
        self._runner, self.limits, self._stateful = runner, limits, bool(runner.state_bytes)
        self.waiting, self.reading, self.decoding = deque[Sequence](), list[Sequence](), list[Sequence]()
        self._running: list[Sequence] = []  # those that read or decode, in the order of their arrival
        self.pages = PrefixCache()
        self.forget()

    def forget(self) -> None:
        """Send every sequence back to waiting, and drop all that was computed."""
        for sequence in reversed(self._running):
            sequence.pages, sequence.table, sequence.states = [], array("i"), None
            self.waiting.appendleft(sequence)
        self._running, self.reading, self.decoding = [], [], []
        self.pages, self._root = PrefixCache(len(self._runner.cache.memory)), Page()
        self._snapshots, self.media = Snapshots(self.limits.snapshots), MediaPrompts()

    def admit(self, room: int) -> Iterator[Sequence]:
        """Start the next sequences, while there are rows and pages, up to a pass of `room` tokens."""
        later, unread = list[Sequence](), sum(one.unread for one in self.reading)
        room = 1 if self._stateful else room
        while self.waiting and len(self._running) + len(later) < self.limits.rows and unread < room:
            sequence = self.waiting.popleft()
            if sequence.generation.ended or not self._find_tree(sequence):
                continue
            pages, length, states = self._match(sequence)
            if self._follows_a_reader(sequence, length):
                later.append(sequence)
            elif self._start(sequence, pages, length, states):
                unread += max(sequence.unread, 0)
                yield sequence
            else:
                later.append(sequence)
                break
        self.waiting.extendleft(reversed(later))

    def next_chunks(self, room: int) -> list[tuple[Sequence, int]]:
        """Return the sequences of the next pass over prompts, and how many tokens each reads."""
        chunks = []
        for sequence in self.reading:
            tokens = min(room, sequence.unread) if self.limits.chunks else sequence.unread
            if tokens > 0 and self._stateful:
                before_branch = sequence.branch - sequence.computed
                return [(sequence, min(tokens, before_branch) if before_branch > 0 else tokens)]
            if tokens > 0:
                chunks.append((sequence, tokens))
                room -= tokens
        return chunks

    def has_read(self, sequence: Sequence, tokens: int, states: States | None = None) -> None:
        """Note that a pass over prompts has computed so many more tokens."""
        self.has_computed(sequence, tokens)
        self._publish_last_page(sequence)
        sequence.states = states
        if states and (sequence.unread <= 0 or sequence.computed == sequence.branch):
            self._snapshots.save(sequence.root, sequence.token_ids[: sequence.computed], states)

    def has_computed(self, sequence: Sequence, tokens: int) -> None:
        before, sequence.computed = sequence.computed, sequence.computed + tokens
        for at in range(before // PAGE, sequence.computed // PAGE):
            self._publish(sequence, at, (at + 1) * PAGE)

    def start_decoding(self) -> list[Sequence]:
        """Return the sequences that have been read, and now have a row."""
        ready = [one for one in self.reading if not one.unread]
        self.reading = [one for one in self.reading if one.unread]
        self.decoding += ready
        return ready

    def make_room_to_decode(self) -> None:
        """Give each row a page for its next token."""
        for sequence in [one for one in self.decoding if one.computed == PAGE * len(one.pages)]:
            while not self.pages.available and sequence.pages and len(self._running) > 1:
                self.remove(latest := self._running[-1])
                self.waiting.appendleft(latest)
            if sequence.pages:
                self._add_pages(sequence, 1)

    def remove_ended(self) -> None:
        for sequence in [one for one in self._running if one.generation.ended]:
            self.remove(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence off, and leave what it has computed to those that begin like it."""
        self._running.remove(sequence)
        if sequence in self.reading:
            self.reading.remove(sequence)
        else:
            rows, row, last = self._runner.rows, self.decoding.index(sequence), len(self.decoding) - 1
            if self._stateful:
                seen = sequence.token_ids[: sequence.computed]
                self._snapshots.save(sequence.root, seen, rows.rows(row, row + 1))
            if row < last:
                rows.write(row, rows.rows(last, last + 1))
            self.decoding[row] = self.decoding[last]
            self.decoding.pop()
        self._publish_last_page(sequence)
        self.pages.release(sequence.pages)
        sequence.pages, sequence.table, sequence.states = [], array("i"), None

    def grow(self, pages: int) -> None:
        if pages > self.pages.size:
            self._runner.cache.resize(pages, self.pages.touched if self.pages.size else 0)
            self.pages.size = pages

    def pages_wanted(self) -> int:
        """Return the pages that the sequences which could run at once might take."""
        some = [*self._running, *(one for _, one in zip(range(self.limits.rows), self.waiting, strict=False))]
        return 1 + sum(one.most_pages for one in some[: self.limits.rows])

    def _find_tree(self, sequence: Sequence) -> bool:
        prompt = sequence.generation.request.prompt
        try:
            sequence.media = self.media.tree_of(prompt) if prompt.inputs else None
        except Exception as error:  # An image that cannot be read must not cost the others their answers.
            sequence.generation.fail(error)
            return False
        sequence.root = sequence.media.root if sequence.media else self._root
        return True

    def _match(self, sequence: Sequence) -> tuple[list[Page], int, States | None]:
        """Return the cached start of a sequence: its pages, its length, and the states after it."""
        ids, least = sequence.token_ids, len(sequence.media.token_ids) if sequence.media else 0
        # A prompt with images is read whole, and its tree has the logits after it.
        pages, length = longest_match(sequence.root, ids, max(len(ids) - 1, least))
        states, sequence.branch = None, 0
        if self._stateful:
            shared = length
            # Without chunks, only a snapshot from which a step can go on is of use.
            least = max(least, 1 if self.limits.chunks else len(ids) - 1)
            length, states = self._snapshots.longest(sequence.root, ids[:length], least)
            if self.limits.chunks and shared - length >= _SNAPSHOT_PAYS_FROM and not sequence.media:
                sequence.branch = shared
        length = length if length >= least else 0
        return pages[: pages_for(length)], length, states

    def _follows_a_reader(self, sequence: Sequence, matched: int) -> bool:
        """Return whether a sequence that is being read will soon have more of this one's tokens."""
        wanted = sequence.token_ids[: min(matched + PAGE, len(sequence.token_ids) - 1)]
        readers = (one for one in self.reading if one.root is sequence.root and one.unread >= 0)
        return len(wanted) > matched and any(
            one.computed < len(wanted) < len(one.token_ids) and one.token_ids[: len(wanted)] == wanted
            for one in readers
        )

    def _start(self, sequence: Sequence, pages: list[Page], length: int, states: States | None) -> bool:
        whole, total = pages[: length // PAGE], pages_for(len(sequence.token_ids) + 1)
        idle = sum(not page.users for page in whole)
        # A spare page for each of the others lets all go on for a while.
        if self._running and self.pages.available < total - len(whole) + idle + len(self._running):
            return False
        self.pages.use(whole)
        sequence.pages, sequence.table = whole, array("i", [page.index for page in whole])
        self._add_pages(sequence, min(1, total - len(whole)))
        # Others may write behind the tokens of a page that is not full. Its eviction leaves it as it was.
        if length % PAGE:
            self._runner.cache.copy(pages[-1].index, sequence.table[-1])
        self._add_pages(sequence, total - len(sequence.pages))
        sequence.computed, sequence.states = length, states
        if not sequence.generation.token_ids:
            sequence.generation.cached_tokens = length
        self._running.append(sequence)
        self.reading.append(sequence)
        return True

    def _add_pages(self, sequence: Sequence, count: int) -> None:
        if self.pages.available < count:
            self.grow(min(2 * (self.pages.size + count), self.pages.size + sequence.most_pages))
        for page in [self.pages.take() for _ in range(count)]:
            sequence.pages.append(page)
            sequence.table.append(page.index)

    def _publish_last_page(self, sequence: Sequence) -> None:
        if sequence.computed % PAGE:
            self._publish(sequence, sequence.computed // PAGE, sequence.computed)

    def _publish(self, sequence: Sequence, at: int, end: int) -> None:
        parent, tokens = sequence.pages[at - 1] if at else sequence.root, sequence.token_ids[at * PAGE : end]
        sequence.pages[at] = page = self.pages.publish(sequence.pages[at], parent, tuple(tokens))
        sequence.table[at] = page.index
