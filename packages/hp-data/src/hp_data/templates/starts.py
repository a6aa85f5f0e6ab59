"""Finds where an assistant turn starts in a rendering, which may not begin with the turn's prompt."""

import os
import re
from typing import NamedTuple

from hp_data.schema.records import Chat
from hp_data.templates.rendering import Renderer, mark

_OPEN_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")
_WORD = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+]|[^\s<\[]+")


class Start(NamedTuple):
    """The first character of an assistant turn."""

    at: int
    after_header: bool  # whether all that the prompt has after the previous message stands before it


def find_start(
    render: Renderer, chat: Chat, text: str, turn: int, prompt: str, *, old_rules: bool = False
) -> Start | None:
    """Return where the generation prompt for `turn` ends in `text`, the rendering of `chat`."""
    if prompt and text.startswith(prompt):
        return Start(len(prompt), after_header=True)
    message, later = chat[turn], chat[turn + 1 :]
    if not prompt:
        key = "reasoning_content" if "reasoning_content" in message else "content"
        opened = message | {key: mark("b") + message[key]}
        head, found, _ = render.attempt([*chat[:turn], opened, *later]).partition(mark("b"))
        is_found = found and text.startswith(head.rstrip())
        return Start(_common_length(head, text), after_header=True) if is_found else None
    # What comes earlier differs, so compare only what follows the message before.
    before = [*chat[: turn - 1], chat[turn - 1] | {"content": chat[turn - 1]["content"] + mark("a")}]
    _, in_prompt, header = render.attempt(before, prompt=True).partition(mark("a"))
    _, in_text, rest = render.attempt([*before, message, *later]).partition(mark("a"))
    if not (in_prompt and in_text and text.endswith(rest)):
        return None
    # The turn's own text may begin like the prompt's tail, as "<b>" does like "<think>".
    opened = message | {"content": mark("b") + message["content"]}
    if calls := message.get("tool_calls"):
        renamed = [call | {"function": call["function"] | {"name": mark("b")}} for call in calls]
        opened = (opened if message["content"] else message) | {"tool_calls": renamed}
    rest_if_marked = render.attempt([*before, opened, *later]).partition(mark("a"))[2] or rest
    lead, offset = rest[: _common_length(rest, rest_if_marked)], len(text) - len(rest)
    if lead.startswith(header):
        return Start(offset + len(header), after_header=True)
    unprompted = render.attempt(before).partition(mark("a"))[2]
    at = _end_of_header(lead, header, unprompted)
    if not old_rules:
        at = max(at, _end_of_previous_turn(lead, unprompted))
    return Start(offset + at, after_header=False)


def shared_length(first: str, second: str) -> int:
    """Return the length of the common prefix, less a tag in which they part, as <a> and </a> do."""
    shared = _common_length(first, second)
    tag = _OPEN_TAG.search(first, 0, shared) if shared < len(first) else None
    return tag.start() if tag else shared


def _end_of_header(lead: str, header: str, unprompted: str) -> int:
    """Return where the answer starts in `lead`, which differs from `header`, the prompt's text in its place.

    Both begin after the previous message. `unprompted` is the header without the generation prompt.
    """
    shared, opening = shared_length(header, lead), shared_length(header, unprompted)
    if shared >= opening:
        return shared
    # The previous turn ends differently when it is the last, so look for the assistant's header after that.
    if word := _WORD.search(header, opening):
        places = [found.start() for found in re.finditer(re.escape(word[0]), lead) if found.end() >= shared]
        matches = [(shared_length(header[word.start() :], lead[at:]), at) for at in places]
        return sum(max(matches, default=(0, shared)))
    tails = (header[word.start() :] for word in _WORD.finditer(header, shared))
    return next((lead.index(tail, shared) + len(tail) for tail in tails if tail in lead[shared:]), shared)


def _end_of_previous_turn(lead: str, unprompted: str) -> int:
    """Return where the turn before ends in `lead`, given its end as the last turn, or 0 if that is unclear.

    A template may indent that end differently once an answer follows, or close it with another tag.
    """
    words = (r"\[/\w+]" if word.startswith("[/") else re.escape(word) for word in _WORD.findall(unprompted))
    found = re.match("".join(rf"\s*{word}" for word in words), lead)
    return found.end() if found else 0


def _common_length(*texts: str) -> int:
    return len(os.path.commonprefix(texts))
