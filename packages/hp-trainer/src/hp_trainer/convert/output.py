"""Checks a converted config, and writes it as YAML with its comments."""

import textwrap
from typing import Any

from pydantic import ValidationError

from hp_base import InputError, printable
from hp_base.yaml_text import Location, as_one_line
from hp_trainer.config.messages import explain_each, numbered
from hp_trainer.config.schema import VERSION, Config
from hp_trainer.convert.conversion import Conversion

_WIDTH = 108


def nested(conversion: Conversion, *, core_only: bool = False) -> dict[str, Any]:
    """Return the config in sections, in their usual order. `core_only` leaves out hp-post-train's keys."""
    content: dict[str, Any] = {}
    for key, setting in conversion.settings.items():
        section, _, name = key.partition(".")
        content[section] = content.get(section, {}) | {name: setting.value} if name else setting.value
    order = [
        "output_dir",
        "method",
        "model",
        "data",
        "lora",
        "preference",
        "distill",
        "grpo",
        *Config.model_fields,
    ]
    return {
        key: content[key] for key in order if key in content and (key in Config.model_fields or not core_only)
    }


def check(conversion: Conversion) -> None:
    """Raise all errors at once: those of the conversion, and the values that hp's config does not take."""

    def place_of(place: Location) -> str:
        setting = conversion.settings.get(".".join(map(str, place[:2])))
        return conversion.place_of(setting.origins[-1] if setting and setting.origins else "")

    errors = conversion.errors
    try:
        Config.model_validate({"model": {}, "data": {}} | nested(conversion, core_only=True))
    except ValidationError as error:
        # What is missing after an error follows from that error.
        errors += [
            text for text in explain_each(error, Config, place_of) if not (errors and " is missing." in text)
        ]
    if errors:
        raise InputError(numbered(errors, str(conversion.file)))


def as_yaml(conversion: Conversion) -> str:
    tool = conversion.table.name
    app = (
        "hp-post-train"
        if conversion.method != "sft"
        else "hp-vlm-sft"
        if "vlm" in conversion.facts
        else "hp-text-sft"
    )
    lines = [
        *_comment(
            f"Converted from {conversion.file.name}, a config of {tool}. Save this as hp.yaml, and run:"
        ),
        f"#   {app} data hp.yaml    # shows what would be learned",
        f"#   {app} train hp.yaml{_ranks_flag(conversion)}",
        f"version: {VERSION}",
    ]

    def entry(key: str, indent: str) -> str:
        value, origins = conversion.settings[key]
        given = ", ".join(filter(conversion.has, origins))
        return (
            f"{indent}{key.rpartition('.')[2]}: {as_one_line(value)}  # {given or f'as in {tool} by default'}"
        )

    for section, content in nested(conversion).items():
        if section in conversion.settings:
            lines.append(entry(section, ""))
        else:
            lines += ["", f"{section}:", *(entry(f"{section}.{name}", "  ") for name in content)]
    unneeded = {reason: names for reason, names in conversion.unneeded.items() if names}
    for title, remarks in (("What will differ", conversion.notes), ("Not needed", unneeded)):
        lines += ["", f"# {title}:"] if remarks else []
        for text, names in remarks.items():
            about = f"{', '.join(dict.fromkeys(names))}: " if names else ""
            lines += _comment(about + text, "- ")
    return "\n".join(lines) + "\n"


def _ranks_flag(conversion: Conversion) -> str:
    """Return the `--nproc` of the fewest ranks that the layout needs, if it needs several."""
    keys = ("accelerator.tp_size", "accelerator.cp_size", "fsdp_config.dp_shard_size")
    tp, cp, shards = (int(conversion.value(key) or 1) for key in keys)
    return f" --nproc {ranks}" if (ranks := tp * max(cp, shards)) > 1 else ""


def _comment(text: str, bullet: str = "") -> list[str]:
    lines = textwrap.wrap(
        " ".join(printable(text).split()),
        _WIDTH,
        initial_indent=bullet,
        subsequent_indent=" " * len(bullet),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [f"# {line}" for line in lines]
