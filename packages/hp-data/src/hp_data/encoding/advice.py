"""Says what to set when a template does not fit a record. Each setting is tried on the record first."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from hp_data.errors import RecordError
from hp_data.schema import Record
from hp_data.templates.hermes import with_prelude
from hp_data.templates.rendering import Renderer
from hp_data.templates.spans import THINKING_SWITCHES, Rendering, TurnFinder

OFF_PROMPT = "an answer that does not follow the prompt that serving will give"
_SWITCH = re.compile(r"(?<![\w.<|/])\w*(?:think|reason)\w*")
_SWITCH_VALUES = (True, False, "high", "enabled")
_HERMES = "data.tool_format=hermes, which writes tools, calls, results and reasoning as text"
_CONTEXT, _LONGEST_EXCERPT = 30, 140

Find = Callable[[TurnFinder, Record], list[Rendering]]


class Adviser:
    """Finds the settings under which a record is learned whole, and after its served prompts."""

    def __init__(self, render: Renderer, finder: TurnFinder, stop_token_ids: Sequence[int]) -> None:
        self._render, self._finder, self._stop_token_ids = render, finder, stop_token_ids

    def for_refusal(self, record: Record, find: Find) -> str:
        """Return the ways out for a record that `find` refuses."""
        ways = []
        if switch := self._switch(record, lambda changed: _fits(find, self._finder, changed)):
            ways.append(f"set {switch}")
        elif hermes := self._hermes:
            if _fits(find, hermes, record):
                ways.append(f"set {_HERMES}")
            elif switch := self._switch(record, lambda changed: _fits(find, hermes, changed)):
                ways.append(f"set {switch} and {_HERMES}")
        if record.tools and _fits(find, self._finder, replace(record, tools=())):
            ways.append("describe the tools in the system message instead")
        advice = "; or ".join([*(ways or ["change the record"]), "give another model.chat_template."])
        return advice[0].upper() + advice[1:]

    def for_other_prompt(self, record: Record, find: Find, served: str, trained: str) -> str:
        """Return lines that show where a served prompt and a sample differ, and any setting that helps."""
        first = len(os.path.commonprefix([served, trained]))
        same_end = len(os.path.commonprefix([served[first:][::-1], trained[first:][::-1]]))
        lines = []
        for label, text in (("serving gives: ", served), ("the sample has:", trained)):
            start, end = max(0, first - _CONTEXT), len(text) - same_end + _CONTEXT
            excerpt = text[start:end]
            if len(excerpt) > _LONGEST_EXCERPT:
                excerpt = f"{excerpt[: _LONGEST_EXCERPT // 2]} ... {excerpt[-_LONGEST_EXCERPT // 2 :]}"
            lines.append(f"  {label} {'...' if start else ''}{excerpt!r}{'...' if end < len(text) else ''}")
        if switch := self._switch(record, lambda changed: _fits(find, self._finder, changed, exactly=True)):
            lines.append(f"  They agree with {switch}; serve the model with it too.")
        return "\n".join(lines)

    def _switch(self, record: Record, helps: Callable[[Record], bool]) -> str | None:
        """Return the first setting of a template variable about reasoning that helps."""
        for name, value in self._switches():
            if helps(replace(record, template_kwargs={**record.template_kwargs, name: value})):
                if name in record.template_kwargs:
                    return f"{json.dumps({name: value})} in the record's chat_template_kwargs"
                return f"model.chat_template_kwargs.{name}={str(value).lower()}"
        return None

    def _switches(self) -> Iterator[tuple[str, bool | str]]:
        """Yield the settings that change what the template writes for a short conversation."""
        names = set(_SWITCH.findall("".join(self._render.templates.values())))
        chat = [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "Ok", "reasoning_content": "So"},
        ]
        for name in [*(n for n in THINKING_SWITCHES if n in names), *sorted(names - {*THINKING_SWITCHES})]:
            renderers = [self._render.for_record((), {name: value}) for value in _SWITCH_VALUES]
            results = [(render.attempt(chat[:1], prompt=True), render.attempt(chat)) for render in renderers]
            if len(set(results)) > 1:
                # Of the values with one effect, the first is the plainest.
                yield from (
                    (name, _SWITCH_VALUES[results.index(result)]) for result in dict.fromkeys(results)
                )

    @cached_property
    def _hermes(self) -> TurnFinder | None:
        if self._render.apply:  # a processor's template takes parts, and the prelude writes text
            return None
        template = with_prelude(self._render, self._render.templates["default"])
        return TurnFinder(replace(self._render, templates={"default": template}), self._stop_token_ids)


def _fits(find: Find, finder: TurnFinder, record: Record, *, exactly: bool = False) -> bool:
    try:
        renderings = find(finder, record)
    except RecordError:
        return False
    return not exactly or not any(rendering.off_prompt for rendering in renderings)
