"""Records as questions: their prompts, their references, and what scoring functions get to see of them."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from hp_base import InputError
from hp_data import Message, Record, as_parts
from hp_eval.episodes import Episode
from hp_eval.prompt_format import PromptFormat
from hp_sampling import Call, Completion, Labels, Prompt, Reply, Scorer

_OWN_ARGUMENTS = ("prompts", "completions", "raw_completions", "completion_ids", "references", "tool_schemas")
EPISODE_ARGUMENTS = ("environments", "episode_rewards")
TOOL_METRICS = frozenset({"tool_call_match", "tool_name_match", "tool_arguments_match", "tool_call_valid"})


@dataclass(frozen=True)
class Question:
    """A record that is to be answered.

    Attributes:
        written: The record's own last answer, if it has one, with its calls as the template writes them.
        turn: Where the record is the start of a longer conversation, the number of its last turn.
        served: Whether a server answers, which may have parsed its reply already.
        needs_images: Whether a model with a vision tower scores the answer.
    """

    record: Record
    prompt: Prompt
    written: str | None
    prompt_format: PromptFormat
    turn: int = 0
    served: bool = False
    needs_images: bool = False

    @classmethod
    def of(
        cls, record: Record, prompt_format: PromptFormat, *, encode: bool = True, turn: int = 0
    ) -> "Question":
        """Return a record's question. Without `encode` it can be scored, but not asked."""
        prompt = prompt_format.encode(record, str(record.origin)) if encode else Prompt(record.prompt_ids)
        return cls(record, prompt, prompt_format.reference(record), prompt_format, turn)

    @property
    def place(self) -> str:
        return f"{self.record.origin}, turn {self.turn}" if self.turn else str(self.record.origin)

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The turns that the answer follows, with the start of it if the record gives that."""
        prefill = [Message("assistant", self.record.prefill)] if self.record.prefill else []
        return as_messages([*self.record.prompt, *prefill])

    @property
    def text(self) -> str:
        """The last turn that is answered, or the token ids."""
        last = as_messages(self.record.prompt[-1:])
        return str(last[0]["content"] if last else list(self.prompt.token_ids))

    @property
    def gives_images(self) -> bool:
        """Whether scoring functions get `images`, as rewards do, and not the data's own column."""
        settings = self.prompt_format.settings
        return bool(settings.media) and (self.needs_images or settings.learn_from == "prompts")

    def images(self) -> list[Any]:
        """Read the prompt's images, as Pillow's."""
        reader = self.prompt_format.settings.media
        media = (one for turn in self.record.prompt for one in turn.media if one.kind == "image")
        return [reader.picture(one, self.record.origin) for one in media] if reader else []

    @property
    def is_conversation(self) -> bool:
        """Whether the row holds turns. As in TRL, one that holds plain strings is scored on strings."""
        record = self.record
        if record.shape in ("messages", "ShareGPT") or sum(m.role != "system" for m in record.prompt) > 1:
            return True
        if (
            isinstance(mapped := self.prompt_format.settings.columns.get("user"), Mapping)
            and "role" in mapped
        ):
            return True
        lists = (value for value in record.columns.values() if isinstance(value, list))
        return any(isinstance(item, dict) and "role" in item for items in lists for item in items)

    @property
    def calls(self) -> tuple[Call, ...]:
        """The calls in the record's own answer."""
        own = self.record.answer.tool_calls if self.record.answer else ()
        return tuple(Call(call.name, call.arguments) for call in own)

    @property
    def has_unreadable_calls(self) -> bool:
        """Whether the record has calls, and the template writes them in a form that is not understood."""
        return bool(self.calls) and not (self.served or self.prompt_format.reader(self.record).reads_calls)

    @cached_property
    def reference(self) -> str | None:
        """The record's own answer, as `read` would give it for a model that is right."""
        reader, answer = self.prompt_format.reader(self.record), self.record.answer
        if answer and self.calls and not self.has_unreadable_calls:
            return Reply(reader.reference(answer.content), calls=self.calls).text
        return self.written and reader.reference(self.written)

    def label_ids(self, labels: Labels) -> list[list[int]]:
        """Return the tokens with which the model would answer with each label."""
        return self.prompt_format.answer_ids(labels.names, self.record.template_kwargs)

    def read(self, completion: Completion) -> Reply:
        """Return the reasoning, the answer and the calls in a completion, without the template's markup."""
        if isinstance(completion, Episode):
            return completion.reply
        record, reader = self.record, self.prompt_format.reader(self.record)
        prompt = str(self.prompt_format.tokenizer.decode(completion.prompt_ids))
        cut = completion.finish_reason == "length"
        if self.served:
            return reader.read_served(completion.text, prompt, cut=cut)
        start = record.prefill.strip()
        before, prefill, space = prompt.rpartition(start) if start and start in prompt else (prompt, "", "")
        text = prefill + space + completion.text
        reply = reader.read(text, before, record.tools, self.calls, cut=cut)
        # A template may write a value in a way that cannot be read back, such as with escapes of its own.
        is_own = self.calls and not self.has_unreadable_calls and text.strip() == (self.written or "").strip()
        if is_own and reply.calls != self.calls:
            return replace(reply, calls=self.calls, broken_call="")
        # As in TRL, a prefill is no part of the answer, unless the reference begins with it too.
        if prefill and not (self.reference or "").lstrip().startswith(prefill):
            return replace(reply, content=reply.content.removeprefix(prefill + space))
        return reply


