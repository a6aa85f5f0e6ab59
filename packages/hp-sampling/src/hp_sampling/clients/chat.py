"""Asks a server with OpenAI's chat API, and leaves out the parameters that it refuses."""

import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

from hp_base import InputError
from hp_sampling.errors import ServerError

# Servers know the token limit by either name, and some refuse the other. Reasoning models refuse the rest.
_LIMITS, _SAMPLING = ("max_tokens", "max_completion_tokens"), ("temperature", "top_p")


class ChatClient:
    """`url` is the server's root, or ends with /v1. `model` may be left out if it serves only one.

    `key_variable` names the key in the environment. Errors call `url` and `model` by their `settings`.
    Several threads may share a client.
    """

    def __init__(
        self,
        url: str,
        model: str | None,
        key_variable: str,
        settings: tuple[str, str] = ("--endpoint", "--endpoint-model"),
    ) -> None:
        from hp_sampling.clients.api import ApiClient  # OpenAI's library takes a second to import.

        self._client = ApiClient(url, key_variable, settings[0])
        self._refused = {"max_tokens"} if self._client.is_openai else set[str]()
        self._model = model or self._only_model(settings[1])

    @property
    def refused_sampling(self) -> list[str]:
        """Those of `temperature` and `top_p` that the server has refused."""
        return sorted(self._refused.intersection(_SAMPLING))

    def complete(
        self, messages: list[dict[str, Any]], max_new_tokens: int, **parameters: Any
    ) -> tuple[str, Any]:
        """Return the answer, with its calls in `<tool_call>` tags, and `stop`, `length` or `refused`."""
        request = {"model": self._model, "messages": _with_call_ids(messages)}
        try:
            reply = self._ask(request | dict.fromkeys(_LIMITS, max_new_tokens) | parameters)
            return _answer_in(reply["choices"][0])
        except (LookupError, TypeError, AttributeError, RecursionError):
            raise ServerError(
                f"the reply of {self._client.url} holds no answer.\nName a server with OpenAI's chat API."
            ) from None

    def _only_model(self, setting: str) -> str:
        try:
            names = [str(entry["id"]) for entry in self._client.call("models")["data"]]
        except ServerError as error:
            if error.status not in (404, 405, 501):
                raise InputError(str(error)) from None
            names = []
        except (KeyError, TypeError):
            names = []
        if len(names) > 1:
            raise InputError(f"{self._client.url} serves {', '.join(names[:10])}.\nName one with {setting}.")
        return names[0] if names else "default"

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
