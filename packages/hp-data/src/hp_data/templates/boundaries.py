"""Finds where an assistant turn starts and which token ends it, by rendering made-up conversations."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from hp_data.errors import DataError
from hp_data.schema import Chat, Message, ToolCall
from hp_data.templates.rendering import PROBE_CALL_ID, PROBE_TOOL, Renderer, mark

_OPEN_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")
_WORD = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+]|[^\s<\[]+")
_TRAILER_START = 24  # characters; the rest may depend on the record


class Start(NamedTuple):
    """The first character of an assistant turn."""

    at: int
    after_header: bool  # whether all that the prompt has after the previous message stands before it


def find_start(
    render: Renderer, chat: Chat, text: str, turn: int, prompt: str, *, old_rules: bool = False
) -> Start | None:
    """Return where the generation prompt for `turn` ends in `text`, the rendering of `chat`."""
    if prompt and text.startswith(prompt):
        return Start(len(prompt), after_header=True)
    message, later = chat[turn], chat[turn + 1 :]
    if not prompt:
        key = "reasoning_content" if "reasoning_content" in message else "content"
        opened = message | {key: mark("b") + message[key]}
        head, found, _ = render.attempt([*chat[:turn], opened, *later]).partition(mark("b"))
        is_found = found and text.startswith(head.rstrip())
        return Start(_common_length(head, text), after_header=True) if is_found else None
    # What comes earlier differs, so compare only what follows the message before.
    before = [*chat[: turn - 1], chat[turn - 1] | {"content": chat[turn - 1]["content"] + mark("a")}]
    _, in_prompt, header = render.attempt(before, prompt=True).partition(mark("a"))
    _, in_text, rest = render.attempt([*before, message, *later]).partition(mark("a"))
    if not (in_prompt and in_text and text.endswith(rest)):
        return None
    # The turn's own text may begin like the prompt's tail, as "<b>" does like "<think>".
    opened = message | {"content": mark("b") + message["content"]}
    if calls := message.get("tool_calls"):
        renamed = [call | {"function": call["function"] | {"name": mark("b")}} for call in calls]
        opened = (opened if message["content"] else message) | {"tool_calls": renamed}
    rest_if_marked = render.attempt([*before, opened, *later]).partition(mark("a"))[2] or rest
    lead, offset = rest[: _common_length(rest, rest_if_marked)], len(text) - len(rest)
    if lead.startswith(header):
        return Start(offset + len(header), after_header=True)
    unprompted = render.attempt(before).partition(mark("a"))[2]
    at = _end_of_header(lead, header, unprompted)
    if not old_rules:
        at = max(at, _end_of_previous_turn(lead, unprompted))
    return Start(offset + at, after_header=False)


def _shared_length(first: str, second: str) -> int:
    """Return the length of the common prefix, less a tag in which they part, as <a> and </a> do."""
    shared = _common_length(first, second)
    tag = _OPEN_TAG.search(first, 0, shared) if shared < len(first) else None
    return tag.start() if tag else shared


def _end_of_header(lead: str, header: str, unprompted: str) -> int:
    """Return where the answer starts in `lead`, which differs from `header`, the prompt's text in its place.

    Both begin after the previous message. `unprompted` is the header without the generation prompt.
    """
    shared, opening = _shared_length(header, lead), _shared_length(header, unprompted)
    if shared >= opening:
        return shared
    # The previous turn ends differently when it is the last, so look for the assistant's header after that.
    if word := _WORD.search(header, opening):
        places = [found.start() for found in re.finditer(re.escape(word[0]), lead) if found.end() >= shared]
        matches = [(_shared_length(header[word.start() :], lead[at:]), at) for at in places]
        return sum(max(matches, default=(0, shared)))
    tails = (header[word.start() :] for word in _WORD.finditer(header, shared))
    return next((lead.index(tail, shared) + len(tail) for tail in tails if tail in lead[shared:]), shared)


def _end_of_previous_turn(lead: str, unprompted: str) -> int:
    """Return where the turn before ends in `lead`, given its end as the last turn, or 0 if that is unclear.

    A template may indent that end differently once an answer follows, or close it with another tag.
    """
    words = (r"\[/\w+]" if word.startswith("[/") else re.escape(word) for word in _WORD.findall(unprompted))
    found = re.match("".join(rf"\s*{word}" for word in words), lead)
    return found.end() if found else 0


def _common_length(*texts: str) -> int:
    return len(os.path.commonprefix(texts))


@dataclass(frozen=True)
class Ending:
    """How a template ends an assistant turn."""

    token: str
    closing: str  # to append where the template leaves the last turn open; ends with the token
    surplus: int = 0  # how often the template writes the token again, after the last turn has ended
    earlier: str = ""  # another stop token, if that ends every turn but the last
    trailer: str = ""  # the start of an instruction that the template writes after every conversation


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of these texts, trying the longest first."""
    return re.compile("|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)")


