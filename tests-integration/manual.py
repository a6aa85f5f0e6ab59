"""The manual's pages, their fenced blocks, and the hp commands in those."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import hp_graph_train
import hp_post_train
import hp_text_sft
import hp_vlm_sft

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *(
        page
        for kind in ("docs/*", "docs/guides/*", "packages/*/README", "apps/*/README")
        for page in sorted(ROOT.glob(f"{kind}.md"))
    ),
]
APPS = {module.APP.name: module.APP for module in (hp_text_sft, hp_vlm_sft, hp_graph_train, hp_post_train)}


class Block(NamedTuple):
    language: str
    text: str
    runs: bool  # False under a `not run` comment


def name_of(page: Path) -> str:
    return page.relative_to(ROOT).as_posix()


def blocks_of(page: Path) -> list[Block]:
    """A block of plain text is a synopsis, or output."""
    found = re.findall(r"^(<!-- not run: .* -->\n+)?```(\w*)\n((?s:.*?))^```", page.read_text("utf-8"), re.M)
    return [
        Block(language, text, not comment)
        for comment, language, text in found
        if language not in ("", "text")
    ]


def commands_in(script: str) -> Iterator[list[str]]:
    for line in re.split(r"\n| && ", script.replace("\\\n", " ")):
        if words := shlex.split(line, comments=True):
            yield words[2:] if words[:2] == ["uv", "run"] else words
