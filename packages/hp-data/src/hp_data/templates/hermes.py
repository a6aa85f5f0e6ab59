"""Puts a prelude before a chat template, which writes tools and reasoning as Hermes-style text."""

from pathlib import Path

from hp_data.templates.rendering import Renderer, mark

_PRELUDE = Path(__file__).with_name("hermes.jinja").read_text(encoding="utf-8")
# The empty expression ends the prelude's trimming, which would eat the template's first spaces.
_END_OF_PRELUDE = "{%- set tools = none -%}\n{{ '' }}"
# Each pair renders the same text.
_FOR_LLAMA_CPP = {
    # Stored templates may call `dict`, which llama.cpp's Jinja lacks.
    "dict(turn.fields, role=turn.role, content=turn.text)": (
        "{'role': turn.role, 'content': turn.text, 'reasoning_content': turn.fields['reasoning_content']} "
        "if turn.fields else {'role': turn.role, 'content': turn.text}"
    ),
    # llama.cpp knows DeepSeek R1's template by this text, and would look for calls in that model's own form.
    "{{'<｜Assistant｜><｜tool▁calls▁begin｜>": "{{ '<｜Assistant｜><｜tool▁calls▁begin｜>",  # noqa: RUF001
}


def with_prelude(render: Renderer, template: str) -> str:
    """Return `template`, which `render` applies, with the prelude before it."""
    if _END_OF_PRELUDE in template:
        return template
    chat = [{"role": role, "content": mark(role)} for role in ("system", "user", "assistant")]
    settings = {
        "system_role": mark("system") in render.attempt(chat),
        "reasoning_field": adds_a_thought(render, "</think>"),
    }
    lines = [f"{{%- set hermes_{name} = {str(value).lower()} -%}}\n" for name, value in settings.items()]
    return "".join(lines) + _PRELUDE + "{{ '' }}" + template


def servable_template(template: str) -> str:
    """Return a template that renders the same text, and whose Hermes-style calls llama.cpp can parse.

    A template without the prelude of `tool_format="hermes"` is returned as it is.
    """
    for old, new in _FOR_LLAMA_CPP.items() if _END_OF_PRELUDE in template else ():
        template = template.replace(old, new)
    return template


def without_prelude(template: str) -> str:
    """Return the model's own template, from one that may have the prelude."""
    return template.rpartition(_END_OF_PRELUDE)[2]


def adds_a_thought(render: Renderer, closer: str) -> bool:
    """Return whether the template writes a thought of its own before an answer that begins with one."""
    answer = f"<think>\n{mark('r')}\n</think>\n\nOk"
    text = render.attempt([{"role": "user", "content": mark("a")}, {"role": "assistant", "content": answer}])
    header, found, _ = text.partition(mark("a"))[2].partition(mark("r"))
    return bool(found) and (closer in header or header.count("<think>") > 1)
