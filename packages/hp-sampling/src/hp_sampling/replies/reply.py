"""A model's reply, without the markup of any chat template."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple


class Call(NamedTuple):
    """A call of a tool."""

    name: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Reply:
    """The parts of an assistant's turn.

    Attributes:
        broken_call: What follows the start of a call that cannot be read.
        unfinished: Whether the reasoning never ends. Such a reply has no content and no calls.
    """

    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    broken_call: str = ""
    unfinished: bool = False

    @property
    def text(self) -> str:
        """The content, and then each call as JSON in `<tool_call>` tags, whatever the template's own form."""
        calls = (json.dumps(call._asdict(), ensure_ascii=False, default=str) for call in self.calls)
        tagged = [f"<tool_call>\n{call}\n</tool_call>" for call in calls]
        return "\n".join(filter(None, [self.content, *tagged, self.broken_call]))

    @property
    def turn(self) -> dict[str, Any]:
        """The reply as the turn that chat templates take. A broken call stays in its content."""
        calls = [{"type": "function", "function": call._asdict()} for call in self.calls]
        content = "\n".join(filter(None, [self.content, self.broken_call]))
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": content} | {k: v for k, v in optional.items() if v}


# It returns the text that a chat template has the model write for a reply, or "" if it cannot. A call's
# id, where the template shows one, is made of digits.
Write = Callable[[Reply], str]
