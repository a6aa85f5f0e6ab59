"""Finding content that a template leaves out without a word."""

import copy
from dataclasses import replace
from typing import Any

from hp_data.errors import RecordError
from hp_data.records import Chat
from hp_data.templates.rendering import Renderer, mark

_OUTLINES_KEPT = 10_000


class DropCheck:
    """Marks each piece of a conversation and looks for the marks, once for each outline of turns."""

    def __init__(self) -> None:
        self._sound: set[object] = set()

    def __call__(self, render: Renderer, chat: Chat, *, since: int) -> None:
        """Refuse unless the tools, the system message and the turns from `since` on all show."""
        turns = tuple(
            (m["role"], bool(m["content"]), "</think>" in m["content"], len(m), len(m.get("tool_calls", ())))
            for m in chat
        )
        outline = (turns, tuple(chat[-1]), since, len(render.tools), repr(render.kwargs))
        if outline in self._sound:
            return
        pieces: list[str] = []
        chat, tools = copy.deepcopy((chat, render.tools))

        def marked(holder: dict[str, Any], key: str, piece: str) -> None:
            holder[key] += mark(len(pieces))
            pieces.append(piece)

        for index, message in enumerate(chat):
            if index < since and message["role"] != "system":
                continue
            turn = f"turn {index + 1} ({message['role']})"
            if message["role"] == "assistant" and "</think>" in message["content"]:
                message["content"] = message["content"].replace("</think>", mark(len(pieces)) + "</think>", 1)
                pieces.append(f"the reasoning of {turn}")
            if message["content"]:
                marked(message, "content", f"the text of {turn}")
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
        if len(self._sound) < _OUTLINES_KEPT:
            self._sound.add(outline)
