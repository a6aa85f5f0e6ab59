"""The manual's lists of keys.

`python tools/config_reference.py > docs/config.md` writes hp's own. With an argument such as
`hp_graph_train:APP`, it prints that app's sections instead, and with `support` the support table.
"""

import ast
import inspect
import json
import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from pydantic.fields import FieldInfo

from hp_trainer.config.schema import ALTERNATIVES, Config
from hp_trainer.config.values import AppSection, Section, keys_of, sections_in
from hp_trainer.trainer.model.support import LIMITS, Limit

_OPENING = """\
Set a key in a YAML file, under its section, or on the [command line](commands.md) as `KEY=VALUE`, which takes
YAML values and wins over the file. `1e-4` is a number, `off` is text, and a list of one text may be that text
alone. Of keys marked "or", set one; giving one on the command line clears the others. Memory settings on
`auto` follow [one rule](planning.md#what-auto-chooses). [Graph mode](graph.md#keys),
[preference tuning](preferences.md#keys), [distillation](distillation.md#keys) and [GRPO](grpo.md#keys) add
sections of their own.

`tools/config_reference.py` makes this page from the strings under the keys in `hp_trainer/config/sections/`.
"""
_KINDS = {"boolean": "true, false", "string": "text", "object": "mapping"}
_BOUNDS = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}


class _Entry(NamedTuple):
    key: str
    alternatives: str
    takes: str
    default: str
    meaning: str


def page() -> str:
    """Return docs/config.md, which gives each key its dotted name, so that a search finds it."""
    sections = {name: sections_in(field.annotation) for name, field in Config.model_fields.items()}
    top_level = (key for key in keys_of(Config) if sections.get(key[0]) == [])
    parts = ["# Config", _unwrapped(_OPENING), _list(top_level)]
    for name, (section,) in ((name, found) for name, found in sections.items() if found):
        opening = _unwrapped(inspect.getdoc(section) or "")
        parts += [f"## `{name}`", opening, _list(keys_of(section, f"{name}."))]
    return "\n\n".join(parts) + "\n"


def table_of(name: str, section: type[Section]) -> str:
    """Return one section's keys as a Markdown table."""
    rows = [("key", "takes", "default", "meaning"), ("---",) * 4]
    for entry in _entries(keys_of(section, f"{name}.")):
        rows.append((_short(entry.key) + entry.alternatives, entry.takes, entry.default, entry.meaning))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def support_table(limits: Iterable[Limit] = LIMITS) -> str:
    """Return the rows of the support table as Markdown."""
    rows = [(limit.option, limit.clashes_with, limit.cause, limit.fix) for limit in limits]
    return "\n".join(
        f"| {' | '.join(row)} |" for row in [("this", "with", "why not", "instead"), ("---",) * 4, *rows]
    )


def _list(keys: Iterable[tuple[str, type[Section], str]]) -> str:
    lines = []
    for entry in _entries(keys):
        default = entry.default if entry.default in ("", "required") else f"default {entry.default}"
        # The default shows that a key is a switch.
        takes = "" if entry.takes == _KINDS["boolean"] and default else entry.takes
        values = "; ".join(filter(None, (takes, default)))
        lines.append(f"- **`{entry.key}`**{entry.alternatives} ({values}): {entry.meaning}")
    return "\n".join(lines)


def _entries(keys: Iterable[tuple[str, type[Section], str]]) -> Iterator[_Entry]:
    seen = set[tuple[type[Section], str]]()
    for key, owner, name in keys:
        field = owner.model_fields[name]
        # A section inside a section shows as its keys, and one that two keys share shows once.
        if isinstance(field.default, Section) or (owner, name) in seen:
            continue
        seen.add((owner, name))
        if name not in _meanings(owner):
            raise LookupError(f"{key} has no string under it in {owner.__module__}")
        others = [_short(other) for group in ALTERNATIVES if key in group for other in group if other != key]
        alternatives = "".join(f" or {other}" for other in others)
        takes = _takes(owner.model_json_schema()["properties"][name])
        yield _Entry(key, alternatives, takes, _default(field), _meanings(owner)[name])


def _short(key: str) -> str:
    return f"`{key.partition('.')[2] or key}`"


@cache
def _meanings(section: type[Section]) -> dict[str, str]:
    """Read the string under each key. pydantic could, but it would parse the source at every start."""
    (declared,) = ast.parse(inspect.getsource(section)).body
    assert isinstance(declared, ast.ClassDef)
    return {
        ast.unparse(key.target): " ".join(ast.literal_eval(text.value).split())
        for key, text in pairwise(declared.body)
        if isinstance(key, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def _takes(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return ", ".join(_takes(arm) for arm in schema["anyOf"] if arm.get("type") != "null")
    if choices := [schema["const"]] if "const" in schema else schema.get("enum"):
        return ", ".join(f"`{choice}`" for choice in choices)
    if "prefixItems" in schema:
        return f"list of {len(schema['prefixItems'])}: {_takes(schema['prefixItems'][0])}"
    if "items" in schema:
        return f"list: {_takes(schema['items'])}"
    kind = schema.get("type", "object")
    bounds = " and ".join(f"{sign} {schema[key]:g}" for key, sign in _BOUNDS.items() if key in schema)
    return f"{_KINDS.get(kind, kind)} {bounds}".rstrip()


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default in (None, [], {}):
        return ""
    return "`" + json.dumps(field.default).replace('"', "").replace("e-0", "e-") + "`"


def _unwrapped(text: str) -> str:
    return re.sub(r"(?<!\n)\n(?!\n)", " ", text.strip())


if __name__ == "__main__":
    if sys.argv[1:] == ["support"]:
        print(support_table())
    elif len(sys.argv) > 1:
        own = pkgutil.resolve_name(sys.argv[1]).schema.model_fields.items()
        found = ((name, type(field.default)) for name, field in own if isinstance(field.default, AppSection))
        print(*(table_of(*section) for section in found), sep="\n\n")
    else:
        print(page(), end="")
