"""Filler text for benchmarks that are given no data."""

import random
from collections.abc import Iterable

_TEXT = """the of and to in is that for it as with was on be by at this have from or one had not but what all
were when we there can an your which their said if do will each about how up out them then she many some so
these would other into has more her two like him see time could no make than first been its who now people my
made over did down only way find use may water long little very after words called just where most know"""
_WORDS = _TEXT.split()


def sentences(rng: random.Random, words: int) -> str:
    picked = rng.choices(_WORDS, k=words)
    return " ".join(" ".join(picked[at : at + 12]).capitalize() + "." for at in range(0, words, 12))


def turns(rng: random.Random, speakers: Iterable[tuple[str, int, int]]) -> list[dict[str, str]]:
    """Return a turn for each role, with between its fewest and its most words."""
    return [{"role": role, "content": sentences(rng, rng.randint(*words))} for role, *words in speakers]