def as_messages(turns: Sequence[Message]) -> list[dict[str, Any]]:
    """Return turns as dicts, with a tag such as `<image>` for each medium."""

    def tagged(content: str) -> str:
        return "".join(part.get("text", f"<{part['type']}>") for part in as_parts(content))

    return [turn.for_template() | {"content": tagged(turn.content)} for turn in turns]


def check_scorer(scorer: Scorer, questions: Sequence[Question], names: Sequence[str] = ()) -> None:
    """Refuse functions that cannot score these questions, before any answer is generated."""
    scorer.check_arguments(list(dict.fromkeys([*names, *column_names(questions), *_OWN_ARGUMENTS])))
    if (metrics := TOOL_METRICS & scorer.functions.keys()) and (
        question := next((one for one in questions if one.has_unreadable_calls), None)
    ):
        raise InputError(
            f"{question.place}: {min(metrics)} cannot read this chat template's calls.\n"
            "Use exact_match, or a scoring function of your own."
        )


def has_turns(questions: Iterable[Question]) -> bool:
    """Return whether functions get turns and not strings. It is one form for all, as they are written for."""
    return any(question.is_conversation for question in questions)


def column_names(questions: Iterable[Question]) -> list[str]:
    each = ([*one.record.columns, *(["images"] if one.gives_images else [])] for one in questions)
    return list(dict.fromkeys(str(name) for names in each for name in names))


def columns_of(
    questions: Sequence[Question],
    replies: Sequence[tuple[Completion, Reply]],
    turns: bool,
    names: Sequence[str],
) -> dict[str, list[Any]]:
    """Return the scoring functions' arguments, with the columns in `names`. A record may lack some."""
    rows = [{str(name): value for name, value in one.record.columns.items()} for one in questions]
    # A function may change what it is given, and a record may come again.
    columns = {name: [deepcopy(row.get(name)) for row in rows] for name in names}
    if questions and questions[0].gives_images:
        read = {key: one.images() for key, one in {id(one): one for one in questions}.items()}
        images = [[image.copy() for image in read[id(one)]] for one in questions]
        columns["images"] = list(images)
        if "image" in columns:
            columns["image"] = [own[0] if len(own) == 1 else own or None for own in images]
    own: tuple[list[Any], ...] = (
        [question.messages if turns else question.text for question in questions],
        [[deepcopy(reply.turn)] if turns else reply.text for _, reply in replies],
        [completion.text for completion, _ in replies],
        [list(completion.token_ids) for completion, _ in replies],
        [question.reference for question in questions],
        [deepcopy(question.record.tools) or None for question in questions],
    )
    columns |= dict(zip(_OWN_ARGUMENTS, own, strict=True))
    if episodes := [completion for completion, _ in replies if isinstance(completion, Episode)]:
        columns |= {
            "prompts": [deepcopy(one.prompt) for one in episodes],
            "completions": [deepcopy(one.turns) for one in episodes],
            "environments": [one.environment for one in episodes],
            "episode_rewards": [one.reward for one in episodes],
        }
    return columns
