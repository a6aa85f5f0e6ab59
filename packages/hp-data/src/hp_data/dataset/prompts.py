"""Digests of a record's prompts, by which held-out records are kept apart from trained ones.

They depend on no tokenizer, template or date. Runs store them, so they must never change.
"""

import json
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hp_base import seed_of
from hp_data.config import DataConfig
from hp_data.errors import RecordError, bad_record
from hp_data.schema import Message, Record

# `turns` is the digest of a prompt without its system message. A `system` of 0 matches any other.
PROMPT = np.dtype([("turns", "<u8"), ("system", "<u8")])
_WORDS_THAT_ANSWERS_MAY_SHARE = 8
# The split depends on no tokenizer, so rendered turns are found by the headers of the common chat templates.
_HEADER = re.compile(
    r"(?:<\|im_start\|>|<\|start_header_id\|>|<\|start_of_role\|>|<start_of_turn>|<\|turn>|<\|start\|>)(\w+)"
    r"|<[|\uff5c]((?i:system|user|assistant))[|\uff5c]>|\[(/?INST)\]"
)
_TOKEN = re.compile(r"<[|\uff5c][^<>\s]+>|</?s>|<(?:end_of_turn|turn\|)>|<think>\s*</think>")
_ROLES = {"model": "assistant", "/inst": "assistant", "inst": "user"}


class Use(IntEnum):
    """What a record does with one of its prompts."""

    CONTEXT = 0  # the answer to it has no loss
    EARLIER = 1  # the answer has a loss, and the record can be evaluated without it
    MAIN = 2  # the record is about the answer to it


class Digests(NamedTuple):
    """What identifies a record."""

    prompts: list[tuple[int, int]]  # one for each answer, as entries of PROMPT
    uses: list[Use]  # one for each prompt
    content: int  # of all that the record says, but for its system message, which may come from the config
    copy: int  # equal for records that would be scored alike


class PromptSet:
    """The prompts that a model was trained on. Letter case and white space do not tell prompts apart.

    Neither does a system message that only one of two has, since a chat template may supply a default.
    """

    def __init__(self, *tables: NDArray[Any]) -> None:
        self.table: NDArray[Any] = np.concatenate([np.empty(0, PROMPT), *tables])

    def distinct(self) -> NDArray[Any]:
        """Return the table with each prompt once."""
        return self.table[np.unique(self.table["turns"] ^ self.table["system"], return_index=True)[1]]

    def holds(self, prompts: NDArray[Any]) -> NDArray[np.bool_]:
        """Return a mask of those of a table of prompts that are in this set."""
        turns, system = prompts["turns"], prompts["system"]
        found = _among(turns ^ system, self._with_system) | _among(turns, self._with_system)
        return np.asarray(found | ((system == 0) & _among(turns, self._turns)))

    def saw(self, record: Record, config: DataConfig) -> bool:
        """Return whether this set has the prompt of a record's last answer, or its plain text."""
        if not len(self.table):
            return False
        turns, _ = digests_of(record, config).prompts[-1]
        return bool(self.holds(np.array([(turns, _system(record))], PROMPT))[0])

    @cached_property
    def _with_system(self) -> NDArray[np.uint64]:
        return np.sort(self.table["turns"] ^ self.table["system"])

    @cached_property
    def _turns(self) -> NDArray[np.uint64]:
        return np.sort(self.table["turns"])


def digests_of(record: Record, config: DataConfig, media: Sequence[str] = ()) -> Digests:
    """Return a record's digests. `media` has those of its images and videos, which are read otherwise."""
    turns = record.messages[record.system is not None :]
    if len(media) != sum(len(turn.media) for turn in turns):
        media = _media_digests(record, turns, config)
    if record.text is not None:
        prompts = _of_text(record.text, record.rejected.text if record.rejected else None)
        prompts += _of_turns(inside, iter(()), config) if (inside := _rendered_turns(record.text)) else []
    elif turns or record.system is not None:
        inside = _rendered_turns(turns[0].content) if len(record.prompt) <= 2 and turns and not media else []
        prompts = _of_turns(inside or turns, iter(media), config)
    else:
        prompts = [(_digest("ids", record.prompt_ids), Use.MAIN)]
    # A system message from the config says nothing about this record, and another run may give another.
    system = 0 if record.system == config.system else _system(record)
    rejected = record.rejected and [record.rejected.text, *map(_said, record.rejected.messages[-1:])]
    ids = [record.prompt_ids, record.completion_ids]
    # A record that is read to be answered loses a blank last answer.
    blank = record.answer and not (record.answer.content.strip() or record.answer.tool_calls)
    content = _digest(
        list(map(_said, turns[:-1] if blank else turns)), list(media), record.text, ids, record.prefill
    )
    has_answer = record.answer or record.text is not None or record.completion_ids
    # Without an answer, any column may be what a scoring function compares with.
    columns = None if has_answer else repr(record.columns)
    rest = [record.system, record.tools, repr(record.template_kwargs), record.label, rejected, columns]
    return Digests(
        [(key, system) for key, _ in prompts], [use for _, use in prompts], content, _digest(content, rest)
    )


