"""Hands tool calls and reasoning to a template in the form that it reads, which probes find out."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from itertools import count, product
from typing import Any, TypeVar

from transformers import PreTrainedTokenizerBase

from hp_data.schema import Chat, Message, ToolCall, as_parts
from hp_data.templates.hermes import adds_a_thought
from hp_data.templates.rendering import PROBE_CALL_ID, PROBE_TOOL, Renderer, mark
from hp_data.templates.thoughts import THINK, find_tags

# The key that holds a turn's reasoning. `parts` stands for a thinking part in its content.
_REASONING_FORMS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan", "parts")
# A call's id is left as it is; is made up if it is missing; has nine letters or digits; holds the name.
_ID_FORMS = ("given", "filled", "nine", "named")
_MAX_SETTINGS_CACHED = 1000
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class _CallForm:
    """The way in which a template takes tool calls and their results."""

    ids: str = "given"
    result_names: bool = False
    string_arguments: bool = False
    null_content: bool = False  # a turn with only calls has None for its content

    def __call__(self, chat: Chat) -> Chat:
        if self == _CallForm():
            return chat
        converted, numbers = [], count()
        unanswered: list[tuple[str | None, dict[str, Any]]] = []  # each call's id as given, and its new form
        for message in chat:
            if "tool_calls" in message:
                unanswered = [(c.get("id"), self._call(c, next(numbers))) for c in message["tool_calls"]]
                content = (message["content"] or None) if self.null_content else message["content"]
                converted.append(message | {"content": content, "tool_calls": [c for _, c in unanswered]})
            elif message["role"] == "tool" and unanswered:
                converted.append(self._result(message, unanswered))
            else:
                converted.append(message)
        return converted

    def _call(self, call: dict[str, Any], number: int) -> dict[str, Any]:
        function, given = call["function"], call.get("id", "")
        if self.string_arguments:
            arguments = json.dumps(function["arguments"], ensure_ascii=False, default=str)
            call = call | {"function": function | {"arguments": arguments}}
        if self.ids == "named" and function["name"] not in given:
            return call | {"id": f"functions.{function['name']}:{number}"}
        if (self.ids == "filled" and not given) or (self.ids == "nine" and len(given) != 9):
            seed = json.dumps([given, number, function["name"]])
            return call | {"id": hashlib.sha256(seed.encode()).hexdigest()[:9]}
        return call

    def _result(
        self, message: dict[str, Any], unanswered: list[tuple[str | None, dict[str, Any]]]
    ) -> dict[str, Any]:
        """Tie a result to its call, which leaves `unanswered`: by id, else by name, else by order."""
        ranks = [
            (given != message.get("tool_call_id", ""), call["function"]["name"] != message.get("name"))
            for given, call in unanswered
        ]
        given, call = unanswered.pop(ranks.index(min(ranks)))
        if self.ids != "given" and (call["id"] != given or "tool_call_id" not in message):
            message = message | {"tool_call_id": call["id"]}
        return {"name": call["function"]["name"]} | message if self.result_names else message


class Dialect:
    """What one template expects of a conversation. Each fact is probed when a record first needs it."""

    def __init__(self, render: Renderer) -> None:
        self._render = render
        self.tags = find_tags(render)
        self._reasoning_forms: dict[tuple[str, bool], str] = {}
        self._adds_a_thought: dict[str, bool] = {}

    def renderer(self, tools: tuple[dict[str, Any], ...], kwargs: Mapping[str, Any]) -> Renderer:
        """Return a renderer with a record's tools and variables, which converts each conversation first."""
        plain = self._render.for_record(tools, kwargs)
        return replace(plain, convert=lambda chat: self.converted(chat, plain))

    def chat(self, messages: Sequence[Message], render: Renderer) -> Chat:
        """Return the turns as dicts. Reasoning leaves the content, if the template would add a second."""
        chat = [message.for_template() for message in messages]
        for message in chat:
            if message["role"] == "assistant" and "reasoning_content" not in message:
                thought = THINK.split(message["content"])
                if thought and THINK.opener in thought.opening and self._would_think_twice(render):
                    message["content"] = thought.answer
                    message.update({"reasoning_content": thought.text} if thought.text else {})
        return chat

    def converted(self, chat: Chat, render: Renderer) -> Chat:
        """Return the conversation as the template takes it, under the variables of `render`."""
        chat = [
            _with_reasoning_as(self._reasoning_form(render, "tool_calls" in m), m)
            if "reasoning_content" in m
            else m
            for m in chat
        ]
        return self._with_calls_and_parts(chat)

    def _with_calls_and_parts(self, chat: Chat) -> Chat:
        chat = self._call_form(chat) if any("tool_calls" in message for message in chat) else chat
        return [_with_text_parts(message) for message in chat] if self._needs_parts else chat

    def _would_think_twice(self, render: Renderer) -> bool:
        closer, probe = (self.tags or THINK).closer, replace(render, convert=None)
        return _cached(self._adds_a_thought, repr(render.kwargs), lambda: adds_a_thought(probe, closer))

    @cached_property
    def _needs_parts(self) -> bool:
        if self._render.apply:  # it makes the parts itself
            return False
        question = {"role": "user", "content": mark("a")}
        from_text, from_parts = (self._render.attempt([m]) for m in (question, _with_text_parts(question)))
        return mark("a") not in from_text and mark("a") in from_parts

    @cached_property
    def _call_form(self) -> _CallForm:
        render = self._render.for_record((PROBE_TOOL,), {})

        def works(form: _CallForm, call_id: str | None) -> bool:
            call = Message("assistant", "", tool_calls=(ToolCall(mark("n"), {"x": mark("a")}, call_id),))
            turns = (Message("user", "Hi"), call, Message("tool", "Ok", tool_call_id=call_id))
            chat = form([turn.for_template() for turn in turns])
            # A result's header may show the name although the call does not.
            chat[-1] = chat[-1] | ({"name": "f"} if form.result_names else {})
            text = render.attempt(chat)
            # A template that expects a string may print a mapping the way Python does.
            return mark("n") in text and mark("a") in text and f"{{'x': '{mark('a')}'}}" not in text

        choices = product((False, True), _ID_FORMS, (False, True), (False, True))
        forms = (_CallForm(ids, names, strings, null) for null, ids, names, strings in choices)
        return next((f for f in forms if works(f, None) and works(f, "call_0123456789")), _CallForm())

    def _reasoning_form(self, render: Renderer, with_calls: bool) -> str:
        def works(form: str) -> bool:
            calls = (ToolCall("f", {"x": "x"}, PROBE_CALL_ID),) if with_calls else ()
            answer = Message("assistant", "" if with_calls else "Ok", mark("r"), calls).for_template()
            chat = [{"role": "user", "content": mark("a")}, _with_reasoning_as(form, answer)]
            probe = replace(render, tools=(PROBE_TOOL,) if with_calls else ())
            text = probe.attempt(self._with_calls_and_parts(chat)).partition(mark("a"))[2]
            # A template that expects a string may print the parts as a list.
            return mark("r") in text and not any(f"thinking{quote}:" in text for quote in "'\"")

        return _cached(
            self._reasoning_forms,
            (repr(render.kwargs), with_calls),
            lambda: next(filter(works, _REASONING_FORMS), _REASONING_FORMS[0]),
        )


