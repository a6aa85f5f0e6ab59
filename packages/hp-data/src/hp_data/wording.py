"""Helpers for the wording of messages."""

import re

# C0 and C1 controls but tab and newline, the marks that reorder text, and surrogates, which are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Return text that is safe to show on a terminal, with each control character as its Python escape.

    Tabs and newlines stay. Escaping twice changes nothing more.
    """
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def counted(count: int, noun: str, rest: str = "") -> str:
    """Return a phrase such as "2 records were cut". In `rest`, `[was|were]` gives singular and plural."""
    words = f"{count:,} {noun}[|s] {rest}".rstrip()
    return re.sub(r"\[(\w*)\|(\w*)\]", r"\1" if count == 1 else r"\2", words)


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or its type if it has none."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
