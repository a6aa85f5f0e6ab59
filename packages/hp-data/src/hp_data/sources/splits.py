"""Tells training data from held-out data by the names of files, folders and keys."""

import re
from collections.abc import Sequence

_WORD = "(?<![a-z])(?:{})(?![a-z])"
_SET = "(?:set|data|split)"
# The plain names are tried first, so that `training_data/test.jsonl` is held out.
_SPLITS = (
    (True, re.compile(_WORD.format("train"))),
    (False, re.compile(_WORD.format("test|validation|valid|val|dev|eval"))),
    (False, re.compile(_WORD.format(f"(?:test|testing|validation|valid|val|dev|eval){_SET}") + "[^/]*$")),
    (False, re.compile(_WORD.format("testing|evaluation|validate|h[eo]ld[-_ ]?out") + "[^/]*$")),
    (True, re.compile(_WORD.format(f"training|train(?:ing)?{_SET}") + "[^/]*$")),
    (False, re.compile(_WORD.format(f"testing|evaluation|h[eo]ld[-_ ]?out|test{_SET}"))),
    (True, re.compile(_WORD.format(f"training|train(?:ing)?{_SET}"))),
)
_ONLY_HELD_OUT = re.compile(r"(^|/)(test|testing|validation|valid|val|eval|h[eo]ld_?out)([-_\d]|of)*([./]|$)")


def is_training(name: str) -> bool | None:
    """Return whether a name says training rather than held out, or None if it names no split."""
    return next((training for training, pattern in _SPLITS if pattern.search(name.lower())), None)


def of_split(names: Sequence[str], *, evaluation: bool) -> list[bool]:
    """Return for each name whether it is read. All are, unless the names show two splits."""
    splits = [is_training(name) for name in names]
    if True not in splits:
        # With no `train` beside it, `dev_tools` is a topic, and only a bare `test` is a split.
        splits = [False if _ONLY_HELD_OUT.search(name.lower()) else None for name in names]
    if False not in splits or all(split is False for split in splits):
        return [True] * len(names)
    return [(split is False) == evaluation for split in splits]
