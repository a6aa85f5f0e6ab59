"""The sections on the model and the data."""

# ruff: noqa: RUF012  (pydantic copies defaults)

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from hp_trainer.config.values import (
    NUMBER,
    OFF,
    ONE_OR_MANY,
    Auto,
    BelowOne,
    Count,
    NotNegative,
    Positive,
    Regex,
    Section,
    Text,
    Whole,
)


class Model(Section):
    """The model to start from, and what of it trains."""

    name_or_path: Text
    """A model or an [adapter](models.md#going-on-from-an-adapter), on the Hub or in a folder; `--model`."""
    revision: Text | None = None
    """A commit or branch on the Hub."""
    trust_remote_code: bool = False
    """Let the model's own Python files run."""
    from_scratch: bool = False
    """Start from random weights, seeded by `training.seed`."""
    chat_template: Text | None = None
    """`chatml`, Jinja text, a Jinja file, or another model. Unset, the model's own."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Template variables such as `enable_thinking`. They override the model's defaults, and a record's own
    override them.
    """
    new_tokens: Annotated[list[Text], ONE_OR_MANY] = []
    """Tokens to add. The embedding and the head grow to fit."""
    eos_token: Text | None = None
    """Another end token, which is added if it is new."""
    freeze: Annotated[list[Regex] | None, ONE_OR_MANY] = None
    """Regexes of parameter names to freeze. Unset, only a vision tower."""
    quantization: Literal["auto", "none", "nf4"] = "auto"
    """The format of LoRA's [frozen weights](memory.md#quantized-weights). `auto` keeps the checkpoint's."""
    activation_checkpointing: Literal["auto", "none", "selective", "full", "offload"] = "auto"
    """Recompute layers in the backward pass. `selective` keeps the results of matmuls and attention, and
    `offload` keeps each layer's input [on the host](memory.md#long-records).
    """
    mlp_chunk_tokens: Auto | Whole = "auto"
    """Run MLPs on slices of this many tokens; 0 is off."""
    tower_cache_gb: Auto | NotNegative = "auto"
    """Each rank's host memory for [a frozen vision tower's results](vision.md#what-trains)."""
    mtp_depth: Annotated[int, Field(ge=0, le=16), NUMBER] = 0
    """The depth of [multi-token prediction](models.md#losses)."""


class Source(Section):
    source: Text
    """One listed source's address."""
    weight: Positive | None = None
    """Its share of the records drawn. Without weights, each record comes once an epoch."""
    name: Text | None = None
    """Its name in `training/loss/NAME`. Unset, its file's."""


