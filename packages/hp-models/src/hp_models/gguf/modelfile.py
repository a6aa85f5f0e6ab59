"""Ollama's Modelfile. Its template is in Go's language, so it is put together from what Jinja's writes."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hp_models.errors import ModelError

Turns = Sequence[tuple[str, str]]  # each turn's role and content
Render = Callable[[Turns], str | None]  # the prompt after some turns, or None if the template refuses them

_MARK = re.compile(r"hp7x\dx3qz")
_ROLES = {"s": "system", "u": "user", "a": "assistant"}
_SHORTEST, _LONGER = ("u", "su", "uau"), ("uauau", "suau", "suauau")


@dataclass(frozen=True)
class Boundaries:
    """The text before a turn, by the role before it and its own, and the text after the last one."""

    before: dict[tuple[str, str], str]
    closing: str

    @classmethod
    def of(cls, render: Render) -> "Boundaries":
        before, closing = dict[tuple[str, str], str](), ""
        for roles in _SHORTEST:
            turns = _probe(roles)
            text = render(turns) or ""
            if _MARK.findall(text) == [content for _, content in turns]:
                *boundaries, last = _MARK.split(text)
                names = [role for role, _ in turns]
                before = dict(zip(zip(["", *names], names, strict=False), boundaries, strict=True)) | before
                closing = closing or last
        return cls(before, closing)

    def render(self, turns: Turns) -> str:
        """Return what `as_go` gives."""
        earlier = ["", *(role for role, _ in turns)]
        boundaries = (
            self.before.get((one, role), "") + content
            for one, (role, content) in zip(earlier, turns, strict=False)
        )
        return "".join(boundaries) + self.closing

    def as_go(self) -> str:
        cases = [
            f'{{{{- if and (eq $earlier "{earlier}") (eq .Role "{role}") }}}}{_literal(text)}{{{{ end }}}}'
            for (earlier, role), text in self.before.items()
        ]
        lines = [
            '{{- $earlier := "" }}',
            "{{- range .Messages }}",
            *cases,
            "{{- .Content }}{{ $earlier = .Role }}",
        ]
        return "\n".join([*lines, "{{- end }}" + _literal(self.closing)])


def modelfile(render: Render | None, system: str | None, stops: Sequence[str]) -> tuple[str, list[str]]:
    """Return the file's text, and notes on where Ollama's prompts differ. A base model has no `render`."""
    template, notes = "{{ .Prompt }}", []
    # A Modelfile has no escapes, so quotes could end the text early.
    stated = bool(system) and not re.search(r'"""|"\s*\Z|\A\s|\s\Z|\r', system or "")
    if render:
        boundaries = Boundaries.of(render)
        wrong = [
            p
            for p in (*_SHORTEST, *_LONGER)
            if (t := render(_probe(p))) and t != boundaries.render(_probe(p))
        ]
        trained = [("system", system), *_probe("u")] if system else _probe("u")
        if (prompt := render(trained)) and system:  # The template may trim it.
            opening = prompt.partition(trained[-1][1])[0]
            stated &= prompt == boundaries.render(trained)
            boundaries = Boundaries(boundaries.before | {("", "user"): opening}, boundaries.closing)
        if prompt != boundaries.render(_probe("u")):
            raise ModelError(
                "this chat template cannot be put into Ollama's language: it does not write each turn once, "
                "in order.\nTrain with another model.chat_template, such as chatml."
            )
        if wrong:
            example = ", ".join(_ROLES[role] for role in wrong[0])
            notes.append(f"in Ollama, the prompt after the turns {example} differs from the chat template's")
        template = boundaries.as_go()
    lines = [
        "FROM ./model.gguf",
        f'TEMPLATE """{template}"""',
        *([f'SYSTEM """{system}"""'] if stated else []),
    ]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    # Ollama's default penalizes repeated tokens, which breaks answers in JSON.
    return "\n".join([*lines, "PARAMETER repeat_penalty 1", ""]), notes


def _probe(roles: str) -> list[tuple[str, str]]:
    return [(_ROLES[role], f"hp7x{number}x3qz") for number, role in enumerate(roles)]


def _literal(text: str) -> str:
    """Go reads JSON's strings. With its quotes escaped by number, none can end the Modelfile's text."""
    escaped = "\\x22".join(json.dumps(part, ensure_ascii=False)[1:-1] for part in text.split('"'))
    return f'{{{{ "{escaped}" }}}}'
