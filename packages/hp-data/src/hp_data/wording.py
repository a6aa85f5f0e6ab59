"""Counts and errors in sentences."""

import re


def counted(count: int, noun: str, rest: str = "") -> str:
    """The count, its noun and the rest, in which `[was|were]` gives a word's two forms."""
    words = f"{count:,} {noun}[|s] {rest}".rstrip()
    return re.sub(r"\[(\w*)\|(\w*)\]", r"\1" if count == 1 else r"\2", words)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
