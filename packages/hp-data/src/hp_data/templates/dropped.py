"""Detects content that a chat template silently leaves out."""

import copy
import json
import re
from dataclasses import replace
from typing import Any

from hp_data.schema import Chat
from hp_data.templates.boundaries import any_of
from hp_data.templates.rendering import Renderer, TemplateError, mark
from hp_data.templates.thoughts import THINK, Tags

_MAX_STRUCTURES_CACHED = 100_000
_WORD = re.compile(r"\w+")
_PREFILL = 64  # the characters at an answer's start that its prompt may have written


def dropped(piece: str) -> TemplateError:
    """Return the error for a piece of a record that the template leaves out."""
    return TemplateError(f"the chat template drops {piece}, so the model would never see it.")


class DropCheck:
    """Marks each piece of a conversation, renders it and looks for the marks.

    Conversations with the same structure of turns are checked only once.
    """

    def __init__(self, tags: Tags) -> None:
        self._known: dict[int, dict[str, bool]] = {}
        self._closers = {tags.closer, THINK.closer}
        # Templates split an answer at these, and keep only some of the text between them.
        self._tag = re.compile(f"({any_of([*self._closers, tags.opener, THINK.opener]).pattern})")

    def __call__(self, render: Renderer, chat: Chat, *, since: int) -> list[str]:
        """Name what does not show of the tools, the system message and the turns from `since` on."""
        return [
            piece for piece, shows in self._pieces(render, chat, since, prompt=False).items() if not shows
        ]

    def in_prompt(self, piece: str, render: Renderer, chat: Chat, *, since: int) -> bool:
        """Return whether the piece of that name shows in the prompt for the answer to `chat`."""
        return self._pieces(render, chat, since, prompt=True).get(piece, False)

    def _pieces(self, render: Renderer, chat: Chat, since: int, *, prompt: bool) -> dict[str, bool]:
        turns = tuple(
            (
                *m,
                m["role"],
                self._content_structure(m) if index >= since or m["role"] == "system" else (),
                len(m.get("tool_calls", ())),
            )
            for index, m in enumerate(chat)
        )
        structure = hash((turns, since, prompt, len(render.tools), repr(render.kwargs)))
        if structure in self._known:
            return self._known[structure]
        pieces: list[str] = []
        chat, tools = list(chat), copy.deepcopy(render.tools)

        def marked(holder: Any, key: str | int, piece: str) -> None:
            holder[key] += mark(len(pieces))
            pieces.append(piece)

        for index, message in enumerate(chat):
            if index < since and message["role"] != "system":
                continue
            turn = f"turn {index + 1} ({message['role']})"
            chat[index] = message = copy.deepcopy(message)
            parts = self._parts(message)
            for at in range(0, len(parts), 2):
                if parts[at].strip():
                    kind = "reasoning" if self._closers.intersection(parts[at + 1 : at + 2]) else "text"
                    marked(parts, at, f"the {kind} of {turn}")
            message["content"] = "".join(parts)
            if "reasoning_content" in message:
                marked(message, "reasoning_content", f"the reasoning of {turn}")
            for call in message.get("tool_calls", ()):
                marked(call["function"], "name", f"the tool call of {turn}")
                call["function"]["arguments"] = {**call["function"]["arguments"], "x": ""}
                marked(call["function"]["arguments"], "x", f"the arguments of the tool call of {turn}")
        for tool in tools:
            marked(tool["function"], "name", "the list of tools")
        text = replace(render, tools=tools)(chat, prompt=prompt)
        shows = dict.fromkeys(pieces, True)
        shows |= {piece: False for number, piece in enumerate(pieces) if mark(number) not in text}
        if len(self._known) < _MAX_STRUCTURES_CACHED:
            self._known[structure] = shows
        return shows

    def check_answer(self, message: dict[str, Any], turn: int, text: str, start: int, end: int) -> None:
        """Raise unless an answer's words are in its span. A template may cut at text that no mark shows."""
        shown = text[max(0, start - _PREFILL) : end]
        for part in (message.get("reasoning_content", ""), *self._parts(message)[::2]):
            if part.strip() not in shown:
                for word in sorted(set(_WORD.findall(part)) - set(_WORD.findall(shown))):
                    if word not in shown and json.dumps(word)[1:-1] not in shown:
                        raise dropped(f"part of turn {turn + 1} (assistant), such as {word[:40]!r}")

    def _parts(self, message: dict[str, Any]) -> list[str]:
        """Split an answer at its think tags. The tags are at the odd indices."""
        return self._tag.split(message["content"]) if message["role"] == "assistant" else [message["content"]]

    def _content_structure(self, message: dict[str, Any]) -> tuple[str | bool, ...]:
        return tuple(part if at % 2 else bool(part.strip()) for at, part in enumerate(self._parts(message)))