def _as_sources(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [{"source": item} if isinstance(item, str) else item for item in value]
    return [value] if isinstance(value, dict) else value


Sources = Annotated[Text | Annotated[list[Source], Field(min_length=1)], BeforeValidator(_as_sources)]


def _no_bare_placeholder(mapping: dict[str, JsonValue]) -> dict[str, JsonValue]:
    # YAML reads an unquoted {name} as a mapping without a value.
    if not mapping or None in mapping.values():
        raise ValueError('should have a value for each key, and a pattern such as "{name}" in quotes')
    for inner in mapping.values():
        for item in inner if isinstance(inner, list) else [inner]:
            if isinstance(item, dict):
                _no_bare_placeholder(item)
    return mapping


def _as_label(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else value


_Labels = Annotated[list[Annotated[Text, BeforeValidator(_as_label)]], Field(min_length=2, max_length=10_000)]
_Patterns = Annotated[list[Text], Field(min_length=1)]
Column = Text | _Patterns | Annotated[dict[str, JsonValue], AfterValidator(_no_bare_placeholder)] | None


class Columns(Section):
    system: Column = None
    """The system message."""
    user: Column = None
    """The user's turn. Each key takes a [column, a pattern or a mapping](shapes.md#mapping-columns)."""
    assistant: Column = None
    """The answer."""
    reasoning: Column = None
    """The reasoning before the last answer."""
    chosen: Column = None
    """The better answer of a [preference pair](preferences.md#data)."""
    rejected: Column = None
    """The worse one, which fine-tuning refuses."""
    label: Column = None
    """Whether the answer is good. Fine-tuning skips bad ones; KTO learns from both."""
    messages: Column = None
    """A whole conversation."""
    tools: Column = None
    """The tools."""
    text: Column = None
    """Plain text."""
    images: Column = None
    """The record's images."""
    videos: Column = None
    """The record's videos."""


class Data(Section):
    """See [Data](data.md). The last six keys are for [images and video](vision.md)."""

    source: Sources
    """A file, folder, glob, URL, Hub data set or `iceberg://` table, or a list of them; `--data`. From
    Python, also [records in memory](python.md#data-in-memory).
    """
    eval_source: Sources | None = None
    """Evaluation data, given like `source`."""
    eval_fraction: BelowOne = 0.0
    """The share of each source to [hold out](data.md#held-out-records); 0 is none. Unset,
    [chosen](defaults.md#evaluation).
    """
    labels: Annotated[Literal["auto", "off"] | _Labels, OFF] = "auto"
    """A [classifier's](classification.md) labels. `auto` takes the distinct answers, if they are few, short
    and not numbers.
    """
    encoding: Text | None = None
    """Text files' encoding, such as `cp1252`. Unset, UTF-8 or UTF-16."""
    sheet: Text | None = None
    """A workbook's sheet. Unset, the only one with data."""
    text_unit: Literal["line", "paragraph", "file"] | None = None
    """A text file's record. Unset, each line, and a Markdown file whole."""
    max_records: Count | None = None
    """How many records to read from each source's start."""
    columns: Columns = Columns()
    ignore_columns: Annotated[list[Text], ONE_OR_MANY] = []
    """[Columns to leave out](shapes.md#columns-that-are-not-used)."""
    system: str | None = None
    """A system message for records without one. Unset, the model's [trained
    prompt](serving.md#the-trained-prompt).
    """
    strip_reasoning: bool = False
    """Leave the reasoning out of every answer."""
    deduplicate: bool = False
    """Drop records that repeat an earlier one's tokens."""
    max_seq_len: Annotated[int, Field(ge=2), NUMBER] | None = None
    """The most tokens in a sample. Unset, [the model's context](data.md#long-records)."""
    too_long: Literal["auto", "cut", "shorten", "drop", "error"] = "auto"
    """What becomes of a [longer record](data.md#long-records)."""
    on_error: Literal["error", "skip"] = "error"
    """`skip` passes over bad records, and lists them."""
    train_on: Literal["assistant", "last_turn", "all"] = "assistant"
    """The targets: every assistant turn, the last one, or every token."""
    tool_format: Literal["template", "hermes"] = "template"
    """`hermes` writes tools, calls and reasoning as text, for templates without them."""
    shuffle: bool = True
    """Shuffle anew in each epoch."""
    streaming: bool = False
    """Read and tokenize `source` [while training](streams.md), in bounded memory."""
    shuffle_buffer: Annotated[int, Field(ge=1, le=10_000_000), NUMBER] = 10_000
    """The records that a stream shuffles at a time."""
    packing: bool = True
    """false puts one sample in each micro-batch; the result is the same."""
    share_prefixes: Auto | bool = "auto"
    """Compute once the [prefixes](prefixes.md) that a step's samples share; the result is the same."""
    media: Auto | bool = "auto"
    """Whether the model's processor and tower are used. In hp-post-train, `auto` goes by the data."""
    media_root: Text | None = None
    """Where relative paths start. Unset, the data file's folder."""
    processor: dict[str, JsonValue] = {}
    """Image processor settings, such as `{do_image_splitting: false}`; those for video go under
    `video_processor`.
    """
    max_image_tokens: Count | None = None
    """Lowers the processor's resolution or tiling until an image fits."""
    video_frames: Annotated[int, Field(ge=1, le=16_384), NUMBER] | None = None
    """The processor's `num_frames`. Unset, as the processor samples."""
    fetch_urls: bool = False
    """Download media from http(s) URLs."""

    @property
    def about_reading(self) -> dict[str, Any]:
        """The keys that turn a file into records, as `hp_data.DataConfig` takes them."""
        keys = {
            "encoding",
            "sheet",
            "text_unit",
            "max_records",
            "columns",
            "ignore_columns",
            "system",
            "strip_reasoning",
            "on_error",
        }
        return self.model_dump(include=keys, exclude_none=True)

    @property
    def media_key(self) -> str | None:
        """The first key that is set and needs a media reader."""
        columns = {"columns.images": self.columns.images, "columns.videos": self.columns.videos}
        given = {"media": self.media is True} | self.about_media | columns
        return next((key for key, value in given.items() if value), None)

    @property
    def about_media(self) -> dict[str, Any]:
        return self.model_dump(
            include={"media_root", "processor", "max_image_tokens", "video_frames", "fetch_urls"}
        )
