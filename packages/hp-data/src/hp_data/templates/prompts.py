"""Writes the text that a model is to go on from: the served prompt, and any start of the answer."""

from dataclasses import replace

from hp_data.errors import RecordError
from hp_data.schema import Message, Record
from hp_data.templates.dialects import Dialect
from hp_data.templates.markers import TurnMarkers, all_text, masked_places
from hp_data.templates.rendering import mark
from hp_data.templates.spans import Rendering, TurnFinder
from hp_data.templates.thoughts import THINK

_AS_TURNS = "Give each turn's own text as a message, without the template's markers."


def served_prompt(record: Record, dialect: Dialect, markers: TurnMarkers | None) -> Rendering:
    """Return the text that a server makes of the turns before the record's answer.

    A prefill that opens a thought is added. With `markers`, those that a message spells are noted.
    """
    tags = dialect.tags or THINK

    def rendered(record: Record, masked: bool) -> str:
        given = (record.tools, record.template_kwargs, record.prefill)
        tools, kwargs, prefill = markers.mask(given) if markers and masked else given
        render = dialect.renderer(tools, kwargs)
        chat = dialect.chat(record.prompt, render)
        text = render(markers.mask(chat) if markers and masked else chat, prompt=True)
        if prefill and tags.left_open(text):
            return text + str(prefill).lstrip().removeprefix(tags.opener).removeprefix("\n")
        return text + str(prefill)

    rendering = Rendering(rendered(record, masked=False), len(record.prompt))
    if markers:
        chat = [message.for_template() for message in record.prompt]
        written = all_text(chat, record.tools, record.template_kwargs, record.prefill)
        markers.refuse_plain(written)
        if markers.mask.applies_to(written):
            rendering.quoted = masked_places(rendering.text, rendered(record, masked=True))
    return rendering


def opens_a_thought(prefill: str, dialect: Dialect) -> bool:
    """Return whether a prefill is the start of reasoning, which no template writes as a finished turn."""
    tags = dialect.tags or THINK
    return prefill.lstrip().startswith(tags.opener) and tags.closer not in prefill


def prefilled_prompt(record: Record, finder: TurnFinder) -> Rendering:
    """Return the text up to the end of the prefill, written as training writes an answer that begins so."""
    begun = replace(record, messages=(*record.prompt, Message("assistant", record.prefill + mark("end"))))
    whole = finder.renderings(begun, [len(record.prompt)], to_the_end=False)[-1]
    text = whole.text.rpartition(mark("end"))[0]
    return Rendering(text, len(record.prompt), quoted=whole.quoted)


def rendered_prompt(record: Record, markers: TurnMarkers) -> Rendering | None:
    """Return a prompt that its author has already rendered, as it is, or None for any other."""
    if (text := _rendered_question(record, markers)) is None:
        return None
    if record.tools or (record.system and record.system.strip() not in text):
        raise RecordError(
            "the prompt is already rendered with the chat template, so a system message or tools cannot be "
            f"added.\n{_AS_TURNS}"
        )
    if (prompt := markers.as_prompt(text)) is None:
        raise RecordError(
            f"the prompt is already rendered with the chat template, and opens no answer.\n{_AS_TURNS}"
        )
    return Rendering(prompt + record.prefill, len(record.prompt))


def refuse_rendered(record: Record, markers: TurnMarkers) -> None:
    """Raise if the template would be applied to the record's question a second time."""
    if _rendered_question(record, markers) is not None:
        raise RecordError(
            f"the prompt is already rendered with the chat template, which hp applies itself.\n{_AS_TURNS}"
        )


def _rendered_question(record: Record, markers: TurnMarkers) -> str | None:
    turns = [message for message in record.prompt if message.role != "system"]
    return turns[0].content if len(turns) == 1 and markers.is_rendered(turns[0].content) else None
