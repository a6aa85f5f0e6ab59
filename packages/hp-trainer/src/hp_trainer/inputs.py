"""From the config to the model's source, its tokenizer and the tokenized data."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any, Protocol

from transformers import PreTrainedTokenizerBase

from hp_data import DataConfig, Dataset, MediaReader, Source, adapt_tokenizer, load_dataset
from hp_models import VISION, Family, ModelSource, TokenizerEdits
from hp_trainer.app import App
from hp_trainer.config import schema
from hp_trainer.config.schema import Config
from hp_trainer.errors import InputError

_LONGEST_BY_DEFAULT = 8192


class Processor(MediaReader, Protocol):
    """What an app's `media` makes."""

    tokenizer: PreTrainedTokenizerBase
    edited_files: dict[str, dict[str, Any]]

    @property
    def settings(self) -> str: ...


@dataclass(frozen=True)
class Inputs:
    source: ModelSource
    tokenizer: PreTrainedTokenizerBase
    dataset: Dataset
    edits: TokenizerEdits
    media: Processor | None

    @property
    def untrained_tokens(self) -> list[int]:
        """Tokens that the source cannot have learned: the new ones, and the template's in a base model.

        A base model is one that was given another template, or that does not stop where a turn ends.
        """
        tokens = {token["id"] for token in self.edits.added_tokens}
        if self._is_base:
            template, added = str(self.tokenizer.chat_template), self.tokenizer.added_tokens_decoder
            tokens |= {i for i, token in added.items() if token.content.strip() and token.content in template}
            tokens |= set(self.edits.end_tokens)
        return sorted(token for token in tokens if token <= self.dataset.largest_token)

    @property
    def _is_base(self) -> bool:
        # A prelude for tools leaves the model's own template inside.
        own = self.source.tokenizer.chat_template
        own = own["default"] if isinstance(own, dict) else own
        replaced = self.edits.chat_template is not None and (
            not own or own not in str(self.edits.chat_template)
        )
        return replaced or not set(self.edits.end_tokens) <= set(self.source.stop_token_ids)


def open_model(model: schema.Model) -> ModelSource:
    return ModelSource(model.name_or_path, revision=model.revision, trust_remote_code=model.trust_remote_code)


def open_media(config: Config, source: ModelSource, app: App | None) -> Processor | None:
    """From here on, the source's tokenizer is its processor's."""
    data = config.data
    if app is None or app.media is None:
        given = data.about_media | {
            "columns.images": data.columns.images,
            "columns.videos": data.columns.videos,
        }
        if key := next((key for key, value in given.items() if value), None):
            raise InputError(
                f"data.{key} is about media, and this command trains on text.\nRemove it, or use hp-vlm-sft."
            )
        return None
    if source.config.model_type not in VISION:
        raise InputError(
            f"{source.name} is a {source.config.model_type}, and media is supported for "
            f"{', '.join(VISION)}.\n"
            "Name such a model; hp-text-sft trains on text."
        )
    if data.tool_format != "template":
        raise InputError(
            "data.tool_format=hermes writes text, and this model's template takes parts.\nLeave it out."
        )
    if config.model.chat_template == "chatml":
        raise InputError(
            "model.chat_template=chatml has no place for media.\nName a vision-language model's template."
        )
    media = app.media(source.folder, data.about_media, source.trust_remote_code)
    source.tokenizer = media.tokenizer
    return media


def read_inputs(config: Config, today: date, app: App | None) -> Inputs:
    model, data = config.model, config.data
    source = open_model(model)
    media = open_media(config, source, app)
    family, tokenizer = Family.of(source.config), source.tokenizer
    if model.chat_template or model.new_tokens or model.eos_token or data.tool_format != "template":
        tokenizer = copy.deepcopy(tokenizer)
        adapt_tokenizer(
            tokenizer,
            chat_template=model.chat_template,
            new_tokens=model.new_tokens,
            eos_token=model.eos_token,
            tool_format=data.tool_format,
        )
    settings = DataConfig(
        max_seq_len=data.max_seq_len or min(family.max_positions or _LONGEST_BY_DEFAULT, _LONGEST_BY_DEFAULT),
        too_long=data.too_long,
        on_error=data.on_error,
        train_on=data.train_on,
        columns=data.columns.model_dump(exclude_none=True),
        system=data.system,
        template_kwargs=model.chat_template_kwargs,
        today=today,
        stop_token_ids=source.stop_token_ids,
        eval_fraction=data.eval_fraction,
        shuffle=data.shuffle,
        seed=config.training.seed,
        media=media,
    )
    dataset = load_dataset(
        _sources(data.source), tokenizer, settings, eval_sources=_sources(data.eval_source)
    )
    edits = TokenizerEdits.between(source.tokenizer, tokenizer, dataset.end_tokens)
    edits = replace(edits, processor_files=media.edited_files) if media else edits
    if family.max_positions and dataset.longest > family.max_positions and not family.extrapolates:
        raise InputError(
            f"a sample has {dataset.longest} tokens, and {source.name} has "
            f"{family.max_positions} positions.\n"
            f"Set data.max_seq_len={family.max_positions} or less."
        )
    if dataset.largest_token >= max(family.vocab_size, edits.min_vocab_size):
        token = tokenizer.convert_ids_to_tokens(dataset.largest_token)
        raise InputError(
            f"the data holds the token {token!r} (id {dataset.largest_token}), and {source.name} embeds only "
            f"{family.vocab_size}.\nUse the model's own tokenizer; model.new_tokens adds tokens to both."
        )
    return Inputs(source, tokenizer, dataset, edits, media)


def with_addresses(config: Config, change: Callable[[str], str]) -> Config:
    """The config with `change` applied to each data source's address."""

    def changed(sources: str | list[schema.Source] | None) -> str | list[schema.Source] | None:
        if isinstance(sources, list):
            return [source.model_copy(update={"source": change(source.source)}) for source in sources]
        return sources and change(sources)

    update = {"source": changed(config.data.source), "eval_source": changed(config.data.eval_source)}
    return config.model_copy(update={"data": config.data.model_copy(update=update)})


def repeatable(config: Config, source: ModelSource) -> Config:
    """The config with the model's revision pinned, and paths that hold from any folder."""

    def absolute(path: str) -> str:
        return path if "://" in path else str(Path(path).expanduser().absolute())

    model = {"revision": source.revision} if source.revision else {"name_or_path": absolute(source.name)}
    if (template := config.model.chat_template) not in (None, "chatml") and Path(
        str(template)
    ).expanduser().exists():
        model["chat_template"] = absolute(str(template))
    data = config.data.model_copy(
        update={"media_root": config.data.media_root and absolute(config.data.media_root)}
    )
    update = {
        "model": config.model.model_copy(update=model),
        "data": data,
        "output_dir": absolute(str(config.output_dir)),
    }
    return with_addresses(config.model_copy(update=update), absolute)


def _sources(sources: str | list[schema.Source] | None) -> list[Source]:
    if isinstance(sources, str):
        return [Source(sources)]
    return [Source(source.source, source.weight, source.name) for source in sources or ()]
