"""Words for messages, and printing them safely."""

import re
import sys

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


def labelled(label: str, text: str) -> str:
    """Return a message with its label in front, its further lines indented, printable and without secrets."""
    return f"{label}: " + printable(without_secrets(text)).replace("\n", "\n" + " " * (len(label) + 2))


def without_secrets(text: str) -> str:
    """Remove passwords, tokens and signatures from the URLs in a text. hp's own queries hold none."""
    text = re.sub(r"(?<=://)[^/\s'\"]*@", "", text)
    return re.sub(r"(\b(?!iceberg:|hf:|file:)[a-z][a-z0-9]*://[^\s?'\"]+)\?[^\s'\"]*=[^\s'\"]*", r"\1", text)


def say(text: str, end: str = "\n") -> None:
    """Print text that holds names or answers, whose control characters must not reach the terminal."""
    write(printable(text), end)


def write(text: str, end: str = "\n") -> None:
    """Print text, with escapes for the characters that an ASCII or Windows console has no code for."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)


def note(text: str) -> None:
    """Print something that the user may want to act on. It goes to stderr, which keeps `--json` clean."""
    print(labelled("note", text), file=sys.stderr, flush=True)