def find_endings(render: Renderer, stop_token_ids: Iterable[int]) -> tuple[Ending, Ending]:
    """Return how a turn of text ends, and how a turn with tool calls does."""
    tokenizer = render.tokenizer
    added = {index: token for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
    stops = {added[index].content for index in stop_token_ids if index in added} | {
        str(tokenizer.eos_token or "")
    }
    special = {token.content for token in added.values() if token.special}
    tokens = any_of({token.content for token in added.values()} | stops)

    def tails(answer: Message, reply: Message, render: Renderer) -> tuple[str, str, str]:
        """Return what follows the answer as the last turn and before a reply, and the trailer's start."""
        chat: Chat = [
            m.for_template() for m in (Message("user", "Hi"), answer, reply, Message("assistant", "Ok"))
        ]
        if not render.attempt(chat[:2]):  # a template may insist on reasoning
            chat = [m | {"reasoning_content": "So"} if m["role"] == "assistant" else m for m in chat]
        between, found, _ = render.attempt(chat).partition(mark("a"))[2].partition(mark("b"))
        last, trailer = render.attempt(chat[:2]).partition(mark("a"))[2], _trailer(render, tokens)
        trailer = trailer if last.endswith(trailer) else ""
        return last.removesuffix(trailer), between if found else "", trailer[:_TRAILER_START]

    def ending(token: str, last: str, between: str, trailer: str) -> Ending:
        surplus = max(0, last.count(token) - 1)
        if token not in between:
            earlier = next((t for t in tokens.findall(between) if t in stops), "")
            return Ending(token, token, surplus, earlier, trailer)
        lead = between[: between.index(token)]
        missing = lead[len(os.path.commonprefix([lead, last])) :]
        # An earlier turn may be written in another way, or with values that are the probe's own.
        fits = lead.startswith(last.rstrip()) and not re.search(rf"{PROBE_CALL_ID}|\bf\b", missing)
        return Ending(token, missing + token if fits else token, surplus, trailer=trailer)

    last, between, trailer = tails(Message("assistant", mark("a")), Message("user", mark("b")), render)
    closing, opening = tokens.findall(last), tokens.findall(between)
    # Best is a token that closes every turn; then one that closes the last; then the next turn's header.
    always = [token for token in closing if token in opening]
    ranked = [
        t
        for group in (always, closing, opening)
        for kind in (stops, special, group)
        for t in group
        if t in kind
    ]
    if not ranked and not tokenizer.eos_token:
        raise DataError("neither the chat template nor the tokenizer has an end token.\nSet model.eos_token.")
    text = ending(ranked[0] if ranked else str(tokenizer.eos_token), last, between, trailer)

    render = render.for_record((PROBE_TOOL,), {})
    calls = tuple(ToolCall("f", {"x": mark(label)}, PROBE_CALL_ID) for label in "ab")
    result = Message("tool", mark("b"), name="f", tool_call_id=PROBE_CALL_ID)
    last, between, trailer = tails(Message("assistant", "", tool_calls=calls[:1]), result, render)
    closing, opening = tokens.findall(last), tokens.findall(between)
    both = [m.for_template() for m in (Message("user", "Hi"), Message("assistant", "", tool_calls=calls))]
    # Generation must go on past a token that stands between two calls.
    inside, found, _ = render.attempt(both).partition(mark("a"))[2].partition(mark("b"))
    ranked = [
        *(token for token in closing if token == text.token),
        *(token for token in closing + opening if token in stops),
        *(token for token in closing[::-1] if token in special and not (found and token in inside)),
    ]
    return text, ending(ranked[0], last, between, trailer) if ranked else replace(text, trailer=trailer)


def _trailer(render: Renderer, tokens: re.Pattern[str]) -> str:
    """Return the instruction that the template writes after the last turn, whoever speaks it, or ""."""
    chat = [{"role": "user", "content": mark("a")}, {"role": "assistant", "content": "Ok"}]
    alone, answered = (render.attempt(turns).partition(mark("a"))[2] for turns in (chat[:1], chat))
    start = _shared_length(alone, answered)
    # Its header may begin as the assistant's does. The first token ends the user's turn.
    start = next((token.start() for token in list(tokens.finditer(alone))[1:] if token.end() == start), start)
    trailer = alone[start:]
    return trailer if len(re.findall(r"\w+", tokens.sub(" ", trailer))) > 1 else ""
