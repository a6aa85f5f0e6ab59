"""Applies a tokenizer's chat template, with the same result on every day of a run."""

import inspect
import json
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

from transformers import PreTrainedTokenizerBase

from hp_data.errors import DataError, RecordError
from hp_data.schema import Chat

_DATE_CODES = [f"%{flag}{code}" for flag in ("", "-") for code in "dmjHIMS"] + [
    f"%{c}" for c in "aAbBeyYpFDTxXcZz"
]
_ARGUMENTS = {"messages", *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters} - {
    "documents"
}

PROBE_CALL_ID = "call00001"  # Mistral's templates ask for nine letters or digits
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "f",
        "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}},
    },
}
MAX_SECONDS = 3.0  # of processor time, for one conversation
_TICK = 0.25


class TemplateError(RecordError):
    """The template refuses a record, or loses part of it. The Encoder adds the settings that would help."""


def mark(label: object) -> str:
    """Return text to find again in a rendering. No record holds it, and no Jinja filter changes it."""
    return f"hp7x{label}x3qz"


@dataclass(frozen=True)
class Renderer:
    """A chat template together with its variables and tools. Calling it renders a conversation."""

    tokenizer: PreTrainedTokenizerBase
    templates: Mapping[str, str]  # `default`, and perhaps `tool_use`
    kwargs: Mapping[str, Any]
    tools: tuple[dict[str, Any], ...] = ()
    apply: Callable[..., str] | None = None  # in place of the tokenizer's own way to apply a template
    convert: Callable[[Chat], Chat] | None = None  # gives a conversation the form that the template reads

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase, kwargs: Mapping[str, Any], today: date) -> "Renderer":
        """Return the renderer of a tokenizer's own template, with the date fixed to `today`."""
        own = tokenizer.chat_template
        templates = own if isinstance(own, dict) else {"default": own}
        if not templates.get("default"):
            raise DataError(
                f"{tokenizer.name_or_path} has no chat template, and the data holds conversations.\n"
                "Add model.chat_template=chatml, or name a Jinja file or a model to take one from."
            )
        return cls(tokenizer, {name: _dated(text, today) for name, text in templates.items()}, kwargs)

    def for_record(self, tools: tuple[dict[str, Any], ...], kwargs: Mapping[str, Any]) -> "Renderer":
        """Return a renderer with a record's own tools and template variables."""
        return replace(self, tools=tools, kwargs={**self.kwargs, **kwargs}) if tools or kwargs else self

    def __call__(self, chat: Chat, *, prompt: bool = False) -> str:
        if taken := _ARGUMENTS.intersection(self.kwargs):
            raise RecordError(
                f"chat_template_kwargs sets {min(taken)}, which is no template variable.\nRemove it."
            )
        template = self.templates["tool_use" if self.tools and "tool_use" in self.templates else "default"]
        chat = self.convert(chat) if self.convert else chat
        options = {"tools": list(self.tools) or None, "add_generation_prompt": prompt, **self.kwargs}
        with _time_limit():
            try:
                if self.apply:
                    return self.apply(chat, template, **options)
                text = self.tokenizer.apply_chat_template(
                    chat, chat_template=template, tokenize=False, **options
                )
            except Exception as error:  # a template can raise anything
                raise TemplateError(f"the chat template refuses this conversation: {error}") from None
        assert isinstance(text, str)
        return text

    def attempt(self, chat: Chat, *, prompt: bool = False) -> str:
        """Render a made-up conversation, or return "" if the template refuses it."""
        try:
            return self(chat, prompt=prompt)
        except RecordError:
            return ""


def _dated(template: str, today: date) -> str:
    """Shadow transformers' `strftime_now` with a macro, since a function cannot be passed in."""
    if "strftime_now" not in template:
        return template
    filters = "".join(f"|replace('{code}', {json.dumps(_format(today, code))})" for code in _DATE_CODES)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template


def _format(today: date, code: str) -> str:
    # Windows has no %-d.
    return str(int(today.strftime(code.replace("-", "")))) if "-" in code else today.strftime(code)


class _Overdue(BaseException):
    """Jinja's optimizer would swallow an Exception."""


@contextmanager
def _time_limit() -> Iterator[None]:
    """Raise DataError if the body computes for too long. Only the main thread can be interrupted.

    Jinja's sandbox bounds each loop, but not loops within loops.
    """
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        yield
        return
    ticks: list[float] = []

    def tick(*_: object) -> None:
        # The timer also counts other threads. Starting at its first tick forgives one garbage collection.
        ticks.append(time.thread_time())
        if ticks[-1] - ticks[0] > MAX_SECONDS - _TICK:
            raise _Overdue

    # Unlike an alarm, this timer stands still while the process waits or is suspended.
    handler = signal.signal(signal.SIGVTALRM, tick)
    timer = signal.setitimer(signal.ITIMER_VIRTUAL, _TICK, _TICK)
    try:
        yield
    except _Overdue:
        raise DataError(
            f"the chat template takes over {MAX_SECONDS:g} s to write one conversation.\n"
            "Give another model.chat_template."
        ) from None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
        # A last tick may be on its way, and by default it would end the process.
        signal.signal(signal.SIGVTALRM, handler or signal.SIG_IGN)