def _of_turns(turns: Sequence[Message], media: Iterator[str], config: DataConfig) -> list[tuple[int, Use]]:
    """Return the digest of the turns before each answer, and of all turns if the last is no answer."""
    found, learned, so_far = list[int](), list[int](), 0
    for turn in turns:
        if turn.role == "assistant":
            learned += [len(found)] if turn.weight > 0 or config.train_on == "all" else []
            found.append(so_far)
        calls = _said(turn)[-1]
        so_far = _digest(so_far, turn.role, _folded(turn.content), calls, [next(media) for _ in turn.media])
    if not turns or turns[-1].role != "assistant":
        found.append(so_far)
    if config.learn_from == "prompts" or not learned:
        learned = [len(found) - 1]
    elif config.train_on == "last_turn":
        learned = learned[-1:]
    elif config.learn_from != "answers":  # A preference is about all the turns that follow its prompt.
        learned = learned[:1]
    uses = dict.fromkeys(learned, Use.EARLIER) | {learned[-1]: Use.MAIN}
    return [(key, uses.get(index, Use.CONTEXT)) for index, key in enumerate(found)]


def _of_text(text: str, rejected: str | None) -> list[tuple[int, Use]]:
    """Return the digest of a text. A pair of texts also has its prompt, which is what both begin with."""
    whole = [(_digest("text", _folded(text)), Use.MAIN)]
    if rejected is None:
        return whole
    common = os.path.commonprefix([_folded(text).split(), _folded(rejected).split()])
    # Two answers may begin alike, so the prompt itself may be a few words shorter.
    lengths = range(max(len(common) - _WORDS_THAT_ANSWERS_MAY_SHARE, 1), len(common) + 1)
    starts = [
        (_digest("text", " ".join(common[:n])), Use.MAIN if n == len(common) else Use.CONTEXT)
        for n in lengths
    ]
    return starts + whole


def _media_digests(record: Record, turns: Sequence[Message], config: DataConfig) -> list[str]:
    media = [medium for turn in turns for medium in turn.media]
    try:
        return [
            config.media.describe(medium, record.origin)[1].digest if config.media else repr(medium)
            for medium in media
        ]
    except RecordError as error:
        raise bad_record(record.origin, str(error)) from None


def _said(turn: Message) -> list[object]:
    calls = [[call.name, repr(sorted(call.arguments.items()))] for call in turn.tool_calls]
    return [turn.role, turn.content, calls]


def _system(record: Record) -> int:
    return _digest(folded) if (folded := _folded(record.system or "")) else 0


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _digest(*values: object) -> int:
    return seed_of(json.dumps(values, default=repr), size=8)


def _among(values: NDArray[np.uint64], ordered: NDArray[np.uint64]) -> NDArray[np.bool_]:
    if not len(ordered):
        return np.zeros(len(values), np.bool_)
    return np.asarray(ordered.take(np.searchsorted(ordered, values), mode="clip") == values)


def _rendered_turns(text: str) -> list[Message]:
    """Return a rendered conversation's turns without its system message, or none for any other text."""
    headers = list(_HEADER.finditer(text))
    turns = []
    for header, end in zip(headers, [*(one.start() for one in headers[1:]), len(text)], strict=False):
        role = header[header.lastindex or 0].lower()
        if role != "system":
            turns.append(Message(_ROLES.get(role, role), _TOKEN.sub("", text[header.end() : end]).strip()))
    return turns if [turn.role for turn in turns[:2]] == ["user", "assistant"] else []
