"""Renders the conversations of OpenAI's requests in a model's prompt format. It needs hp-sampling[serve]."""

import json
from collections.abc import Sequence
from pathlib import Path

from hp_base import InputError
from hp_data import MARKS, Medium, Message, Origin, Record, ToolCall
from hp_eval.prompt_format import PromptFormat
from hp_sampling import Prompt, ReplyReader
from hp_sampling.server import ChatMessage, ChatRequest, ImagePart


class ServedFormat:
    """A request is no data file: none of its text is taken for a path, a tag or another shape of record.

    An image is a `data:` URL, an http(s) address with `fetch_urls`, or a file under `media_root`.
    """

    def __init__(
        self,
        prompt_format: PromptFormat,
        *,
        fetch_urls: bool = False,
        media_root: Path | None = None,
    ) -> None:
        self._format, self._fetch_urls, self._media_root = prompt_format, fetch_urls, media_root

    def turns(self, request: ChatRequest) -> list[Message]:
        return [self._turn(message, f"messages.{at}") for at, message in enumerate(request.messages)]

    def render(self, request: ChatRequest) -> tuple[Prompt, ReplyReader]:
        turns = self.turns(request)
        if turns[-1].role == "assistant":
            raise InputError("messages: the last turn is the assistant's.\nLeave that turn out.")
        if not self._format.tokenizer.chat_template and len(turns) > 1:
            raise InputError(
                "messages: the model has no chat template, so it reads one turn.\nUse /v1/completions."
            )
        if self._format.system and turns[0].role != "system":
            turns.insert(0, Message("system", self._format.system))
        variables = self._variables(request)
        record = Record(Origin("."), "messages", tuple(turns), request.shown_tools, template_kwargs=variables)
        self._format.require_tool_support(record)
        return self._format.encode(record, "messages"), self._format.reader(record)

    def answer_ids(self, request: ChatRequest, answers: Sequence[str]) -> list[list[int]]:
        return self._format.answer_ids(answers, self._variables(request))

    def _variables(self, request: ChatRequest) -> dict[str, object]:
        variables: dict[str, object] = dict(request.chat_template_kwargs)
        if request.reasoning_effort:
            if "reasoning_effort" not in str(self._format.tokenizer.chat_template):
                raise InputError("reasoning_effort: the chat template does not read it.\nLeave it out.")
            variables["reasoning_effort"] = request.reasoning_effort
        return variables

    def _turn(self, message: ChatMessage, place: str) -> Message:
        texts, images = list[str](), list[Medium]()
        for part in message.content:
            if isinstance(part, ImagePart):
                images.append(Medium("image", self._image(part.image_url.url, place)))
            elif any(mark in part.text for mark in MARKS.values()):
                raise InputError(f"{place}: it holds U+FDD0 or U+FDD1, which are no text.\nRemove them.")
            texts.append(MARKS["image"] if isinstance(part, ImagePart) else part.text)
        calls = tuple(
            ToolCall(call.function.name, _arguments(call.function.arguments, place), call.id)
            for call in message.tool_calls
        )
        return Message(
            "system" if message.role == "developer" else message.role,
            "".join(texts),
            message.reasoning_content or message.reasoning,
            calls,
            name=message.name,
            tool_call_id=message.tool_call_id,
            media=tuple(images),
        )

    def _image(self, url: str, place: str) -> str:
        if not self._format.settings.media:
            raise InputError(
                f"{place}: an image needs a vision-language model.\nServe one with hp-vlm-sft serve."
            )
        is_remote = url.startswith(("http://", "https://"))
        if url.startswith("data:") or (is_remote and self._fetch_urls):
            return url
        if self._media_root and not is_remote and "\0" not in url and "\\" not in url:
            path = (self._media_root / url.removeprefix("file://")).resolve()
            if path.is_relative_to(self._media_root):
                return str(path)
        key = "data.fetch_urls=true" if is_remote else "a data.media_root that holds the file"
        raise InputError(
            f"{place}: the server may not read this image's address.\n"
            f"Send the image as a data: URL, or start the server with {key}."
        )


def _arguments(text: str, place: str) -> dict[str, object]:
    try:
        arguments = json.loads(text or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise InputError(f"{place}: a call's arguments are no JSON object.\nSend them as they were received.")
    return arguments
