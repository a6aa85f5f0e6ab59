"""The settings that decide which tokens are learned, and in what order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any, Literal

from hp_data.errors import DataError
from hp_data.schema import MediaReader

READER_VERSION = 3  # It is raised whenever a release gives other tokens, or another split, for some data.
LearnFrom = Literal["answers", "pairs", "labels", "prompts"]
DEFAULT_LENGTH = 8192


@dataclass(frozen=True)
class Source:
    """A file, folder, glob, URL, `hf://` data set, `iceberg://` table or address from `save_records`.

    If any source has a `weight`, each one's share of the records drawn is its weight (1 if it has none) over
    their sum. Otherwise each record comes once an epoch.
    """

    address: str
    weight: float | None = None
    name: str | None = None


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """The settings for tokenizing and ordering records. Most are the `data.*` keys of the same name."""

    max_seq_len: int = DEFAULT_LENGTH
    limit_is_context: bool = False  # `max_seq_len` is the model's context, and nobody asked for a limit
    too_long: Literal["auto", "cut", "shorten", "drop", "error"] = "auto"
    on_error: Literal["error", "skip"] = "error"
    train_on: Literal["assistant", "last_turn", "all"] = "assistant"
    # What a record gives: its answers, a pair of samples, samples with a label, or its prompt.
    learn_from: LearnFrom = "answers"
    columns: Mapping[str, str] | Mapping[str, Any] = field(default_factory=dict)
    ignore_columns: Sequence[str] = ()
    encoding: str | None = None
    sheet: str | None = None
    text_unit: Literal["line", "paragraph", "file"] | None = None
    max_records: int | None = None
    system: str | None = None
    strip_reasoning: bool = False
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    today: date = field(default_factory=date.today)  # for templates that print the date
    stop_token_ids: tuple[int, ...] = ()  # what generation stops on, beside the tokenizer's end token
    # For a reward model's pairs, the pad token. It is a sample's one target, after its last other token.
    scored_before: int | None = None
    deduplicate: bool = False
    eval_fraction: float = 0.0
    shuffle: bool = True
    seed: int = 42
    media: MediaReader | None = None  # from hp-data-vlm; without it, a record with media is refused
    reader_version: int = READER_VERSION  # a resumed run keeps the one that it began with

    @property
    def old_rules(self) -> bool:
        """Whether a run from before reader version 3 is resumed, which must get the tokens that it had."""
        return self.reader_version < 3

    @property
    def refuses_long_records(self) -> bool:
        """Whether a record that would lose targets at the limit is a bad one."""
        return self.too_long == "error" or (self.too_long == "auto" and self.limit_is_context)

    @property
    def text_piece_len(self) -> int:
        """The length of the samples into which `too_long=auto` splits plain text that is over the limit."""
        # Attention's cost grows with the square of the length, and such a text is split in any case.
        return min(self.max_seq_len, DEFAULT_LENGTH) if self.limit_is_context else self.max_seq_len

    def __post_init__(self) -> None:
        for key, value, choices in (
            ("too_long", self.too_long, ("auto", "cut", "shorten", "drop", "error")),
            ("on_error", self.on_error, ("error", "skip")),
            ("train_on", self.train_on, ("assistant", "last_turn", "all")),
            ("learn_from", self.learn_from, ("answers", "pairs", "labels", "prompts")),
            ("text_unit", self.text_unit or "line", ("line", "paragraph", "file")),
        ):
            if value not in choices:
                raise DataError(f"data.{key}={value} is unknown.\nUse {', '.join(choices)}.")
        if self.train_on == "all" and self.learn_from != "answers":
            raise DataError(
                "data.train_on=all makes targets of the prompt, and only answers are compared.\nRemove it."
            )
        if isinstance(self.ignore_columns, str):
            object.__setattr__(self, "ignore_columns", (self.ignore_columns,))
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise DataError(
                f"data.encoding={self.encoding} is unknown.\n"
                "Use one of Python's names, such as cp1252 or gb18030."
            ) from None
        if self.max_records is not None and self.max_records < 1:
            raise DataError(f"data.max_records={self.max_records} leaves no record.\nRaise it.")
        if self.max_seq_len < 2:
            raise DataError(f"data.max_seq_len={self.max_seq_len} leaves no room for a target.\nRaise it.")
        if not 0 <= self.eval_fraction < 1:
            raise DataError(
                f"data.eval_fraction={self.eval_fraction} is out of range.\nGive 0 or more, below 1."
            )
