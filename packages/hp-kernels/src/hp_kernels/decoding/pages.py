"""What describes a paged cache and a layer's attention to it, and that attention in plain torch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

PAGE = 16  # the tokens in a page


class Pages(NamedTuple):
    """One layer's cache. Each page is contiguous, and pages lie at any even distance.

    A key's numbers lie across the page, so that its tokens' scores are one vector.
    """

    keys: Tensor  # [pages, heads, width, PAGE]
    values: Tensor  # [pages, heads, PAGE, value width]

    def write(self, pages: Tensor, slots: Tensor, key: Tensor, value: Tensor) -> None:
        """Store `key` and `value` [tokens, heads, width] in these `slots` [tokens] of these `pages`."""
        self.keys[pages, :, :, slots] = key
        self.values[pages, :, slots] = value

    def read(self, pages: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and values in `pages` [..., n], as [..., n * PAGE, heads, width]."""
        keys, values = self.keys[pages].movedim(-1, -3), self.values[pages].transpose(-2, -3)
        return keys.flatten(-4, -3), values.flatten(-4, -3)


class PageTable(NamedTuple):
    """Where each row's tokens are. The tensors are int32, and on the cache's device."""

    positions: Tensor  # [rows]: the new token's, which is the number of tokens before it
    starts: Tensor  # [rows]: where each row's pages begin in `pages`
    pages: Tensor  # all rows' pages, end to end
    longest: int | None  # the most pages of a row, or None in a step that is to be replayed


class Scoring(NamedTuple):
    """How a layer turns queries and keys into weights."""

    scale: float
    window: int | None = None  # Keys so many positions back or more are hidden.
    chunked: bool = False  # The window does not slide, but starts anew at each multiple of its size.
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: scores that join the softmax with no value

    def first(self, position: int) -> int:
        """Return the first position that this one attends to."""
        if self.window is None:
            return 0
        return position - position % self.window if self.chunked else max(position - self.window + 1, 0)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
        """Attend from `query` [batch, heads, n, width] to the keys that are `visible` [batch, 1, n, keys]."""
        # The heads that share keys are folded into the queries, so that no key is repeated.
        folded = query.reshape(*key.shape[:2], -1, query.shape[3])
        if self.softcap is None and self.sinks is None:
            mask = visible if query.shape[2] == 1 else visible.repeat(1, 1, query.shape[1] // key.shape[1], 1)
            out = F.scaled_dot_product_attention(folded, key, value, mask, scale=self.scale)
            return out.reshape(*query.shape[:3], -1)
        scores = (folded.float() @ key.float().mT).view(*query.shape[:3], -1) * self.scale
        if self.softcap is not None:
            scores = (scores / self.softcap).tanh() * self.softcap
        scores = scores.masked_fill(~visible, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if self.sinks is not None:
            total = total.logaddexp(self.sinks.float()[:, None, None])
        weights: Tensor = (scores - total).exp().view(*folded.shape[:3], -1)
        return (weights @ value.float()).view(*query.shape[:3], -1).to(query.dtype)


def attend_in_torch(
    query: Tensor, key: Tensor, value: Tensor, cache: Pages, table: PageTable, scoring: Scoring
) -> Tensor:
    """Do what `paged_attention` does, by gathering each row's pages up to the longest row's."""
    if table.longest is None:
        raise NotImplementedError(f"no attention kernel reads pages of {query.dtype} on {query.device.type}")
    positions, starts = table.positions.long()[:, None], table.starts.long()[:, None]
    seen = torch.arange(table.longest * PAGE, device=query.device)
    pages = table.pages[starts + seen[: table.longest].minimum(positions // PAGE)].long()
    cache.write(pages[:, -1], positions[:, 0] % PAGE, key, value)
    visible = seen <= positions
    if window := scoring.window:
        visible &= seen // window == positions // window if scoring.chunked else seen > positions - window
    keys, values = cache.read(pages)
    for one in (keys, values):
        one.masked_fill_(~visible[:, :, None, None], 0)  # An unused slot may hold NaN.
    by_head = keys.transpose(1, 2), values.transpose(1, 2)
    return scoring.attend(query[:, :, None], *by_head, visible[:, None, None])[:, :, 0]
