"""Answers from a server with OpenAI's chat API."""

import base64
import io
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from hp_base import InputError, TrainingError, note
from hp_data import Message, Record, as_parts
from hp_sampling import Completion
from hp_trainer.config.schema import Config
from hp_trainer.evaluation.questions import Question
from hp_trainer.inference.api_client import ApiClient, ServerError
from hp_trainer.trainer.model.preprocessor import Preprocessor

_AT_ONCE = 4
# Servers know the token limit by either name, and some refuse the other. Reasoning models refuse the rest.
_LIMITS, _SAMPLING = ("max_tokens", "max_completion_tokens"), ("temperature", "top_p")


class Endpoint:
    """`url` is the server's root, or ends with /v1. `model` may be left out if it serves only one."""

    def __init__(self, url: str, model: str | None, config: Config, preprocessor: Preprocessor) -> None:
        self._client, self._config, self._preprocessor = ApiClient(url, "HP_API_KEY"), config, preprocessor
        self._refused = {"max_tokens"} if self._client.is_openai else set[str]()
        self._model = model or self._only_model()

    def complete(
        self,
        questions: Sequence[Question],
        on_completion: Callable[[int, Completion], object],
        max_new_tokens: int,
    ) -> None:
        """Ask every question, and hand on each answer with its index as it comes."""
        if record := next((q.record for q in questions if not q.record.prompt or q.record.prefill), None):
            raise InputError(
                f"{record.origin}: a server takes whole turns, and no token ids or start of an answer.\n"
                "Give conversations, or leave --endpoint out."
            )

        def ask(at: int) -> tuple[int, Completion]:
            return at, self._complete(questions[at], max_new_tokens)

        # This pool's threads are daemons, so a request that hangs does not keep the process alive.
        with ThreadPool(_AT_ONCE) as pool:
            for at, completion in pool.imap_unordered(ask, range(len(questions))):
                on_completion(at, completion)
        if refused := self._refused.intersection(_SAMPLING):
            note(f"the server refuses {' and '.join(sorted(refused))}, so it sampled as it does by default")

    def _only_model(self) -> str:
        try:
            names = [str(entry["id"]) for entry in self._client.call("models")["data"]]
        except ServerError as error:
            if error.status not in (404, 405, 501):
                raise InputError(str(error)) from None
            names = []
        except (KeyError, TypeError):
            names = []
        if len(names) > 1:
            raise InputError(
                f"{self._client.url} serves {', '.join(names[:10])}.\nName one with --endpoint-model."
            )
        return names[0] if names else "default"

    def _complete(self, question: Question, max_new_tokens: int) -> Completion:
        record, keys = question.record, self._config.generation
        variables = {**self._preprocessor.settings.template_kwargs, **record.template_kwargs}
        optional = {"tools": record.tools, "chat_template_kwargs": variables}
        request = {
            "model": self._model,
            "messages": _with_call_ids([self._message(turn, record) for turn in record.prompt]),
            **dict.fromkeys(_LIMITS, max_new_tokens),
            "temperature": keys.temperature or 0,
            "top_p": keys.top_p,
            **{key: value for key, value in optional.items() if value},
        }
        try:
            text, reason = _answer_in(self._ask(request)["choices"][0])
        except ServerError as error:
            raise TrainingError(f"{question.place}: {error}") from None
        except (LookupError, TypeError, AttributeError, RecursionError):
            raise TrainingError(
                f"{question.place}: the reply of {self._client.url} holds no answer.\n"
                "Name a server with OpenAI's chat API."
            ) from None
        ids = self._preprocessor.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return Completion(text, ids, [], reason, list(question.prompt.token_ids))

    def _ask(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Send a request, and send it again without each optional parameter that the server refuses."""
        sent = {key: value for key, value in request.items() if key not in self._refused}
        try:
            return self._client.call("chat/completions", sent)
        except ServerError as error:
            has_both = sent.keys() >= set(_LIMITS)
            optional = sent.keys() & (_SAMPLING + _LIMITS if has_both else _SAMPLING)
            named = [word for word in re.findall(r"\w+", error.said) if word in optional]
            if error.status not in (400, 422) or not named:
                raise
            if named[0] in _SAMPLING or self._refused.isdisjoint(_LIMITS):  # One of the limits always stays.
                self._refused.add(named[0])
        return self._ask(request)

    def _message(self, turn: Message, record: Record) -> dict[str, Any]:
        message = turn.for_template()
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        if turn.media and (reader := self._preprocessor.media):
            attachments = (reader.describe(medium, record.origin)[1] for medium in turn.media)
            parts: list[dict[str, Any]] = []
            for part in as_parts(turn.content):
                if part["type"] == "video":
                    raise InputError(
                        f"{record.origin}: OpenAI's chat API takes no video.\nLeave --endpoint out."
                    )
                if part["type"] == "image":
                    image = next(attachments)
                    data = Path(image.path).read_bytes() if image.path else base64.b64decode(image.data or "")
                    part = {"type": "image_url", "image_url": {"url": _data_url(data)}}  # type: ignore[dict-item]
                parts.append(part)
            message["content"] = parts
        return message


def _with_call_ids(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Give each call an id, and each tool's turn that of its call, as OpenAI requires."""
    numbers, waiting = itertools.count(1), list[dict[str, Any]]()
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = list(calls)
            for call in calls:
                call.setdefault("id", f"call{next(numbers):05}")  # Mistral asks for nine characters.
        elif message["role"] == "tool" and waiting:
            by_id = (call for call in waiting if call["id"] == message.get("tool_call_id"))
            by_name = (call for call in waiting if call["function"]["name"] == message.get("name"))
            waiting.remove(call := next(itertools.chain(by_id, by_name, waiting)))
            message["tool_call_id"] = call["id"]
    return messages


def _answer_in(choice: Mapping[str, Any]) -> tuple[str, Any]:
    """Return a choice's text, followed by its calls in `<tool_call>` tags, and why it ended."""
    message, reason = choice["message"], choice.get("finish_reason")
    if message.get("refusal") or reason == "content_filter":
        return "", "refused"
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part.get("type", "text") == "text")
    calls = (call["function"] for call in message.get("tool_calls") or ())
    tagged = [f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls]
    # JSON can spell half of a character, which no tokenizer takes.
    text = "\n".join(filter(None, [content, *tagged])).encode(errors="replace").decode()
    return text, "length" if reason == "length" else "stop"


def _data_url(image: bytes) -> str:
    from PIL import Image  # the `images` extra, which an app that takes media has

    kind = Image.open(io.BytesIO(image)).get_format_mimetype()
    return f"data:{kind};base64,{base64.b64encode(image).decode()}"
