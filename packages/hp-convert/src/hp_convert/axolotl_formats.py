"""Turns the formats of Axolotl's user-defined data sets into patterns of `data.columns`."""

import re
from collections.abc import Mapping
from string import Formatter
from typing import Any

# Axolotl's formats are the whole text, so they may spell the markers that hp's chat template adds.
_TURN_MARKER = re.compile(
    r"<\|(?:im_start|start_header_id)\|>\w*|<start_of_turn>\w*|<end_of_turn>|\[/?INST\]|<</?SYS>>|</?s>|<[be]os>"
    r"|<\|(?:im_end|im_sep|end_header_id|eot_id|(?:begin|end)_of_text|endoftext|user|assistant|system|end)\|>"
    r"|<\uff5c(?:User|Assistant|(?:begin|end)\u2581of\u2581sentence)\uff5c>"
)
# Each format's role, and the roles of the fields that it may hold.
_FORMATS = {
    "format": ("user", {"instruction": "user", "input": "extra"}),
    "no_input_format": ("user", {"instruction": "user"}),
    "system_format": ("system", {"system": "system"}),
    "prompt_format": ("user", {"prompt": "user", "system": "system"}),
    "chosen_format": ("chosen", {"chosen": "chosen"}),
    "rejected_format": ("rejected", {"rejected": "rejected"}),
    "completion_format": ("assistant", {"completion": "assistant"}),
}
FORMATS = frozenset(_FORMATS)


class BadFormat(ValueError):
    """A format has no equal in hp. The message has the cause, and then the fix."""


def with_formats(
    columns: Mapping[str, str], formats: Mapping[str, str], system: str
) -> tuple[dict[str, Any], str]:
    """Return the columns with each format as a pattern, and the default system prompt as it is formatted."""
    mapped: dict[str, Any] = dict(columns)
    known = {"system": "system", "extra": "input"} | dict(columns)
    texts = {name: _own_turn(name, text) for name, text in formats.items()}
    patterns = {name: _pattern(name, text, known) for name, text in texts.items()}
    for name in patterns.keys() - {"format", "no_input_format", "system_format"}:
        mapped[_FORMATS[name][0]] = patterns[name]
    if "{system}" in texts.get("prompt_format", ""):
        mapped.pop("system", None)  # It stands in the user's turn.
    elif "{system}" in formats.get("prompt_format", ""):
        mapped["system"] = known["system"]
    if texts.get("system_format", "{system}").strip() != "{system}":
        if "system" in columns or not system:
            mapped["system"] = patterns["system_format"]
        system = system and texts["system_format"].format(system=system)
    if patterns.keys() & {"format", "no_input_format"}:
        mapped.pop("extra", None)
        mapped["user"] = _instruction(patterns, known, has_input="extra" in columns)
    return mapped, system


def _instruction(
    patterns: Mapping[str, str], columns: Mapping[str, str], *, has_input: bool
) -> str | list[str]:
    """Return the user's turn: `format` for a record with an input, and `no_input_format` for the others."""
    extra = f"{{{columns['extra']}}}"
    with_input = patterns.get("format", f"{{{columns['user']}}} {extra}")
    if "no_input_format" in patterns and not has_input:
        return patterns["no_input_format"]
    if extra in with_input or with_input == columns["extra"]:
        return [with_input, patterns.get("no_input_format", columns["user"])]
    if patterns.get("no_input_format", with_input) != with_input:
        raise BadFormat(
            "format has no {input}, so hp cannot tell when no_input_format holds.\n"
            "Make the two equal, or put {input} into format."
        )
    return with_input


def _own_turn(name: str, text: str) -> str:
    """Return a format without turn markers, and without a turn that only holds the system prompt."""
    if not _TURN_MARKER.search(text):
        return text
    turns = [turn.strip() for turn in _TURN_MARKER.split(text) if turn.strip()]
    if name == "prompt_format" and turns[:1] == ["{system}"]:
        del turns[0]
    if len(turns) != 1:
        raise BadFormat(
            f"{name} spells several turns, and hp's chat template writes the turns.\n"
            "Keep only the words of its own turn, and give a fixed system prompt as default_system_message."
        )
    return turns[0]


def _pattern(name: str, text: str, columns: Mapping[str, str]) -> str:
    """Return a format with a column in place of each field. A field alone gives its column's bare name."""
    roles = _FORMATS[name][1]
    fields = ", ".join(f"{{{field}}}" for field in roles)
    try:
        parts = list(Formatter().parse(text))
    except ValueError as error:
        raise BadFormat(f"{name} is not a valid format ({error}).\nWrite a brace as two.") from None
    used = [(field, spec or conversion) for _, field, spec, conversion in parts if field is not None]
    if not used or any(field not in roles or is_styled for field, is_styled in used):
        raise BadFormat(f"{name}={text!r:.60} has no field, or one that hp cannot fill.\nUse {fields}.")
    if text.strip() == f"{{{used[0][0]}}}":
        return columns[roles[used[0][0]]]
    return "".join(
        re.sub("[{}]", r"\g<0>\g<0>", words) + (f"{{{columns[roles[field]]}}}" if field else "")
        for words, field, _, _ in parts
    )
