"""`too_long=shorten`: a prompt and its answer share the limit, in LLaMA-Factory's proportions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hp_data.schema import Sample


def shortened(sides: Sequence[Sample], limit: int) -> list[Sample]:
    """Return a sample, or the two of a pair, within the limit. A pair's prompts stay equal.

    Turns are kept whole while they fit. Of the first that does not, the answer loses its end, and the prompt
    its middle, so that the template's opening of the answer stays.
    """
    if max(map(len, sides)) <= limit:
        return list(sides)
    targets = np.flatnonzero(max(sides, key=len).weights)
    starts = targets[np.diff(targets, prepend=-2) > 1]
    ends = targets[np.diff(targets, append=-1) != 1] + 1
    if len(sides) > 1:  # Their turns differ, so all that follows the prompt is one answer.
        starts, ends = starts[:1], ends[-1:]
    whole = int(np.searchsorted(ends, limit, side="right"))
    done = int(ends[whole - 1]) if whole else 0
    if whole == len(ends) or limit - done < 2:
        return [side.head(done) for side in sides]
    start = int(starts[whole])
    prompt, answer = _shares(start - done, int(ends[whole]) - start, limit - done)
    kept = np.r_[: done + prompt // 2, start - (prompt - prompt // 2) : start + answer]
    return [
        replace(side, input_ids=side.input_ids[at], weights=side.weights[at])
        for side, at in ((side, kept[kept < len(side)]) for side in sides)
    ]


def _shares(prompt: int, answer: int, room: int) -> tuple[int, int]:
    """Return the tokens that each keeps. One that needs under half of the room stays whole."""
    if 2 * answer >= room:
        answer = room - prompt if 2 * prompt < room else max(1, room * answer // (prompt + answer))
    return room - answer, answer
