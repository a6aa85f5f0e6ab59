"""Detects content that a chat template silently leaves out."""

import copy
import re
from dataclasses import replace
from typing import Any

from hp_data.errors import RecordError
from hp_data.schema.records import Chat
from hp_data.templates.rendering import Renderer, mark

_MAX_STRUCTURES_CACHED = 100_000
# Templates split an answer at these, and keep only some of the text between them.
_THINK_TAG = re.compile(r"(</?think>)")


class DropCheck:
    """Marks each piece of a conversation, renders it and looks for the marks.

    Conversations with the same structure of turns are checked only once.
    """

    def __init__(self) -> None:
        self._passed: set[int] = set()

    def __call__(self, render: Renderer, chat: Chat, *, since: int) -> None:
        """Raise RecordError unless the tools, the system message and the turns from `since` on all show."""
        turns = tuple(
            (
                *m,
                m["role"],
                _content_structure(m) if index >= since or m["role"] == "system" else (),
                len(m.get("tool_calls", ())),
            )
            for index, m in enumerate(chat)
        )
        structure = hash((turns, since, len(render.tools), repr(render.kwargs)))
        if structure in self._passed:
            return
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
            parts = _parts(message)
            for at in range(0, len(parts), 2):
                if parts[at].strip():
                    kind = "reasoning" if parts[at + 1 : at + 2] == ["</think>"] else "text"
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
        text = replace(render, tools=tools)(chat)
        for number, piece in enumerate(pieces):
            if mark(number) not in text:
                raise RecordError(
                    f"the chat template drops {piece}, so the model would never see it.\n"
                    "Set data.tool_format=hermes, which writes tools, calls, results and reasoning as text, "
                    "or give a model.chat_template that keeps it."
                )
        if len(self._passed) < _MAX_STRUCTURES_CACHED:
            self._passed.add(structure)


def _parts(message: dict[str, Any]) -> list[str]:
    """Split an answer at its think tags. The tags are at the odd indices."""
    return _THINK_TAG.split(message["content"]) if message["role"] == "assistant" else [message["content"]]


def _content_structure(message: dict[str, Any]) -> tuple[str | bool, ...]:
    return tuple(part if at % 2 else bool(part.strip()) for at, part in enumerate(_parts(message)))
