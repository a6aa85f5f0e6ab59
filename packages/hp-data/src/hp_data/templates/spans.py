"""Finds where each assistant turn lies in the text that a chat template gives.

Many templates are not prefix-stable, so the length of a partial rendering says nothing about the whole. Each
turn is rendered as the last one, which shows what to learn, and then found again in the whole.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from hp_data.errors import RecordError
from hp_data.schema.records import Chat, Record
from hp_data.templates.dropped import DropCheck
from hp_data.templates.endings import Ending, any_of, find_endings
from hp_data.templates.rendering import Renderer, mark

_OPEN_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")


class Span(NamedTuple):
    """An assistant turn's characters, from the end of the generation prompt through its end token."""

    start: int
    end: int
    turn: int


@dataclass
class Rendering:
    """A rendered conversation, with the spans of the turns that are learned from it."""

    text: str
    turns: int  # how many messages it holds
    spans: list[Span] = field(default_factory=list)
    closing: str = ""  # the text to append, where the template leaves the last turn open


class TurnFinder:
    """Renders conversations and finds their assistant turns, for one template."""

    def __init__(self, render: Renderer, stop_token_ids: Sequence[int]) -> None:
        self._render = render
        self._after_text, self._after_calls = find_endings(render, stop_token_ids)
        self._end_tokens = any_of(
            t for e in (self._after_text, self._after_calls) for t in (e.token, e.earlier)
        )
        self._check_nothing_dropped = DropCheck()

    def renderings(self, record: Record, learned: Sequence[int], *, to_the_end: bool) -> list[Rendering]:
        """Return a shorter rendering for each turn that the whole one rewrites, and then the whole.

        `learned` holds the indices of the turns to find. `to_the_end` says that the turns after the last
        answer are learned too.
        """
        real = self._render.for_record(record.tools, record.template_kwargs)
        real_chat = record.chat()
        render, chat = real, real_chat
        # An end token inside a message must not end it: search a copy in which it is masked.
        if self._end_tokens.search(repr((chat, real.tools, real.kwargs))):
            render = replace(real, tools=self._masked(real.tools), kwargs=self._masked(real.kwargs))
            chat = self._masked(chat)
        # A template may drop what earlier turns said, so each is checked where it comes last.
        lasts = [index for index, message in enumerate(chat) if message["role"] == "assistant"]
        lasts += [len(chat) - 1] if to_the_end and chat[-1]["role"] != "assistant" else []
        for before, turn in zip([-1, *lasts], lasts, strict=False):
            self._check_nothing_dropped(render, chat[: turn + 1], since=before + 1)

        found = [Rendering(render(chat), len(chat))]
        for turn in reversed(learned):
            prompt = render.attempt(chat[:turn], prompt=True) if turn else ""
            alone = found[0] if turn == len(chat) - 1 else Rendering(render(chat[: turn + 1]), turn + 1)
            own = self._last_turn(render, chat, alone, prompt)
            said = (alone.text + alone.closing)[own.start : own.end]
            for longer in found if alone is not found[0] else ():
                if span := self._earlier_turn(render, chat, longer, turn, prompt, said):
                    longer.spans.insert(0, span)
                    break
            else:
                alone.spans.append(own)
                if alone is not found[0]:
                    found.append(alone)
        if chat is not real_chat:
            for rendering in found:
                text = real(real_chat[: rendering.turns])
                if len(text) != len(rendering.text):
                    raise RecordError(
                        "a message holds the end token, and the template acts on it.\nRemove it."
                    )
                rendering.text = text
        return found[::-1]

    def _last_turn(self, render: Renderer, chat: Chat, rendering: Rendering, prompt: str) -> Span:
        """Return the span of a rendering's last message, closing it if the template leaves it open."""
        turn = rendering.turns - 1
        start = _start(render, chat[: turn + 1], rendering.text, turn, prompt)
        if start is None:
            raise RecordError(
                f"the start of turn {turn + 1} cannot be found in what the chat template gives.\n"
                "Set model.chat_template to another template."
            )
        ending = self._ending(chat[turn])
        if rendering.text.find(ending.token, start) < 0:
            rendering.closing = ending.closing
        # A turn may hold its end token more than once, as after its text and after each call.
        text = rendering.text + rendering.closing
        before = text[start:].rsplit(ending.token, 1 + ending.surplus)[0]
        return Span(start, start + len(before) + len(ending.token), turn)

    def _ending(self, message: dict[str, Any]) -> Ending:
        return self._after_calls if "tool_calls" in message else self._after_text

    def _earlier_turn(
        self, render: Renderer, chat: Chat, longer: Rendering, turn: int, prompt: str, own: str
    ) -> Span | None:
        """Return the turn's span in a longer rendering, if that keeps its whole text and its end token."""
        start = _start(render, chat[: longer.turns], longer.text, turn, prompt)
        if start is None:
            return None
        ending = self._ending(chat[turn])
        forms = [own, own.removesuffix(ending.token) + ending.earlier] if ending.earlier else [own]
        for form in forms:
            if longer.text.startswith(form, start):
                return Span(start, start + len(form), turn)
        # The last turn alone may get more, such as an empty thinking block.
        message, end = chat[turn], self._end_tokens.search(longer.text, start)
        if end is None or "reasoning_content" in message:
            return None
        shown = longer.text[start : end.end()]
        said = [
            message["content"].strip(),
            *(call["function"]["name"] for call in message.get("tool_calls", ())),
        ]
        if any(form.endswith(shown.lstrip()) for form in forms) and all(text in shown for text in said):
            return Span(start, end.end(), turn)
        return None

    def _masked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._end_tokens.sub(_mask_token, value)
        if isinstance(value, Mapping):
            return {self._masked(key): self._masked(item) for key, item in value.items()}
        return type(value)(map(self._masked, value)) if isinstance(value, list | tuple) else value


