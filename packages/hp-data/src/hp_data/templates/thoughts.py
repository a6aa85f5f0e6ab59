"""Finds the tags that a template puts around reasoning, and writes reasoning where the template does not."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from hp_data.templates.hermes import without_prelude
from hp_data.templates.rendering import Renderer, mark

_CLOSING_TAG = re.compile(r"[<\[◁]\|?/[\w:|-]+[>\]▷]")
_ABOUT_REASONING = re.compile("think|thought|reason", re.IGNORECASE)


class Thought(NamedTuple):
    """An assistant turn's reasoning, with the tags and white space around it, and the answer after it."""

    opening: str
    text: str
    closing: str
    answer: str


@dataclass(frozen=True)
class Tags:
    """The tags around reasoning, and the white space that usually follows the second."""

    opener: str
    closer: str
    gap: str = "\n\n"

    def split(self, content: str) -> Thought | None:
        """Return the reasoning at the start of an answer. Its opening tag may have been the prompt's."""
        before, closer, after = content.partition(self.closer)
        if not closer or self.closer in after:
            return None
        text = before.lstrip().removeprefix(self.opener).lstrip()
        if self.opener in text:
            return None
        answer = after.lstrip()
        closing = text[len(text.rstrip()) :] + closer + after[: len(after) - len(answer)]
        return Thought(before[: len(before) - len(text)], text.rstrip(), closing, answer)

    def thought(self, message: dict[str, Any]) -> Thought | None:
        """Return a turn's reasoning in these tags, whether it is a field or stands in the content."""
        text, answer = message.get("reasoning_content", ""), message["content"]
        if not text:
            own = self.split(answer)
            inline = own or THINK.split(answer)
            if not inline or (own and self.opener in own.opening):
                return inline
            text, answer = inline.text, inline.answer
        return Thought(self.opener + "\n", text.strip(), "\n" + self.closer + self.gap, answer)

    def left_open(self, prompt: str) -> bool:
        """Return whether the model is to go on with its reasoning after this prompt."""
        return prompt.rstrip().endswith(self.opener)

    def closed(self, prompt: str) -> bool:
        """Return whether this prompt ends on an empty thought, which tells the model not to reason."""
        return prompt.rstrip().endswith(self.closer)

    def closing_after(self, prompt: str) -> str:
        """Return the text that ends the thought which this prompt opens, with no reasoning in it."""
        return self.closer + (self.gap if prompt[-1].isspace() else "")

    def empty_thought(self, text: str, start: int) -> re.Match[str] | None:
        """Match an empty thought at `start`, or the rest of one.

        Group 1 is what would precede its reasoning, and group 2 is the white space after it.
        """
        return self._empty.match(text, start)

    @cached_property
    def _empty(self) -> re.Pattern[str]:
        return re.compile(rf"(\s*{re.escape(self.opener)}\n?)?\s*{re.escape(self.closer)}(\s*)")


THINK = Tags("<think>", "</think>")
_WITHOUT_A_SLASH = (
    Tags("<|channel>thought", "<channel|>", gap=""),
    Tags("<|START_THINKING|>", "<|END_THINKING|>", gap=""),
)


def find_tags(render: Renderer) -> Tags | None:
    """Return the template's tags around reasoning, or None if it knows of none."""
    header = render.attempt([{"role": "user", "content": mark("a")}], prompt=True).partition(mark("a"))[2]
    source = without_prelude(render.templates["default"])
    for closer in _CLOSING_TAG.findall(header + source):
        tags = Tags(closer.replace("/", "", 1), closer)
        is_empty = re.search(rf"{re.escape(tags.opener)}\s*{re.escape(closer)}\s*\Z", header)
        is_cut_at = re.search(rf"content\W*split\(.{re.escape(closer)}.[^)]*\)\s*(\[-?1]|\|\s*last)", source)
        if _ABOUT_REASONING.search(closer) or is_empty or is_cut_at:
            return tags
    return next((tags for tags in _WITHOUT_A_SLASH if tags.closer in source), None)