def template_messages(
    tokenizer: PreTrainedTokenizerBase,
    messages: Sequence[Message],
    template_kwargs: Mapping[str, Any] | None = None,
) -> Chat:
    """Return turns for `apply_chat_template`, in the form in which training hands them to this template.

    Tool arguments, call ids and reasoning are converted where the template reads only another form.
    """
    render = Renderer.of(tokenizer, template_kwargs or {}, date.today())
    dialect = Dialect(render)
    return dialect.converted(dialect.chat(messages, render), render)


def _cached(cache: dict[_Key, _Value], key: _Key, probe: Callable[[], _Value]) -> _Value:
    if key not in cache:
        if len(cache) >= _MAX_SETTINGS_CACHED:  # each record may have template variables of its own
            cache.clear()
        cache[key] = probe()
    return cache[key]


def _with_text_parts(message: dict[str, Any]) -> dict[str, Any]:
    content = message["content"]
    return message | {"content": as_parts(content)} if isinstance(content, str) else message


def _with_reasoning_as(form: str, message: dict[str, Any]) -> dict[str, Any]:
    others = dict(message)
    reasoning = others.pop("reasoning_content")
    if form != "parts":
        return others | {form: reasoning}
    text = as_parts(message["content"]) if message["content"] else []
    return others | {"content": [{"type": "thinking", "thinking": reasoning}, *text]}
