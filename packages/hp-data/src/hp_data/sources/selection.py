"""The subset, split, slice and sample that end an address, as in `?subset=main&split=train[:20%]`."""

import re
import shlex
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from hp_data.errors import DataError

DEFAULT_SUBSET = "default"
_QUERY = re.compile(r"(.*?)\?(\w+=[^/]*)")
_SPLIT = re.compile(r"([\w.-]+)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")
_SAMPLE = re.compile(r"[1-9]\d{0,17}|\d{1,9}(\.\d+)?%")
_MAX_REPEATS = 1000


class Selection(NamedTuple):
    """What is read of a data set. The slice's ends are as they were written: `100`, `-5`, `20%` or empty."""

    subset: str | None = None
    split: str | None = None
    start: str = ""
    stop: str = ""
    sample: str = ""  # `500`, `12.5%` or empty

    @property
    def chooses_files(self) -> bool:
        return bool(self.subset or self.split)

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
        return [whole + bool(place < rest) for place in np.random.RandomState(0).permutation(total)]

    def rows(self, count: Callable[[], int]) -> slice:
        """Return the slice in rows. `count` is called only for a share, or a place from the end."""
        ends = (self.start, self.stop)
        if all(end.isdecimal() or not end for end in ends):
            return slice(int(self.start or 0), int(self.stop) if self.stop else None)
        total = count()
        places = (
            round(int(e[:-1]) * total / 100) if e.endswith("%") else int(e) if e else None for e in ends
        )
        return slice(*slice(*places).indices(total)[:2])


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
    name = split[1] if "split" in given else None
    return found[1], Selection(
        given.get("subset"), name, split[2] or "", split[3] or "", given.get("sample", "")
    )
