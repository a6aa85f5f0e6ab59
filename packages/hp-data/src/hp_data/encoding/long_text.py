"""Tokenizes a very long text in windows, since a tokenizer takes some 200 bytes for each character."""

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from hp_data.errors import RecordError

LONG = 1 << 20  # characters, up to which a text is tokenized whole
_WINDOW, _OVERLAP = 1 << 18, 1 << 12


def tokenize_in_windows(text: str, tokenizer: PreTrainedTokenizerBase) -> NDArray[np.int32]:
    """Return a row for each token: its id, its start and its end. The tokenizer must be a fast one.

    Windows overlap, and are joined in the middle of the overlap, where both must give the same tokens.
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


def with_special_tokens(ids: list[int], tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the ids between the tokens that the tokenizer puts around any text, such as BOS."""
    marked = tokenizer("a", return_special_tokens_mask=True)
    mask, around = marked["special_tokens_mask"], marked["input_ids"]
    return [*around[: mask.index(0)], *ids, *around[len(mask) - mask[::-1].index(0) :]]
