"""Encodes records that are in memory, without the token cache."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from hp_base import counted, first_line
from hp_data.config import DataConfig
from hp_data.encoding.advice import OFF_PROMPT
from hp_data.encoding.encoder import Encoded, Flag
from hp_data.encoding.post_training import encoder_for
from hp_data.encoding.prompt_settings import PromptSettings
from hp_data.errors import RecordError, bad_record
from hp_data.parsing.reading import parser_for
from hp_data.schema import Attachment, MemoryOrigin, Origin, Record, Sample
from hp_data.sources.memory import memory_rows, plain_row


@dataclass(frozen=True)
class EncodedRecords:
    """The result of `RecordEncoder.encode`."""

    samples: list[Sample]  # in order; each one's `record` is the index of its record
    end_tokens: list[int]  # the tokens that the samples teach to end with, which generation must stop on
    prompt_settings: PromptSettings = field(default_factory=PromptSettings)


class RecordEncoder:
    """Turns records of any known shape into the samples that `load_dataset` would make of them.

    A record may also be `{prompt_ids, completion_ids}`. It gives one sample whose targets are the
    completion, and its other columns are ignored.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: DataConfig) -> None:
        self._config = config
        self._parser = parser_for(config, prefer_token_ids=True)
        self._encoder = encoder_for(tokenizer, config)

    def __call__(self, record: Mapping[str, Any]) -> list[Sample]:
        """Return one record's samples, which may be none. A bad record raises RecordError."""
        return self._encode(self._parser.parse(plain_row(record), Origin("."))).samples

    def encode(self, records: Any, *, name: str = "records") -> EncodedRecords:
        """Encode a list of dicts, a `datasets.Dataset` or a pandas DataFrame, which errors call `name`.

        A record that is bad, gives no sample or loses targets raises DataError. Where the config's `on_error`
        or `too_long` asks to skip, drop or cut such records instead, one warning counts them. Another shows
        the first answer that this encoder meets which does not follow its served prompt.
        """
        samples, end_tokens, settings = list[Sample](), set[int](), PromptSettings()
        losses: dict[str, list[str]] = {}  # for each kind of loss, the records that it befell
        limit = f"data.max_seq_len={self._config.max_seq_len}"
        for index, row in enumerate(memory_rows(records, name)):
            origin = MemoryOrigin(name, row=index + 1)
            try:
                record = self._parser.parse(row, origin)
                encoded = self._encode(record)
                self._refuse_unasked_loss(encoded)
            except RecordError as error:
                if self._config.on_error != "skip":
                    raise bad_record(origin, str(error)) from None
                losses.setdefault("[was|were] skipped", []).append(f"{origin}: {first_line(error)}")
                continue
            outcomes = list(record.warnings)
            if Flag.EQUAL_ANSWERS in encoded.flags:
                outcomes.append("[was|were] left out for having two equal answers")
            elif Flag.LABELLED_BAD in encoded.flags and not encoded.samples:
                outcomes.append("[was|were] left out for being labelled bad")
            elif not encoded.samples:
                outcomes.append(f"[was|were] dropped for being over {limit}")
            elif Flag.LOST_TARGETS in encoded.flags or (
                Flag.TOO_LONG in encoded.flags and self._config.too_long == "shorten"
            ):
                outcomes.append(f"[was|were] cut to {limit}")
            for outcome in outcomes:
                losses.setdefault(outcome, []).append(str(origin))
            if encoded.off_prompt:
                warnings.warn(f"{origin} has {OFF_PROMPT}\n{encoded.off_prompt}", stacklevel=2)
            samples += [replace(sample, record=index) for sample in encoded.samples]
            end_tokens |= encoded.end_tokens
            if encoded.samples:
                settings.count(record, self._config.system)
        if losses:
            counts = (
                f"{counted(len(places), 'record', loss)} (first: {places[0]})"
                for loss, places in losses.items()
            )
            warnings.warn("; ".join(counts), stacklevel=2)
        return EncodedRecords(samples, sorted(end_tokens), settings)

    def samples(self, record: Record) -> list[Sample]:
        """Return the samples of a record that is parsed already. A bad one raises RecordError."""
        return self._encode(record).samples

    def question(self, row: Mapping[str, Any], origin: Origin) -> Record:
        """Parse a record that is to be answered, and not learned. A bad one raises RecordError."""
        return parser_for(self._config, prefer_token_ids=True, to_learn=False).parse(plain_row(row), origin)

    def prompt(self, record: Record) -> tuple[list[int], list[Attachment]]:
        """Return the tokens that an answer to the record would follow, and their media."""
        with self._forgetting_files():
            return self._encoder.prompt(record)

    def prompt_text(self, record: Record) -> str:
        """Return the text that the chat template gives for the turns before the answer, and any prefill."""
        return self._encoder.served(record).text

    def answer(self, record: Record) -> str | None:
        """Return the record's own answer, without reasoning. Its calls are as the template writes them."""
        return self._encoder.answer(record)

    def reply_text(self, record: Record) -> str:
        """Return what a model that had learned the record's answer would generate, without the end token.

        That is its reasoning, content and calls with the template's markup, from the end of the served
        prompt. An answer that the template cannot write raises RecordError.
        """
        return self._encoder.reply_text(record)

    def _encode(self, record: Record) -> Encoded:
        with self._forgetting_files():
            return self._encoder(record)

    @contextmanager
    def _forgetting_files(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._config.media:
                # Only the token cache needs this list, which would otherwise grow with every record.
                self._config.media.files_seen()

    def _refuse_unasked_loss(self, encoded: Encoded) -> None:
        if Flag.LOST_TARGETS in encoded.flags and self._config.too_long == "auto":
            raise RecordError(
                f"the conversation has {encoded.length} tokens, and would lose targets at "
                f"data.max_seq_len={self._config.max_seq_len}.\n"
                f"Set data.max_seq_len={encoded.length}, or data.too_long to cut or drop."
            )
