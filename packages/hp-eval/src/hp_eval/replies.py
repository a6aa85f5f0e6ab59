"""Makes the reader of a chat template's replies, from the renderings that training would learn."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from hp_data import DataError, Message, Origin, Record, RecordEncoder, ToolCall
from hp_sampling import Reply, ReplyReader

_QUESTION = Message("user", "hp7question")
_CALL_ID = "123456789"  # Mistral's templates ask for nine characters.


def reply_reader(
    tokenizer: PreTrainedTokenizerBase, encoder: RecordEncoder, variables: Mapping[str, Any]
) -> ReplyReader:
    """Return the reader for records with these template variables of their own."""
    asked = Record(Origin("."), "messages", (_QUESTION,), template_kwargs=variables)

    def write(reply: Reply, **switches: bool) -> str:
        calls = tuple(ToolCall(*call, _CALL_ID) for call in reply.calls)
        turns = (_QUESTION, Message("assistant", reply.content, reply.reasoning, calls))
        record = replace(asked, messages=turns, tools=tuple(map(_schema, calls[:1])))
        try:
            return encoder.reply_text(replace(record, template_kwargs={**variables, **switches}))
        except DataError:
            # A model may open a thought by itself, though thinking is off.
            text = write(reply, enable_thinking=True) if reply.reasoning and not switches else ""
            return text if text.partition(reply.reasoning or " ")[0].strip() else ""

    def prompt(*turns: Message) -> str:
        try:
            return encoder.prompt_text(replace(asked, messages=turns))
        except DataError:
            return ""

    # A default system prompt may mention the user's own special tokens, which are no markup.
    text = prompt(Message("system", "hp7system"), _QUESTION) or prompt(_QUESTION)
    return ReplyReader(tokenizer, write, text, prompt(_QUESTION).rpartition(_QUESTION.content)[2])


def _schema(call: ToolCall) -> dict[str, Any]:
    kinds = {key: "string" if isinstance(value, str) else "integer" for key, value in call.arguments.items()}
    properties = {key: {"type": kind, "description": key} for key, kind in kinds.items()}
    function = {"name": call.name, "description": call.name}
    return {
        "type": "function",
        "function": function | {"parameters": {"type": "object", "properties": properties}},
    }
