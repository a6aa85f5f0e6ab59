"""Parses a list of turns: OpenAI's messages and Responses items, ShareGPT's turns, and pairs of turns."""

import math
from dataclasses import replace
from typing import Any

from hp_data.errors import RecordError
from hp_data.parsing.fields import Fields, as_data, as_text, keys_of, word_set
from hp_data.parsing.parts import Content, kind_of, parse_content, plain_text, result_text
from hp_data.parsing.preferences import truth, verdict
from hp_data.parsing.tools import CALL_KEYS, parse_calls
from hp_data.schema import Message

MAX_TURNS = 2000
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython", "tool_response"), "tool"),
}
REASONING = ("reasoning_content", "reasoning", "thinking", "thought", "thoughts")
_ITEMS = ("reasoning", "function_call", "function_call_output")  # those of Responses that have no role
_ASKED = ("human", "user", "input", "question", "prompt", "instruction", "query")
_ANSWERED = ("assistant", "gpt", "bot", "output", "answer", "response", "completion")
_CONTENT = ("content", "value", "text", "parts", "refusal", "message")
_IF_LEARNED = word_set(
    """loss train training trainable learn learnable supervise supervised train_on loss_mask step_loss_mask
    has_loss use_loss compute_loss calculate_loss with_loss should_train do_train is_target include_in_loss"""
)
_IF_CONTEXT = word_set("masked mask ignore skip exclude no_loss ignore_loss skip_loss no_train")


def is_turn(item: Any) -> bool:
    """Return whether a value is a turn, or an item of OpenAI's Responses."""
    keys = keys_of(item)
    if keys >= {"from", "value"} or ("role" in keys and keys & {"content", "tool_calls", "parts", "refusal"}):
        return True
    return kind_of(item) in _ITEMS and bool(keys & {"call_id", "summary"})


def are_turns(value: Any) -> bool:
    """Return whether a value is a list that holds turns and no plain values."""
    return isinstance(value, list) and all(isinstance(v, dict) for v in value) and any(map(is_turn, value))


def parse_turns(value: Any, what: str, owner: Fields) -> list[Message]:
    """Parse a list of turns, which may stand in a string as JSON. `what` is their column in `owner`."""
    turns = as_data(value, what)
    if not isinstance(turns, list) or not turns:
        raise RecordError(
            f'{what} is not a list of turns.\nWrite [{{"role": "user", "content": "..."}}, ...].'
        )
    if len(turns) > MAX_TURNS:
        raise RecordError(
            f"{what} has {len(turns):,} turns, over the limit of {MAX_TURNS:,}.\nSplit the record."
        )
    messages: list[Message] = []
    thinking = False
    for number, turn in enumerate(turns, 1):
        if not isinstance(turn, dict):
            raise RecordError(f"turn {number} of {what} is not an object.\nGive it a role and content.")
        kind, found = _turn(owner.inner(turn, what), f"turn {number}")
        # ShareGPT and Responses write a turn's reasoning, its text and each of its calls on their own.
        if found and found[0].role == "assistant" and messages and messages[-1].role == "assistant":
            before, message = messages[-1], found[0]
            if thinking or (kind.endswith("_call") and before.weight == message.weight):
                messages[-1] = replace(
                    message if thinking else before,
                    reasoning="\n".join(filter(None, (before.reasoning, message.reasoning))),
                    tool_calls=before.tool_calls + message.tool_calls,
                )
                found = found[1:]
        messages += found
        thinking = kind == "reasoning" and bool(messages) and _only_reasons(messages[-1])
    return messages


def _only_reasons(message: Message) -> bool:
    return bool(message.reasoning) and not (message.content or message.tool_calls)


def _turn(fields: Fields, what: str) -> tuple[str, list[Message]]:
    """Return a turn's role or type as it was written, and the messages that it stands for."""
    role = fields.take("role", "from")
    if role is None:
        kind = kind_of(fields.values)
        if kind == "reasoning" or (kind and not fields.holds("text") and not fields.holds("content")):
            return kind, _item(kind, fields, what)
        if fields.values.keys() & _ASKED and fields.values.keys() & _ANSWERED:
            return "pair", _exchange(fields, what)
        # Gemini may leave the user's role out, and LangChain calls the role a type.
        role = "user" if fields.holds("parts") else fields.take("type", "speaker")
    given = as_text(role, f"the role of {what}").strip().lower()
    if given not in ROLES:
        raise RecordError(f"{what} has the unknown role {given!r:.60}.\nUse system, user, assistant or tool.")
    return given, _messages(fields, given, what)


