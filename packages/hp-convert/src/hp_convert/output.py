"""Writes a converted config as YAML with its comments."""

import textwrap

from hp_base import printable
from hp_base.yaml_text import as_one_line
from hp_convert.conversion import Conversion

_WIDTH = 108


def as_yaml(conversion: Conversion) -> str:
    """Return the config with each key's origin, what will differ, and the commands that run it."""
    tool = conversion.table.name
    sft = "hp-vlm-sft" if "vlm" in conversion.facts else "hp-text-sft"
    app = sft if conversion.method == "sft" else "hp-post-train"
    lines = [
        *_comment(
            f"Converted from {conversion.file.name}, a config of {tool}. Save this as hp.yaml, and run:"
        ),
        f"#   {app} data hp.yaml    # shows what would be learned",
        f"#   {app} train hp.yaml{_ranks_flag(conversion)}",
        "version: 1",
    ]

    def entry(key: str, indent: str) -> str:
        value, origins = conversion.settings[key]
        given = ", ".join(filter(conversion.has, origins))
        return (
            f"{indent}{key.rpartition('.')[2]}: {as_one_line(value)}  # {given or f'as in {tool} by default'}"
        )

    for section, content in conversion.config.items():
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