def _mask_token(token: re.Match[str]) -> str:
    """Return other text of the same length, which stays so once it is escaped as JSON."""
    return re.sub(r"[A-Za-z0-9]|.$", lambda letter: "x" if letter[0] != "x" else "y", token[0], count=1)


def _start(render: Renderer, chat: Chat, text: str, turn: int, prompt: str) -> int | None:
    """Return where the generation prompt for `turn` ends in `text`, the rendering of `chat`."""
    if prompt and text.startswith(prompt):
        return len(prompt)
    key = "reasoning_content" if "reasoning_content" in chat[turn] else "content"
    opened = {**chat[turn], key: mark("b") + chat[turn][key]}
    if not prompt:
        head, found, _ = render.attempt([*chat[:turn], opened, *chat[turn + 1 :]]).partition(mark("b"))
        return _common_prefix_length(head, text) if found and text.startswith(head.rstrip()) else None
    # What comes earlier differs, so compare only what follows the message before.
    before = [*chat[: turn - 1], {**chat[turn - 1], "content": chat[turn - 1]["content"] + mark("a")}]
    _, in_prompt, header = render.attempt(before, prompt=True).partition(mark("a"))
    _, in_text, rest = render.attempt([*before, *chat[turn:]]).partition(mark("a"))
    if not (in_prompt and in_text and text.endswith(rest)):
        return None
    # The turn's own text may begin like the prompt's tail, as "<b>" does like "<think>".
    opened = {**chat[turn], "content": mark("b") + chat[turn]["content"]}
    rest_if_marked = render.attempt([*before, opened, *chat[turn + 1 :]]).partition(mark("a"))[2] or rest
    shared = _common_prefix_length(header, rest, rest_if_marked)
    # The prompt's "<think>" and the template's "</think>" part inside a tag, which is learned whole.
    tag = _OPEN_TAG.search(header, 0, shared) if shared < len(header) else None
    return len(text) - len(rest) + (tag.start() if tag else shared)


def _common_prefix_length(*texts: str) -> int:
    return len(os.path.commonprefix(texts))
