"""Sets `data.columns` and `data.ignore_columns`, so that hp reads the columns that the tool does."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from hp_convert.conversion import Conversion
from hp_convert.sources import DataSet


def set_columns(c: Conversion, name: str, sets: list[DataSet]) -> None:
    """Map the columns, unless hp finds the same by itself. One mapping holds for all sources."""
    usual = c.table.lists["usual_columns"]
    mappings = [dict(one.columns) for one in sets]
    columns, are_equal = mappings[0], all(mapping == mappings[0] for mapping in mappings)
    are_usual = all(
        column in usual.get(role, "").split() for mapping in mappings for role, column in mapping.items()
    )
    if any(mapping.keys() & {"images", "videos"} for mapping in mappings):
        c.facts.add("vlm")
    # Beside a plain question or text, a record may have other columns that detection would take.
    is_ambiguous = (
        columns.keys() & {"user", "text"}
        and "history" not in columns
        and not ("extra" in columns and all(one.is_here for one in sets))
    )
    turns = set(usual["messages"].split()) - (named := set(_named(columns)))
    has_rival = "history" not in columns and any(one.names & turns and one.names & named for one in sets)
    is_detected = are_usual and not (are_equal and (is_ambiguous or (columns and has_rival)))
    if is_detected and not are_equal:
        _refuse_shared_names(c, name, sets)
    if is_detected:
        # Detection would prefer a column `output`.
        if are_equal and c.method in ("sft", "grpo") and columns.get("assistant", "output") != "output":
            c.set("data.columns", {"assistant": columns["assistant"]}, name)
    elif not are_equal:
        c.refuse(name, "hp has one mapping of columns for all sources.\nGive their columns the same names.")
    elif "history" in columns:
        c.refuse(
            name, "hp reads a history only beside usual names.\nUse instruction, input, output and history."
        )
    else:
        if extra := columns.pop("extra", None):
            both = f"{{{columns['user']}}}\n{{{extra}}}"
            columns["user"] = [both, extra, columns["user"]]
        c.set("data.columns", columns, name)
    _ignore_unread(c, name, [one for one in sets if "text" not in one.columns], is_detected)


def _refuse_shared_names(c: Conversion, name: str, sets: list[DataSet]) -> None:
    """Refuse a column that the tool reads in one source, and passes over in another."""
    named = [{column.lower() for column in _named(one.columns)} for one in sets]
    for one, own in zip(sets, named, strict=True):
        if own and (unread := (one.names & set[str]().union(*named)) - own - {*(one.also_reads or ())}):
            c.refuse(
                name,
                f"hp has one mapping of columns, so it would read {min(unread)} in {one.place} too."
                "\nRemove that column there.",
            )


def _ignore_unread(c: Conversion, name: str, sets: list[DataSet], is_detected: bool) -> None:
    """Leave out the columns that hp would use by their names, and that the tool does not read."""
    if not sets or any(one.also_reads is None for one in sets):
        return
    optional = c.table.lists["optional_columns"]
    kinds = ["always"]
    if is_detected:
        kinds += ["unmapped", *(["beside_a_question"] if any("user" in one.columns for one in sets) else [])]
    read = {column.lower() for one in sets for column in (*_named(one.columns), *(one.also_reads or ()))}
    unread = [column for kind in kinds for column in optional[kind].split() if column not in read]
    if unread := [column for column in unread if any(not one.names or column in one.names for one in sets)]:
        c.extend("data.ignore_columns", unread, name)


def _named(spec: Any) -> list[str]:
    """Return the columns that a mapping's names and patterns read."""
    if isinstance(spec, str):
        return [name.partition(".")[0] for name in (spec, *re.findall(r"\{([^{}]+)\}", spec))]
    return [name for item in (spec.values() if isinstance(spec, Mapping) else spec) for name in _named(item)]


def check_turns(c: Conversion, name: str, tags: Mapping[str, Sequence[str]]) -> None:
    """Refuse names inside a turn that hp would read otherwise. `tags` has those of its fields and roles."""
    known = c.table.lists["usual_tags"]
    for meaning, words in tags.items():
        for word in (word for word in words if word.lower() not in known.get(meaning, "").split()):
            choices = ", ".join(known.get(meaning, "").split()) or "a role that hp knows"
            c.refuse(
                name, f"hp does not read {word!r} as a turn's {meaning}.\nIn the data, call it {choices}."
            )
