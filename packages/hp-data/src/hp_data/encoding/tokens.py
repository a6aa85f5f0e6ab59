"""Tokenizes rendered text, and finds the tokens of its spans."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from hp_data.encoding.expansion import Ranges
from hp_data.errors import RecordError
from hp_data.templates.spans import Rendering, Span

# Many tokenizers put a space before a text. This character, which merges with nothing, takes it instead.
_LEAD = "\U0010fffd"
_LONG = 1 << 20  # characters, up to which a text is tokenized whole
_WINDOW, _OVERLAP = 1 << 18, 1 << 12


class TextTokenizer:
    """Tokenizes text with one tokenizer. With `exact_prompts`, no token spans the end of a served prompt."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, *, exact_prompts: bool) -> None:
        self._tokenizer, self._exact_prompts = tokenizer, exact_prompts
        self._added = set(tokenizer.added_tokens_decoder)

    def plain(self, text: str) -> list[int]:
        """Return the tokens of plain text, with those that the tokenizer puts around it."""
        return self._tokenize(text, add_special_tokens=True)[0]

    def as_text(self, token: str) -> list[int]:
        """Tokenize a special token's text as ordinary text."""
        ids: list[int] = self._tokenizer.encode(token, add_special_tokens=False, split_special_tokens=True)
        if len(ids) > 1:
            return ids
        return [
            i
            for part in (token[:1], token[1:])
            for i in self._tokenizer.encode(part, add_special_tokens=False)
        ]

    def locate(self, rendering: Rendering) -> tuple[list[int], Ranges]:
        """Return the tokens, and each span's range of them. A token partly in a span belongs to it.

        If such a token takes the end of the prompt, that is noted in the rendering's `off_prompt`.
        """
        text, cuts = rendering.text + rendering.closing, rendering.quoted
        if (tokens := self._in_pieces(text, cuts)) is None:
            raise RecordError(
                "a message holds a turn marker, which this tokenizer cannot read as plain text.\nRemove it."
            )
        ids, offsets = tokens
        if offsets is None:

            def before(character: int) -> int:
                prefix = self._in_pieces(text[:character], cuts[: bisect_left(cuts, character)])
                return len(os.path.commonprefix([prefix[0] if prefix else [], ids]))

            return ids, [(before(span.start), before(span.end)) for span in rendering.spans]
        merged = {s.start: at for s in rendering.spans if (at := self._merge(text, ids, offsets, s)) >= 0}
        if merged and self._exact_prompts and (tokens := self._in_pieces(text, sorted({*cuts, *merged}))):
            ids, offsets = tokens
        elif merged:
            end, start = next(iter(merged.items()))
            rendering.off_prompt = rendering.off_prompt or (text[:end], text[:start])
        return ids, [self._range(text, ids, offsets, span) for span in rendering.spans]

    def _merge(self, text: str, ids: list[int], offsets: Any, span: Span) -> int:
        """Return where the token starts that holds both the end of a prompt and its answer's start, or -1."""
        first = bisect_right(offsets, span.start, key=itemgetter(1))
        start = int(offsets[first][0])
        # Some tokenizers leave a token's first space out of its offsets.
        start -= int(text[start - 1 : start] == " " and first > 0 and offsets[first - 1][1] < start)
        return start if start < span.start and ids[first] not in self._added and span.turn >= 0 else -1

    def _range(self, text: str, ids: list[int], offsets: Any, span: Span) -> tuple[int, int]:
        first = bisect_right(offsets, span.start, key=itemgetter(1))
        start, end = offsets[first]
        # A header token may swallow the spaces after it.
        first += bool(
            start < span.start
            and ids[first] in self._added
            and text[span.start : end].isspace()
            and not text[start:end].isspace()
        )
        return first, bisect_left(offsets, span.end, key=itemgetter(0))

    def _in_pieces(self, text: str, cuts: Sequence[int]) -> tuple[list[int], Any] | None:
        """Tokenize a text so that a token ends at each of `cuts`, or return None if that cannot be done."""
        if not cuts:
            return self._tokenize(text, add_special_tokens=False)
        lead = self._tokenize(_LEAD, add_special_tokens=False)[0]
        ids, offsets = self._tokenize(text[: cuts[0]], add_special_tokens=False)
        offsets = offsets if offsets is None else list(offsets)
        for start, end in pairwise([*cuts, len(text)]):
            more, places = self._tokenize(_LEAD + text[start:end], add_special_tokens=False)
            if more[: len(lead)] != lead or len(more) == len(lead):
                return None
            ids += more[len(lead) :]
            if offsets is not None:
                # A token of spaces may have empty offsets, which would put it before the cut.
                offsets += [(start + a - 1, start + max(b - 1, 1)) for a, b in places[len(lead) :]]
        return ids, offsets

    def _tokenize(self, text: str, *, add_special_tokens: bool) -> tuple[list[int], Any]:
        """Return the ids. Without special tokens, a fast tokenizer also gives each one's start and end."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RecordError(
                f"the text after {text[max(0, error.start - 20) : error.start]!r} is not valid Unicode: "
                "the file is not UTF-8, or a character was cut in half.\nSave the file as UTF-8."
            ) from None
        if len(text) > _LONG and self._tokenizer.is_fast:
            tokens = _tokenize_in_windows(text, self._tokenizer)
            ids = tokens[:, 0].tolist()
            return (
                (_with_special_tokens(ids, self._tokenizer), None)
                if add_special_tokens
                else (ids, tokens[:, 1:])
            )
        encoding = self._tokenizer(
            text, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False
        )
        has_offsets = encoding.encodings and not add_special_tokens
        return encoding["input_ids"], encoding.encodings[0].offsets if has_offsets else None


def _tokenize_in_windows(text: str, tokenizer: PreTrainedTokenizerBase) -> NDArray[np.int32]:
    """Return a row for each token: its id, its start and its end. The tokenizer must be a fast one.

    A tokenizer takes some 200 bytes for each character, so a long text goes through it in windows. They
    overlap, and are joined in the middle of the overlap, where both must give the same tokens.
    """

    def window(start: int) -> NDArray[np.int32]:
        found = tokenizer(text[start : start + _WINDOW], add_special_tokens=False, verbose=False).encodings[0]
        return np.column_stack([found.ids, np.reshape(found.offsets, (-1, 2)) + start]).astype(np.int32)

    pieces, start, tokens = [], 0, window(0)
    while (end := start + _WINDOW) < len(text):
        # Starting on a token's edge keeps a run of one character in step.
        edges = tokens[tokens[:, 1] >= end - _OVERLAP, 1]
        start = int(edges[0]) if len(edges) else end - _OVERLAP
        low, high, following = end - _OVERLAP * 3 // 4, end - _OVERLAP // 4, window(start)
        ours, theirs = (rows[(rows[:, 1] >= low) & (rows[:, 1] < high)] for rows in (tokens, following))
        if not len(ours) or not np.array_equal(ours, theirs):
            raise RecordError(
                f"the text has {len(text):,} characters, and no break between words near character {low:,}.\n"
                "Split it into several records."
            )
        pieces.append(tokens[tokens[:, 1] < low])
        tokens = following[following[:, 1] >= low]
    return np.concatenate([*pieces, tokens])


def _with_special_tokens(ids: list[int], tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the ids between the tokens that the tokenizer puts around any text, such as BOS."""
    marked = tokenizer("a", return_special_tokens_mask=True)
    mask, around = marked["special_tokens_mask"], marked["input_ids"]
    return [*around[: mask.index(0)], *ids, *around[len(mask) - mask[::-1].index(0) :]]
