"""Helpers for the wording of messages."""

import json
import re
import shlex
from collections.abc import Iterable

_NAMES_SHOWN, _NAME_LENGTH = 12, 100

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


def listed(names: Iterable[str]) -> str:
    """Return names for one line of a message: the first dozen, each cut short, and a count of the rest."""
    names = list(names)
    shown = ", ".join(one_line(name[:_NAME_LENGTH]) for name in names[:_NAMES_SHOWN]) or "(none)"
    return shown + (f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else "")


def one_line(name: str) -> str:
    """Return a file's or a column's name as it is shown, where a newline must not start a line."""
    return printable(name).replace("\n", "\\n")


def setting(key: str, value: str | list[str]) -> str:
    """Return `data.KEY=VALUE` as it is typed in a shell. On the command line, a value is YAML."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    # Column names that YAML would read as something else, such as `no` or `0`, need its quotes in a list.
    plain = isinstance(value, str) and not re.search(r"""^(["'\[]|null$|~$)|[\x00-\x1f]|: """, value)
    if key == "ignore_columns" and not re.fullmatch(
        r"(?!(true|false|yes|no|on|off)$)[^\W\d][\w.]*", str(value), re.I
    ):
        plain = False
    text = str(value) if plain else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return f"data.{key}=" + (text if re.fullmatch(r"[-./\w]+", text) else shlex.quote(text))


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or its type if it has none."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
