"""Finds the turns in a text that its author has rendered, so that it shares its prompts with plain records.

The split depends on no tokenizer, so this goes by the headers that the common chat templates write.
"""

import re

from hp_data.schema.records import Message

_HEADER = re.compile(
    r"(?:<\|im_start\|>|<\|start_header_id\|>|<\|start_of_role\|>|<start_of_turn>|<\|turn>|<\|start\|>)(\w+)"
    r"|<[|\uff5c]((?i:system|user|assistant))[|\uff5c]>|\[(/?INST)\]"
)
_TOKEN = re.compile(r"<[|\uff5c][^<>\s]+>|</?s>|<(?:end_of_turn|turn\|)>|<think>\s*</think>")
_ROLES = {"model": "assistant", "/inst": "assistant", "inst": "user"}


def turns_in(text: str) -> list[Message]:
    """Return a rendered conversation's turns without its system message, or none for any other text."""
    headers = list(_HEADER.finditer(text))
    turns = []
    for header, end in zip(headers, [*(one.start() for one in headers[1:]), len(text)], strict=False):
        role = header[header.lastindex or 0].lower()
        if role != "system":
            turns.append(Message(_ROLES.get(role, role), _TOKEN.sub("", text[header.end() : end]).strip()))
    return turns if [turn.role for turn in turns[:2]] == ["user", "assistant"] else []
