"""Turns the text that a template puts around a probe's marks into patterns."""

import re

# No filter of a template changes these marks.
REASONING, ANSWER, NAME, KEY, OTHER_KEY, VALUE = (f"hp7{word}x3qz" for word in "ranklv")

_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_ ]{3,}\]|◁[^◁▷]+▷")
_PIECE = re.compile(rf"{_TAG.pattern}|\w+|\S")


def tags_in(markup: str) -> list[str]:
    return _TAG.findall(markup)


def pattern_of(markup: str) -> str:
    """Return a regex for the markup and the white space before it. Spacing and numbers may differ."""
    pieces = (
        r"[\w.-]+" if piece.isdigit() or piece == NAME else re.escape(piece)
        for piece in _PIECE.findall(markup)
    )
    return "".join(rf"\s*+{piece}" for piece in pieces)


def finder_of(markup: str) -> re.Pattern[str]:
    """Return a pattern to search for the markup. Starting at white space would make a search quadratic."""
    return re.compile(pattern_of(markup).removeprefix(r"\s*+"))


def without_start(text: str, markup: str) -> str:
    found = re.match(pattern_of(markup), text) if markup.strip() else None
    return text[found.end() :].lstrip() if found else text


def without_end(text: str, markup: str) -> str:
    end = markup.strip()
    return text.rstrip().removesuffix(end).rstrip() if end and text.rstrip().endswith(end) else text
