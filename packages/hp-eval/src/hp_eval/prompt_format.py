"""How a model is prompted: its template and variables, its system prompt, its stop tokens, its replies."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from hp_base import InputError
from hp_data import (
    Attachment,
    DataConfig,
    DataError,
    MediaReader,
    Message,
    Origin,
    Record,
    RecordEncoder,
    RecordError,
    Sample,
)
from hp_eval.replies import reply_reader
from hp_sampling import Prompt, ReplyReader

PromptLike = str | Sequence[Mapping[str, Any]] | Sequence[int] | Mapping[str, Any] | Record | Sample

_MOST_READERS = 100  # Each record may have template variables of its own.


@dataclass(frozen=True, kw_only=True)
class MediaPrompt(Prompt):
    """A prompt with images or video, which says what they are so that its answer can be trained on."""

    media: tuple[Attachment, ...]
    reader: MediaReader

    @classmethod
    def of(cls, ids: Sequence[int], media: Sequence[Attachment], reader: MediaReader) -> "MediaPrompt":
        inputs = partial(reader.model_inputs, torch.tensor(ids), media)
        return cls(ids, inputs, media=tuple(media), reader=reader)


class PromptFormat:
    """It renders prompts as training does, and reads replies as the template writes them.

    `settings` has the system prompt and the template's variables. `max_positions` is the model's limit, if it
    has a hard one.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        settings: DataConfig,
        max_positions: int | None = None,
        stop_token_ids: Sequence[int] = (),
    ) -> None:
        self.tokenizer, self.settings, self._max_positions = tokenizer, settings, max_positions
        self.system, self.variables = settings.system, settings.template_kwargs
        self.stop_token_ids = tuple(stop_token_ids)
        self._readers: dict[str, ReplyReader] = {}
        self._answer_ids: dict[str, list[list[int]]] = {}
        self._encoder = RecordEncoder(tokenizer, settings)
        # A string or a list of turns has none of the data's columns.
        self._for_turns = RecordEncoder(tokenizer, replace(settings, columns={}, ignore_columns=()))

    def encode_all(self, prompts: Sequence[PromptLike]) -> list[Prompt]:
        if isinstance(prompts, str | Mapping) or not hasattr(prompts, "__iter__"):
            raise InputError(f"prompts is a {type(prompts).__name__}.\nPass a list of prompts.")
        prompts = list(prompts)
        if prompts and all(isinstance(one, Mapping) and {"role", "content"} <= one.keys() for one in prompts):
            raise InputError("prompts is one conversation.\nPass a list of them, as [turns].")
        return [self.encode(prompt, f"prompts[{index}]") for index, prompt in enumerate(prompts)]

    def encode(self, prompt: PromptLike, place: str, *, to_fit: bool = True) -> Prompt:
        """Return one prompt's tokens, which are `to_fit` the model. An error names it by `place`."""
        with _naming(place):
            if isinstance(prompt, Sample):
                ids, attachments = prompt.input_ids.tolist(), list(prompt.media)
            else:
                ids, attachments = self._encoder.prompt(self._record(prompt))
            if not ids:
                raise RecordError("it has no tokens.\nGive another.")
            if to_fit and self._max_positions and len(ids) >= self._max_positions:
                raise RecordError(
                    f"it has {len(ids)} tokens, of {self._max_positions} positions.\nShorten it."
                )
        if not (attachments and self.settings.media):
            return Prompt(ids)
        return MediaPrompt.of(ids, attachments, self.settings.media)

    def plain_ids(self) -> Sequence[int]:
        """Return the tokens of a short question, which show how every prompt begins."""
        return self.encode("a", "a plain question").token_ids

    def answer_ids(self, answers: Sequence[str], variables: Mapping[str, Any]) -> list[list[int]]:
        """Return the tokens that training has between a prompt and the end of each answer's turn."""
        if (key := repr((answers, variables))) not in self._answer_ids:
            if len(self._answer_ids) >= _MOST_READERS:
                self._answer_ids.clear()
            settings = replace(self.settings, columns={}, learn_from="answers", train_on="assistant")
            encoder = RecordEncoder(self.tokenizer, replace(settings, max_seq_len=sys.maxsize))
            self._answer_ids[key] = [_answer_ids(encoder, answer, variables) for answer in answers]
        return self._answer_ids[key]

    def render(self, turns: Sequence[tuple[str, str]], **fields: Any) -> str | None:
        """Return the prompt after just these roles and contents, or None if the template refuses them."""
        messages = tuple(Message(*turn) for turn in turns)
        try:
            return self._for_turns.prompt_text(Record(Origin("."), "messages", messages, **fields))
        except DataError:
            return None

    def reference(self, record: Record) -> str | None:
        """Return the text of a record's own answer."""
        with _naming(str(record.origin)):
            return self._encoder.answer(record)

    def reply_text(self, record: Record) -> str | None:
        """Return all that a model would write for a record's own answer, if the template can write it."""
        try:
            return self._encoder.reply_text(record)
        except DataError:
            return None

    def reader(self, record: Record) -> ReplyReader:
        """Return the reader of the replies to a record."""
        if (key := repr(record.template_kwargs)) not in self._readers:
            if len(self._readers) >= _MOST_READERS:
                self._readers.clear()
            self._readers[key] = reply_reader(self.tokenizer, self._encoder, record.template_kwargs)
        return self._readers[key]

    def parse_tools(self, schemas: Any, place: str) -> tuple[dict[str, Any], ...]:
        """Return tools in OpenAI's form, from any form that a record's column may have."""
        row = {"messages": [{"role": "user", "content": "a"}], "tools": schemas}
        with _naming(place):
            return self._for_turns.question(row, Origin(".")).tools

    def require_tool_support(self, record: Record) -> None:
        """Refuse tools and calls that the template would leave out of the prompt, or not let be read."""
        if not (record.tools or any(turn.tool_calls for turn in record.messages)):
            return
        names = [tool["function"]["name"] for tool in record.tools]
        shown = self.render([("user", "a")], tools=record.tools, template_kwargs=record.template_kwargs)
        if not self.reader(record).reads_calls or (shown and not all(name in shown for name in names)):
            raise InputError(
                "the model's chat template has no place for tools, or writes calls in an unknown form.\n"
                "Add data.tool_format=hermes to the command, or leave the tools out."
            )

    def _record(self, prompt: Any) -> Record:
        if isinstance(prompt, Record):
            return prompt
        if isinstance(prompt, Mapping):
            return self._encoder.question(prompt, Origin("."))
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not (isinstance(turns, list | tuple) and turns):
            raise RecordError("it is no prompt.\nGive a string, or a list of turns or of token ids.")
        if all(isinstance(token, Integral) for token in turns):
            return Record(Origin("."), "token ids", prompt_ids=tuple(map(int, turns)))
        if (record := self._for_turns.question({"messages": list(turns)}, Origin("."))).answer:
            raise RecordError("its last turn is the assistant's.\nLeave that turn out.")
        return record


def _answer_ids(encoder: RecordEncoder, answer: str, variables: Mapping[str, Any]) -> list[int]:
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": answer}]
    row = {"messages": turns, "chat_template_kwargs": dict(variables)}
    with _naming(f"the label {answer!r}"):
        sample, (prompt, _) = encoder(row)[-1], encoder.prompt(encoder.question(row, Origin(".")))
    ids: list[int] = sample.input_ids[: sample.weights.nonzero()[0][-1] + 1].tolist()
    return ids[len(prompt) if ids[: len(prompt)] == prompt else sample.last_answer_start :]


@contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except RecordError as error:
        raise InputError(f"{place}: {error}") from None
