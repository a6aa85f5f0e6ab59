"""Selects a part of a data set: by the end of its address, as in `?subset=main&split=train[:20%]`, and by
the names of files, folders and keys, which tell training data from held-out data.
"""

import re
import shlex
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from hp_data.errors import DataError

DEFAULT_SUBSET = "default"
_QUERY = re.compile(r"(.*?)\?(\w+=[^/]*)")
_SPLIT = re.compile(r"([\w.-]+)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")
_SAMPLE = re.compile(r"[1-9]\d{0,17}|\d{1,9}(\.\d+)?%")
_MAX_REPEATS = 1000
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


class Selection(NamedTuple):
    """What is read of a data set. The slice's ends are as they were written: `100`, `-5`, `20%` or empty."""

    subset: str | None = None
    split: str | None = None
    start: str = ""
    stop: str = ""
    sample: str = ""  # `500`, `12.5%` or empty

    def draws(self, name: str, total: int) -> list[int]:
        """Return how often `sample` takes each of so many rows. The draw depends on nothing else."""
        is_share = self.sample.endswith("%")
        wanted = int(total * Fraction(self.sample[:-1]) / 100) if is_share else int(self.sample)
        if total and not 0 < wanted <= _MAX_REPEATS * total:
            raise DataError(
                f"{name}: sample={self.sample} would draw {wanted:,} of {total:,} records.\n"
                f"Draw from 1 to {_MAX_REPEATS * total:,}."
            )
        whole, rest = divmod(wanted, total or 1)
        # Unlike numpy's newer generators, this one never changes its numbers.
        return [whole + 1 if place < rest else whole for place in np.random.RandomState(0).permutation(total)]

    def rows(self, count: Callable[[], int]) -> slice:
        """Return the slice in rows. `count` is called only for a share, or a place from the end."""
        ends = (self.start, self.stop)
        if all(end.isdecimal() or not end for end in ends):
            return slice(int(self.start or 0), int(self.stop) if self.stop else None)
        total = count()
        places = (round(int(e[:-1]) * total / 100) if "%" in e else int(e) if e else None for e in ends)
        return slice(*slice(*places).indices(total)[:2])


class FileRequest(NamedTuple):
    """What decides which of a folder's files are read."""

    evaluation: bool  # whether the held-out split is the one to read
    selection: Selection | None  # None if the address has no query
    old_rules: bool  # as in `DataConfig`

    @property
    def chooses_files(self) -> bool:
        """Whether the address names a subset or a split."""
        return bool(self.selection and (self.selection.subset or self.selection.split))


def split_address(address: str) -> tuple[str, Selection | None]:
    """Return an address of the Hub or of this machine without its query, and what that selects."""
    if not (found := _QUERY.fullmatch(address)):
        return address, None
    pairs = [part.partition("=")[::2] for part in found[2].split("&")]
    given = dict(pairs)
    split = _SPLIT.fullmatch(given.get("split", "train"))
    are_known = len(given) == len(pairs) and given.keys() <= {"subset", "split", "sample"}
    if not (split and are_known and all(given.values()) and _SAMPLE.fullmatch(given.get("sample", "1"))):
        raise DataError(
            f"{address}: hp does not understand ?{found[2]}.\n"
            f"Write {shlex.quote(found[1] + '?subset=NAME&split=NAME')}, or either alone. A split may end "
            "on a slice, as train[:1000] or train[10%:] do, and sample=500 or sample=20% draws records at "
            "random. To join splits, list each as a source."
        )
    name, start, stop = split.groups("")
    selection = Selection(given.get("subset"), name if "split" in given else None, start, stop)
    return found[1], selection._replace(sample=given.get("sample", ""))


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
