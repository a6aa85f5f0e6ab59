"""An export's model card, which states the system prompt that it was trained with."""

import json
import re
from pathlib import Path

CARD = "README.md"
# JSON's strings are YAML's too, so this is one line of the card's metadata.
_STATED = re.compile(rb'---\r?\nsystem_prompt: (".*")\r?\n')


def write_model_card(folder: Path, system_prompt: str) -> None:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", system_prompt))])
    # JSON's own escapes would write an emoji as two halves, which YAML does not join.
    quoted = "".join(
        c if c.isprintable() or ord(c) > 0xFFFF else f"\\u{ord(c):04x}"
        for c in json.dumps(system_prompt, ensure_ascii=False)
    )
    (folder / CARD).write_text(
        f"---\nsystem_prompt: {quoted}\n---\n\n# A model fine-tuned with hp\n\n"
        "It was trained with this system prompt, which its chat template adds where a request has none:\n\n"
        f"{fence}text\n{system_prompt}\n{fence}\n",
        encoding="utf-8",
        newline="\n",
    )


def read_system_prompt(card: Path) -> str | None:
    """Return the system prompt that a card of `write_model_card` states. Any other card states none."""
    try:
        stated = _STATED.match(card.read_bytes())
        return str(json.loads(stated[1])) if stated else None
    except (OSError, ValueError):
        return None
