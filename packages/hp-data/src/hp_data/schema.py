"""The types that hp-data's folders exchange: parsed records, their media, and tokenized samples."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

Chat = list[dict[str, Any]]
# Unicode reserves these for a program's own use. In a turn's content, each stands for an image or a video.
MARKS = {"image": "\ufdd0", "video": "\ufdd1"}
_KINDS = {mark: kind for kind, mark in MARKS.items()}
ANY_MARK = re.compile(f"([{''.join(_KINDS)}])")


@dataclass(frozen=True)
class Origin:
    """A record's place in its source. `line` and `row` count from 1, and are 0 where they do not apply."""

    file: str
    line: int = 0
    row: int = 0

    def __str__(self) -> str:
        file = self.file.replace("\n", "\\n")
        if self.line and self.row:
            return f"{file}, line {self.line} (record {self.row})"
        return f"{file}, line {self.line}" if self.line else f"{file}, row {self.row}"

    @property
    def folder(self) -> Path:
        """The folder at which the record's relative media paths start."""
        return Path(self.file).parent


@dataclass(frozen=True)
class MemoryOrigin(Origin):
    """The place of a record that was given in memory, where `file` is the name of its collection."""

    directory: str = "."

    def __str__(self) -> str:
        return f"{self.file}[{self.row - 1}]"

    @property
    def folder(self) -> Path:
        return Path(self.directory)


@dataclass(frozen=True)
class ToolCall:
    """A call of a function in an assistant turn."""

    name: str
    arguments: Mapping[str, Any]
    id: str | None = None


@dataclass(frozen=True)
class Medium:
    """An image or a video as a record gives it, before it is read."""

    kind: str  # image or video
    value: Any  # a path, URL or bytes, or an object that holds one; None until a column gives it


@dataclass(frozen=True)
class Message:
    """One turn of a conversation. `weight` scales the loss of an assistant turn."""

    role: str  # system, user, assistant or tool
    content: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    weight: float = 1.0
    name: str | None = None
    tool_call_id: str | None = None
    media: tuple[Medium, ...] = ()  # one for each mark in `content`

    def for_template(self) -> dict[str, Any]:
        """Return the turn as the dict that chat templates take."""
        calls = [
            {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            | ({"id": call.id} if call.id else {})
            for call in self.tool_calls
        ]
        optional = {
            "reasoning_content": self.reasoning,
            "tool_calls": calls,
            "name": self.name,
            "tool_call_id": self.tool_call_id,
        }
        # Templates test for these keys, so an empty one must be absent.
        return {"role": self.role, "content": self.content} | {k: v for k, v in optional.items() if v}


@dataclass(frozen=True)
class Record:
    """A parsed record: a conversation, plain text (if `text` is not None) or prompt and completion ids."""

    origin: Origin
    shape: str
    messages: tuple[Message, ...] = ()
    tools: tuple[dict[str, Any], ...] = ()
    text: str | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    unused_columns: tuple[str, ...] = ()
    absent_columns: tuple[str, ...] = ()  # the optional keys of `columns` whose column this row lacks
    prompt_ids: tuple[int, ...] = ()
    completion_ids: tuple[int, ...] = ()
    label: bool | None = None  # whether the label's column calls the answer good
    reasoning_from_column: bool = False  # the last answer's reasoning stood in a column of its own
    warnings: tuple[str, ...] = ()  # each continues "2 records ...", as `counted` takes it
    # The row as it was read. Only records that are read to be answered have it.
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    rejected: "Record | None" = None  # in a preference pair, the same with the worse answer
    # The start of the answer, which the model continues. It follows `prompt`, and is not in `messages`.
    prefill: str = ""

    @property
    def system(self) -> str | None:
        """The system prompt that the conversation begins with."""
        return self.messages[0].content if self.messages and self.messages[0].role == "system" else None

    @property
    def answer(self) -> Message | None:
        """The last turn, if it is the assistant's."""
        return self.messages[-1] if self.messages and self.messages[-1].role == "assistant" else None

    @property
    def prompt(self) -> tuple[Message, ...]:
        """The turns without the `answer`."""
        return self.messages[:-1] if self.answer else self.messages

    def chat(self) -> Chat:
        """Return the messages as `apply_chat_template` takes them."""
        return [message.for_template() for message in self.messages]


@dataclass(frozen=True)
class Attachment:
    """A sample's reference to an image or a video, which identifies its content and can load it again."""

    kind: str
    slots: int  # the number of tokens that its features replace
    digest: str
    path: str | None = None
    data: str | None = None  # base64, if it has no file

    @property
    def content(self) -> tuple[str, str]:
        """What two attachments have in common if they give the same pixels."""
        return self.kind, self.digest


class MediaReader(Protocol):
    """Reads images and videos, as hp-data-vlm does. Its `str()` must change whenever its results may."""

    placeholders: dict[str, str]  # what the template writes for each kind that the model takes
    control_tokens: dict[int, str]  # the tokens that stand for media, which must not come from text
    feature_tokens: frozenset[int]  # the control tokens that features replace

    def render(self, chat: Chat, template: str, **options: Any) -> str:
        """Apply a chat template to turns whose content holds media marks."""

    def describe(self, medium: Medium, origin: Origin) -> tuple[str, Attachment]:
        """Return the text that replaces the medium's placeholder, and its attachment.

        Raises RecordError if the medium cannot be read.
        """

    def picture(self, medium: Medium, origin: Origin) -> Any:
        """Return an image as a viewer shows it, as a Pillow image."""

    def files_seen(self) -> list[str]:
        """Return the paths that `describe` has looked for since the last call."""

    def load(self, attachment: Attachment) -> dict[str, torch.Tensor]:
        """Return the tensors that the processor gives for this medium alone."""

    def model_inputs(
        self, input_ids: torch.Tensor, attachments: Sequence[Attachment]
    ) -> dict[str, torch.Tensor]:
        """Return one sample's arguments for the model's own forward."""


def as_parts(content: str) -> list[dict[str, str]]:
    """Split text with media marks into the typed parts that vision-language templates take."""
    pieces = [piece for piece in ANY_MARK.split(content) if piece] or [""]
    return [{"type": _KINDS[p]} if p in _KINDS else {"type": "text", "text": p} for p in pieces]


@dataclass(frozen=True)
class Sample:
    """A tokenized document. `weights[i]` is the loss weight of predicting `input_ids[i]`.

    The tokens with a weight above 0 are its targets. The first weight is always 0.
    """

    input_ids: NDArray[np.int32]
    weights: NDArray[np.float32]
    record: int = 0
    source: int = 0
    media: tuple[Attachment, ...] = ()  # in the order of their tokens
    label: bool | None = None  # in preference data, whether the answer is the chosen or a good one

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def last_answer_start(self) -> int:
        """Where the last run of targets begins, or the end of a sample that has none."""
        targets = np.flatnonzero(self.weights)
        return int(targets[np.diff(targets, prepend=-1) > 1][-1]) if len(targets) else len(self)

    def head(self, length: int) -> "Sample":
        """Return the sample truncated to its first `length` tokens."""
        return replace(self, input_ids=self.input_ids[:length], weights=self.weights[:length])
