"""Puts a prelude before a chat template, which writes tools and reasoning as Hermes-style text."""

from pathlib import Path

from hp_data.templates.rendering import Renderer, mark

_PRELUDE = Path(__file__).with_name("hermes.jinja").read_text(encoding="utf-8")
# The empty expression ends the prelude's trimming, which would eat the template's first spaces.
_SEAM = "{%- set tools = none -%}\n{{ '' }}"


def with_prelude(render: Renderer, template: str) -> str:
    """Return `template`, which `render` applies, with the prelude before it."""
    if _SEAM in template:
        return template
    chat = [{"role": role, "content": mark(role)} for role in ("system", "user", "assistant")]
    settings = {
        "system_role": mark("system") in render.attempt(chat),
        "reasoning_field": adds_a_thought(render, "</think>"),
    }
    lines = [f"{{%- set hermes_{name} = {str(value).lower()} -%}}\n" for name, value in settings.items()]
    return "".join(lines) + _PRELUDE + "{{ '' }}" + template


def without_prelude(template: str) -> str:
    """Return the model's own template, from one that may have the prelude."""
    return template.rpartition(_SEAM)[2]


def adds_a_thought(render: Renderer, closer: str) -> bool:
    """Return whether the template writes a thought of its own before an answer that begins with one."""
    answer = f"<think>\n{mark('r')}\n</think>\n\nOk"
    text = render.attempt([{"role": "user", "content": mark("a")}, {"role": "assistant", "content": answer}])
    header, found, _ = text.partition(mark("a"))[2].partition(mark("r"))
    return bool(found) and (closer in header or header.count("<think>") > 1)
