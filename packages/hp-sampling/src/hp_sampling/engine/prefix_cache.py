"""Which tokens each page holds. Pages form trees, so that sequences that begin alike share them."""

import bisect
from collections import OrderedDict
from collections.abc import Sequence

from hp_kernels import PAGE

Tokens = tuple[int, ...]


class Page:
    """A page of the cache, or with the index 0 a tree's root. Its computed tokens never change.

    Attributes:
        tokens: Those that others may read. While it is not full, its one user may write behind them.
    """

    __slots__ = ("children", "index", "order", "parent", "tokens", "users")

    def __init__(self, index: int = 0) -> None:
        self.index, self.users = index, 1
        self.tokens: Tokens = ()
        self.parent: Page | None = None
        self.children: dict[Tokens, Page] = {}
        self.order: list[Tokens] = []  # the children's tokens, sorted

    def link(self, parent: "Page", tokens: Tokens) -> None:
        self.parent, self.tokens, parent.children[tokens] = parent, tokens, self
        bisect.insort(parent.order, tokens)

    def unlink(self) -> None:
        if self.parent:
            del self.parent.children[self.tokens]
            del self.parent.order[bisect.bisect_left(self.parent.order, self.tokens)]
            self.parent = None


class PrefixCache:
    """Hands out pages. One that nobody uses keeps its tokens, until it is the oldest and one is needed.

    Page 0 is never handed out, so that rows that only fill a batch may write to it.
    """

    def __init__(self, size: int = 0) -> None:
        self.size, self.touched = size, 1
        self._free: list[int] = []
        self._idle = OrderedDict[Page, None]()

    @property
    def available(self) -> int:
        return max(self.size - self.touched, 0) + len(self._free) + len(self._idle)

    def take(self) -> Page:
        if self._free:
            return Page(self._free.pop())
        if self.touched < self.size:
            self.touched += 1
            return Page(self.touched - 1)
        oldest, _ = self._idle.popitem(last=False)
        oldest.unlink()
        return Page(oldest.index)

    def use(self, pages: Sequence[Page]) -> None:
        for page in pages:
            page.users += 1
            self._idle.pop(page, None)

    def release(self, pages: Sequence[Page]) -> None:
        """Give up a sequence's pages. The last go first, so that a page is evicted before its parent."""
        for page in reversed(pages):
            page.users -= 1
            if not page.users and page.parent:
                self._idle[page] = None
            elif not page.users:
                self._free.append(page.index)

    def publish(self, page: Page, parent: Page, tokens: Tokens) -> Page:
        """Let others read a page's computed tokens, and return the page to go on with.

        That is another if this one is full, and repeats it.
        """
        page.unlink()
        if (twin := parent.children.get(tokens)) is None:
            page.link(parent, tokens)
        elif len(tokens) == PAGE:
            self.use([twin])
            self.release([page])
            return twin
        return page


def longest_match(root: Page, token_ids: Sequence[int], limit: int) -> tuple[list[Page], int]:
    """Return the pages that hold the most of the first `limit` tokens, and how many those are."""
    pages, page = list[Page](), root
    for start in range(0, limit, PAGE):
        tokens = tuple(token_ids[start : min(start + PAGE, limit)])
        if len(tokens) == PAGE and tokens in page.children:
            pages.append(page := page.children[tokens])
            continue
        # Among sorted tuples, a neighbour shares the longest prefix.
        at = bisect.bisect(page.order, tokens)
        neighbours = page.order[max(at - 1, 0) : at + 1]
        count, nearest = max(((_common(tokens, other), other) for other in neighbours), default=(0, ()))
        return [*pages, page.children[nearest]] if count else pages, start + count
    return pages, len(pages) * PAGE


def _common(a: Tokens, b: Tokens) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
