"""Finds the token that ends an assistant turn, by rendering made-up conversations."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from hp_data.errors import DataError
from hp_data.schema.records import Chat, Message, ToolCall
from hp_data.templates.rendering import Renderer, mark

_CALL_ID = "call00001"  # Mistral's templates ask for nine letters or digits


@dataclass(frozen=True)
class Ending:
    """How a template ends an assistant turn."""

    token: str
    closing: str  # to append where the template leaves the last turn open; ends with the token
    surplus: int = 0  # how often the template writes the token again, after the last turn has ended
    earlier: str = ""  # another stop token, if that ends every turn but the last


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

    def tails(answer: Message, reply: Message, render: Renderer) -> tuple[str, str]:
        """Return what follows the answer when it is the last turn, and what lies between it and a reply."""
        chat: Chat = [
            m.for_template() for m in (Message("user", "Hi"), answer, reply, Message("assistant", "Ok"))
        ]
        between, found, _ = render.attempt(chat).partition(mark("a"))[2].partition(mark("b"))
        return render.attempt(chat[:2]).partition(mark("a"))[2], between if found else ""

    def ending(token: str, last: str, between: str) -> Ending:
        surplus = max(0, last.count(token) - 1)
        if token not in between:
            return Ending(token, token, surplus, next((t for t in tokens.findall(between) if t in stops), ""))
        lead = between[: between.index(token)]
        return Ending(token, lead[len(os.path.commonprefix([lead, last])) :] + token, surplus)

    last, between = tails(Message("assistant", mark("a")), Message("user", mark("b")), render)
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
    text = ending(ranked[0] if ranked else str(tokenizer.eos_token), last, between)

    call = Message("assistant", "", tool_calls=(ToolCall("f", {"x": mark("a")}, _CALL_ID),))
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
    tool = {"type": "function", "function": {"name": "f", "description": "f", "parameters": parameters}}
    result = Message("tool", mark("b"), name="f", tool_call_id=_CALL_ID)
    last, between = tails(call, result, render.for_record((tool,), {}))
    closing, opening = tokens.findall(last), tokens.findall(between)
    ranked = [
        *(token for token in closing if token == text.token),
        *(token for token in closing + opening if token in stops),
        *(token for token in closing[::-1] if token in special),
    ]
    return text, ending(ranked[0], last, between) if ranked else text
