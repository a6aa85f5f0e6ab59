"""Helpers for the wording of messages."""

import re


def counted(count: int, noun: str, rest: str = "") -> str:
    """Return a phrase such as "2 records were cut". In `rest`, `[was|were]` gives singular and plural."""
    words = f"{count:,} {noun}[|s] {rest}".rstrip()
    return re.sub(r"\[(\w*)\|(\w*)\]", r"\1" if count == 1 else r"\2", words)


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or its type if it has none."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