def _item(kind: str, fields: Fields, what: str) -> list[Message]:
    """Parse an item of OpenAI's Responses that is not a message."""
    fields.take("type")
    if kind == "reasoning":
        reasoning = plain_text(fields.take("content", "summary") or "", what, fields)
        fields.is_envelope = True
        return [Message("assistant", "", reasoning)] if reasoning else []
    if kind == "function_call":
        calls = parse_calls({key: fields.take(key) for key in CALL_KEYS}, what, fields)
        return [Message("assistant", "", tool_calls=calls, weight=_weight(fields, what))]
    if kind == "function_call_output":
        text, call_id = result_text(fields.take("output"), what, fields), fields.take("call_id")
        return [Message("tool", text, tool_call_id=call_id and str(call_id))]
    raise RecordError(f"{what} is of type {kind!r:.60}, which the model cannot read.\nRemove it.")


def _exchange(fields: Fields, what: str) -> list[Message]:
    """Parse a question and its answer in one object, as Firefly and XTuner write them."""
    turns = []
    if fields.find("system"):
        turns.append(Message("system", plain_text(fields.take("system"), what, fields)))
    asked = parse_content(fields.take(*_ASKED), "user", what, fields)
    turns.append(Message("user", asked.text, media=tuple(asked.media)))
    return turns + _messages(fields, "assistant", what, _ANSWERED)


def _messages(fields: Fields, given_role: str, what: str, keys: tuple[str, ...] = _CONTENT) -> list[Message]:
    role, value = ROLES[given_role], fields.take(*keys)
    reasoning = plain_text(fields.take(*REASONING) or "", f"the reasoning of {what}", fields)
    calls = parse_calls(fields.take("tool_calls", "function_call"), what, fields)
    if given_role.endswith("_call"):
        content = Content(calls=parse_calls(value, what, fields))
    elif value is None and (calls or reasoning):
        content = Content()
    else:
        content = parse_content(value, role, what, fields)
    reasoning, calls = reasoning + content.reasoning, calls + content.calls
    if role != "assistant" and (reasoning or calls):
        raise RecordError(
            f"{what} has reasoning or tool calls, and is not the assistant's.\nCorrect its role."
        )
    if role == "assistant" and content.results:
        raise RecordError(
            f"{what} is the assistant's, and has a tool's result.\nGive that a turn of its own."
        )
    name, call_id, weight = fields.take("name"), fields.take("tool_call_id"), _weight(fields, what)
    if content.results and not content.text:
        return content.results
    name, call_id = name and str(name), call_id and str(call_id)
    message = Message(role, content.text, reasoning, calls, weight, name, call_id, tuple(content.media))
    return [*content.results, message]


def _weight(fields: Fields, what: str) -> float:
    """Return a turn's weight, which is 0 if a flag or a verdict says that it is not to be learned."""
    value = fields.take("weight", "loss_weight", "loss_scale")
    try:
        weight = 1.0 if value is None or value == "" else float(value)
    except (TypeError, ValueError, OverflowError):
        weight = math.nan
    if not 0 <= weight <= 1e9:
        raise RecordError(f"{what} has the weight {value!r:.60}.\nGive a number from 0 to 1e9.")
    for name in list(fields.unread):
        flag = fields.values[name]
        if name in _IF_LEARNED:
            learned = truth(flag)
        elif name in _IF_CONTEXT:
            # Tools disagree on what a mask of 1 means.
            unclear = truth(flag) is None or (name == "mask" and str(flag).isdigit())
            learned = None if unclear else not truth(flag)
        else:
            learned = False if verdict(fields.names[name], flag) is False else None
        if learned is not None:
            fields.take(name)
            weight = weight if learned else 0.0
    return weight
