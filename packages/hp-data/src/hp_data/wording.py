"""Helpers for the wording of messages."""

import json
import re
import shlex
from collections.abc import Iterable

from hp_base import printable

_NAMES_SHOWN, _NAME_LENGTH = 12, 100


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
