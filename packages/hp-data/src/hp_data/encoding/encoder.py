"""Tokenizes one Record, and gives each token its loss weight."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntFlag, auto
from functools import cached_property

import numpy as np
from transformers import PreTrainedTokenizerBase

from hp_data.config import DataConfig
from hp_data.encoding.advice import Adviser
from hp_data.encoding.expansion import MediaExpansion, Ranges
from hp_data.encoding.shortening import shortened
from hp_data.encoding.tokens import TextTokenizer
from hp_data.errors import DataError, RecordError
from hp_data.parsing.tools import without_result_tags
from hp_data.schema import Attachment, Message, Record, Sample
from hp_data.sources.limits import MAX_RECORD_CHARACTERS, TOO_LARGE
from hp_data.templates.boundaries import any_of
from hp_data.templates.dialects import Dialect
from hp_data.templates.markers import TurnMarkers
from hp_data.templates.prompts import (
    opens_a_thought,
    prefilled_prompt,
    refuse_rendered,
    rendered_prompt,
    served_prompt,
)
from hp_data.templates.rendering import Renderer, TemplateError
from hp_data.templates.spans import Rendering, TurnFinder
from hp_data.templates.thoughts import THINK, Tags

_VISIBLE = re.compile(r"[^\s\u200b-\u200d\u2060\ufeff]")


class Flag(IntFlag):
    """What happened to a record when it was encoded. The token cache stores these flags."""

    CONVERSATION = auto()
    BROKEN = auto()
    TOO_LONG = auto()
    LOST_TARGETS = auto()
    SPLIT = auto()  # plain text became several samples
    PER_TURN = auto()  # a conversation became several samples, because the template rewrites history
    SPECIAL_TEXT = auto()
    EMPTY_ANSWER = auto()
    OFF_PROMPT = auto()  # an answer follows other text than the prompt that serving gives
    LABELLED_BAD = auto()
    NAME_UNSEEN = auto()  # the template does not write a speaker's name
    REASONING_AS_TEXT = auto()  # the template has no place for the reasoning in a column
    LABELLED_GOOD = auto()  # With LABELLED_BAD too, it is a pair.
    EQUAL_ANSWERS = auto()


@dataclass(frozen=True)
class Encoded:
    """The samples of one record, and what happened to it."""

    samples: list[Sample]
    flags: Flag
    length: int = 0  # of the longest sample, before any cut
    end_tokens: frozenset[int] = frozenset()
    off_prompt: str = ""  # lines that show both prompts, for an Encoder's first record with that flag


class Encoder:
    """Turns a Record into samples, applying the config's `train_on` and `too_long`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: DataConfig) -> None:
        self._tokenizer, self._config = tokenizer, config
        self._tokens = TextTokenizer(tokenizer, exact_prompts=not config.old_rules)
        added = tokenizer.added_tokens_decoder.values()
        self._special_text = any_of(
            token.content for token in added if token.special and token.content.strip()
        )
        self._has_shown_prompts = False

    @cached_property
    def _render(self) -> Renderer:
        """The chat template. It is looked for on first use, since plain text needs none."""
        render = Renderer.of(self._tokenizer, self._config.template_kwargs, self._config.today)
        return replace(render, apply=self._config.media.render) if self._config.media else render

    @cached_property
    def _dialect(self) -> Dialect:
        """Prompts need only this, so they work with a template whose answers cannot be found."""
        return Dialect(self._render)

    @cached_property
    def _finder(self) -> TurnFinder:
        return TurnFinder(self._render, self._config.stop_token_ids, old_rules=self._config.old_rules)

    @cached_property
    def _markers(self) -> TurnMarkers:
        return self._finder.markers if self._tokenizer.eos_token else TurnMarkers(self._dialect, ())

    @cached_property
    def _adviser(self) -> Adviser:
        return Adviser(self._render, self._finder, self._config.stop_token_ids)

    @cached_property
    def _tags_results(self) -> bool:
        return any("<tool_response>" in template for template in self._render.templates.values())

    def __call__(self, record: Record) -> Encoded:
        if record.label is False and not record.completion_ids:
            return Encoded([], Flag.LABELLED_BAD)
        encoded = self._encode(record)
        return replace(encoded, samples=[one for s in encoded.samples for one in self._shortened([s])])

    def _shortened(self, sides: list[Sample]) -> list[Sample]:
        """Apply `too_long=shorten`, which needs both answers of a pair, and so comes last."""
        return shortened(sides, self._config.max_seq_len) if self._config.too_long == "shorten" else sides

    def _encode(self, record: Record) -> Encoded:
        if record.completion_ids:
            return self._token_ids(record.prompt_ids, record.completion_ids)
        calls = [call for message in record.messages for call in message.tool_calls]
        texts = [
            record.text or "",
            *(m.content + m.reasoning for m in record.messages),
            repr((calls, record.tools)),
        ]
        flags = Flag.SPECIAL_TEXT if any(map(self._special_text.search, texts)) else Flag(0)
        if sum(map(len, texts)) > MAX_RECORD_CHARACTERS:
            raise RecordError(TOO_LARGE)
        encoded = self._conversation(record, flags) if record.text is None else self._text(record.text, flags)
        if not (encoded.samples or Flag.TOO_LONG in encoded.flags or self._config.old_rules):
            raise RecordError(
                "the record has no target.\n"
                "A conversation needs an assistant turn with a weight above 0, and text must not be blank."
            )
        return encoded

    def prompt(self, record: Record) -> tuple[list[int], list[Attachment]]:
        """Return the tokens that an answer to the record would follow, and their media."""
        if record.prompt_ids:
            return list(record.prompt_ids), []
        if not record.prompt:
            raise RecordError("the record has no turn to answer.\nGive conversations, not plain text.")
        if not self._tokenizer.chat_template:  # A base model goes on with the text.
            return self._tokens.plain(record.prompt[-1].content + record.prefill), []
        if any(m.role == "tool" for m in record.messages) and self._tags_results:
            record = without_result_tags(record)
        if not self._config.media:
            return self._tokens.locate(self.served(record))[0], []
        expansion = MediaExpansion(record, self._config.media)
        ids, _, media = self._with_media(self.served(expansion.record), expansion)
        return ids, [attachment for attachment, _ in media]

    def served(self, record: Record) -> Rendering:
        """Return the text that an answer to the record would go on from."""
        if self._config.old_rules:
            return served_prompt(record, self._dialect, None)
        # Elsewhere, a question must never bring turns of its own.
        if self._config.learn_from == "prompts" and (given := rendered_prompt(record, self._markers)):
            return given
        refuse_rendered(record, self._markers)
        if record.prefill and not opens_a_thought(record.prefill, self._dialect):
            return prefilled_prompt(record, self._finder)
        return served_prompt(record, self._dialect, self._markers)

    def answer(self, record: Record) -> str | None:
        """Return the record's own answer, without reasoning. Its calls are as the template writes them."""
        if record.completion_ids:
            *ids, last = record.completion_ids
            ends = last in (*self._config.stop_token_ids, self._tokenizer.eos_token_id)
            return str(self._tokenizer.decode(ids if ends else [*ids, last]))
        if not (record.answer and record.answer.tool_calls):
            return record.answer.content if record.answer else None
        record = replace(record, messages=(*record.prompt, replace(record.answer, reasoning="")))
        rendering = self._finder.renderings(record, [len(record.prompt)], to_the_end=False)[-1]
        ids, ((first, end),) = self._tokens.locate(rendering)
        return str(self._tokenizer.decode(ids[first : end - 1]))

    def reply_text(self, record: Record) -> str:
        """Return what the template writes for the record's answer, without the end token."""
        if record.answer is None:
            raise RecordError("the record has no answer.\nEnd it with the assistant's turn.")
        return self._finder.reply(record)

    def _token_ids(self, prompt: tuple[int, ...], completion: tuple[int, ...]) -> Encoded:
        ids, limit = np.array(prompt + completion, np.int32), self._config.max_seq_len
        if self._config.media and not self._config.media.feature_tokens.isdisjoint(prompt + completion):
            raise RecordError(
                "the token ids hold an image's or a video's tokens, and such a record carries no media.\n"
                "Give it as messages with images or videos."
            )
        sample = Sample(ids, (np.arange(len(ids)) >= len(prompt)).astype(np.float32))
        if len(ids) <= limit:
            return Encoded([sample], Flag(0), len(ids))
        if self._config.too_long in ("auto", "error"):
            raise self._too_long(len(ids))
        if self._config.too_long == "shorten":
            return Encoded([sample], Flag.TOO_LONG, len(ids))
        kept = self._config.too_long == "cut" and len(prompt) < limit
        return Encoded([sample.head(limit)] if kept else [], Flag.TOO_LONG | Flag.LOST_TARGETS, len(ids))

    def _text(self, text: str, flags: Flag) -> Encoded:
        end, limit, policy = self._tokenizer.eos_token_id, self._config.max_seq_len, self._config.too_long
        if end is None:
            raise DataError(
                "plain text needs an end token, and the tokenizer has none.\nSet model.eos_token."
            )
        if not text.strip():
            return Encoded([], flags)
        plain = self._tokens.plain(text)
        ids = np.array(plain if plain[-1:] == [end] else [*plain, end], np.int32)
        if len(ids) > limit and policy == "auto":
            limit = self._config.text_piece_len
        # Pieces overlap by one token, so that each one's first is learned in the piece before.
        starts = range(0, len(ids) - 1, limit - 1)
        if len(ids) > limit:
            if policy == "error":
                raise self._too_long(len(ids))
            flags |= Flag.SPLIT if policy == "auto" else Flag.TOO_LONG | Flag.LOST_TARGETS
            starts = starts[: {"auto": len(starts), "drop": 0}.get(policy, 1)]
        pieces = [ids[start : start + limit] for start in starts]
        samples = [Sample(piece, (np.arange(len(piece)) > 0).astype(np.float32)) for piece in pieces]
        return Encoded(samples, flags, len(ids), frozenset([end]))

    def _conversation(self, record: Record, flags: Flag) -> Encoded:
        if any(m.role == "tool" for m in record.messages) and self._tags_results:
            record = without_result_tags(record)
        messages, train_on_all = record.messages, self._config.train_on == "all"
        flags |= Flag.CONVERSATION
        # Only the newer tokenizers have this setting.
        if Flag.SPECIAL_TEXT in flags and vars(self._tokenizer).get("sanitize_control_tokens"):
            raise RecordError(
                "a message holds a special token's text, which this tokenizer escapes.\nRemove it."
            )
        if train_on_all and any(m.weight != 1 for m in messages if m.role != "assistant"):
            raise RecordError(
                "a turn that is not the assistant's has a weight, which data.train_on=all cannot apply.\n"
                "Remove the weight, or use data.train_on=assistant."
            )
        answers = [index for index, message in enumerate(messages) if message.role == "assistant"]
        answers = answers[-1:] if self._config.train_on == "last_turn" else answers
        learned = [turn for turn in answers if messages[turn].weight > 0 or train_on_all]
        if not learned and not train_on_all:
            return Encoded([], flags)
        if not self._config.old_rules:
            refuse_rendered(record, self._markers)
            if record.label is not False:  # To say nothing is a good example of a bad answer.
                _refuse_blank_answers(messages, learned, self._dialect.tags)
        elif any(
            not (messages[t].content.strip() or messages[t].reasoning or messages[t].tool_calls)
            for t in learned
        ):
            flags |= Flag.EMPTY_ANSWER
        expansion = MediaExpansion(record, self._config.media) if self._config.media else None
        given, record = record, expansion.record if expansion else record

        def trial(finder: TurnFinder, changed: Record) -> list[Rendering]:
            found = finder.renderings(changed, learned, to_the_end=train_on_all)
            for rendering in found:
                self._tokens.locate(rendering)
            return found

        try:
            renderings = self._finder.renderings(record, learned, to_the_end=train_on_all)
        except TemplateError as error:
            if given.reasoning_from_column and not self._finder.has_reasoning_tags:
                return self._conversation(_with_reasoning_as_text(given), flags | Flag.REASONING_AS_TEXT)
            if self._config.on_error == "skip":  # only the cause is listed
                raise
            raise RecordError(f"{error}\n{self._adviser.for_refusal(record, trial)}") from None
        if train_on_all and any(messages[s.turn].weight != 1 for r in renderings[:-1] for s in r.spans):
            raise RecordError(
                "a turn that the template rewrites has a weight, which data.train_on=all cannot apply.\n"
                "Remove the weight, or use data.train_on=assistant."
            )
        if any(m.name and m.name not in renderings[-1].text for m in messages):
            flags |= Flag.NAME_UNSEEN
        samples, longest, end_tokens = [], 0, set[int]()
        for rendering in renderings:
            whole = train_on_all and rendering is renderings[-1]
            if not rendering.spans and not whole:
                continue
            flags |= Flag.SPECIAL_TEXT if rendering.quoted else Flag(0)
            ids, ranges, media = (
                self._with_media(rendering, expansion) if expansion else (*self._tokens.locate(rendering), [])
            )
            sample = Sample(
                np.array(ids, np.int32),
                np.full(len(ids), whole, np.float32),
                media=tuple(a for a, _ in media),
            )
            for _, (first, end) in media:
                sample.weights[first:end] = 0
            for span, (first, end) in zip(rendering.spans, ranges, strict=True):
                sample.weights[first:end] = messages[span.turn].weight
                end_tokens.add(ids[end - 1])
            sample.weights[:1] = 0
            longest = max(longest, len(sample))
            if len(sample) > self._config.max_seq_len and self._config.too_long == "shorten" and not media:
                flags |= Flag.TOO_LONG
            elif len(sample) > self._config.max_seq_len:
                kept = self._truncated_length(sample, [end for _, end in ranges])
                # An image or a video is kept whole or not at all.
                kept = min([kept, *(first for _, (first, end) in media if end > kept)])
                sample = replace(sample, media=tuple(a for a, (_, end) in media if end <= kept))
                flags |= Flag.TOO_LONG | (Flag.LOST_TARGETS if sample.weights[kept:].any() else Flag(0))
                sample = sample.head(kept)
            if sample.weights.any():
                samples.append(sample)
        if Flag.TOO_LONG in flags and self._config.too_long == "drop":
            samples = []
        flags |= Flag.PER_TURN if len(samples) > 1 else Flag(0)
        shown = ""
        if samples and (prompts := next((r.off_prompt for r in renderings if r.off_prompt), None)):
            flags |= Flag.OFF_PROMPT
            if not self._has_shown_prompts:
                shown, self._has_shown_prompts = self._adviser.for_other_prompt(record, trial, *prompts), True
        return Encoded(samples, flags, longest, frozenset(end_tokens), shown)

    def _with_media(
        self, rendering: Rendering, expansion: MediaExpansion
    ) -> tuple[list[int], Ranges, list[tuple[Attachment, tuple[int, int]]]]:
        """Return what `TextTokenizer.locate` does, and each medium with its range of tokens."""
        expanded, attachments = expansion.expanded(rendering)
        (ids, ranges), turns = self._tokens.locate(expanded), len(rendering.spans)
        rendering.off_prompt = expanded.off_prompt
        ids, ranges = expansion.escape_control_tokens(ids, ranges, ranges[turns:], self._tokens.as_text)
        return ids, ranges[:turns], list(zip(attachments, ranges[turns:], strict=True))

    def _truncated_length(self, sample: Sample, turn_ends: list[int]) -> int:
        """Return the length to keep of a sample that is too long. `auto` keeps only whole turns."""
        if self._config.too_long in ("error", "shorten"):  # Media cannot be shortened.
            raise self._too_long(len(sample))
        limit = self._config.max_seq_len
        return (
            limit if self._config.too_long == "cut" else max([0, *(end for end in turn_ends if end <= limit)])
        )

    def _too_long(self, length: int) -> RecordError:
        return RecordError(
            f"the record has {length} tokens, over data.max_seq_len={self._config.max_seq_len}.\n"
            "Raise that, or set data.too_long to cut or drop."
        )


def _with_reasoning_as_text(record: Record) -> Record:
    *earlier, last = record.messages
    last = replace(
        last, content=f"<think>\n{last.reasoning.strip()}\n</think>\n\n{last.content}", reasoning=""
    )
    return replace(record, messages=(*earlier, last), reasoning_from_column=False)


def _refuse_blank_answers(messages: Sequence[Message], learned: Sequence[int], tags: Tags | None) -> None:
    """Raise if one of the `learned` turns has neither a call nor text after its reasoning."""
    for turn in learned:
        message = messages[turn]
        if message.tool_calls or message.weight == 0:
            continue
        thought = (tags or THINK).thought(message.for_template())
        # A thought may have a turn of its own, before the one with the answer.
        goes_on = turn + 1 < len(messages) and messages[turn + 1].role == "assistant"
        said = message.content if thought is None else thought.answer + (thought.text if goes_on else "")
        if not _VISIBLE.search(said):
            lacks = "has reasoning and a blank answer" if thought and thought.text else "is blank"
            raise RecordError(
                f"turn {turn + 1} (assistant) {lacks}, which would teach the model to say nothing.\n"
                "Write the answer in, or remove the record."
            )
