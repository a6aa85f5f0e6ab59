"""A model's files and its tokenizer, adapted as the config says."""

import copy
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any, Protocol

from transformers import PreTrainedTokenizerBase

from hp_base import InputError
from hp_data import (
    READER_VERSION,
    DataConfig,
    DataError,
    LearnFrom,
    MediaReader,
    RecordEncoder,
    adapt_tokenizer,
)
from hp_eval import PromptFormat
from hp_models import (
    VISION,
    Family,
    ModelSource,
    PromptDefaults,
    TokenizerEdits,
    is_classifier,
    special_text_tokens,
    with_vision_tower,
)
from hp_trainer.checkpoint.migrations import with_servable_template
from hp_trainer.config.limits import check_lora_rank
from hp_trainer.config.schema import Config
from hp_trainer.config.sections.model_and_data import Model

_LONGEST_BY_DEFAULT = 8192
_SMALLEST_CHAT: Mapping[str, Any] = {
    "messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
}


class Processor(MediaReader, Protocol):
    """What an app's `media` factory returns."""

    tokenizer: PreTrainedTokenizerBase
    processor: Any
    edited_files: dict[str, dict[str, Any]]

    @property
    def settings(self) -> str: ...


MediaFactory = Callable[[Path, dict[str, Any], bool], Processor]


@dataclass(frozen=True)
class Preprocessor:
    """All that is needed to turn records into samples for one model. No weights are loaded for it."""

    source: ModelSource
    tokenizer: PreTrainedTokenizerBase  # with the config's template and new tokens
    media: Processor | None
    settings: DataConfig
    new_tokens: Collection[str] = ()

    @classmethod
    def open(
        cls,
        config: Config,
        today: date,
        make_media: MediaFactory | None,
        reader_version: int = READER_VERSION,
        learn_from: LearnFrom = "answers",
    ) -> "Preprocessor":
        """Open the config's model. One that hp trained brings its system prompt and template variables."""
        model, data = config.model, config.data
        source = open_model(model)
        media = open_media(config, source, make_media)
        tokenizer, inherited = source.continued_tokenizer or source.tokenizer, source.prompt_defaults()
        if model.chat_template or model.new_tokens or model.eos_token or data.tool_format != "template":
            tokenizer = copy.deepcopy(tokenizer)
            adapt_tokenizer(
                tokenizer,
                chat_template=model.chat_template,
                new_tokens=model.new_tokens,
                eos_token=model.eos_token,
            )
            # The new template may be an export's too, and Hermes' prelude must not come before its defaults.
            inherited = PromptDefaults.take_from(tokenizer).over(inherited)
            adapt_tokenizer(tokenizer, tool_format=data.tool_format)
        positions = Family.of(source.config).max_positions or _LONGEST_BY_DEFAULT
        settings = DataConfig(
            max_seq_len=data.max_seq_len or min(positions, _LONGEST_BY_DEFAULT),
            too_long=data.too_long,
            train_on=data.train_on,
            learn_from=learn_from,
            template_kwargs=model.chat_template_kwargs,
            today=today,
            stop_token_ids=source.stop_token_ids,
            eval_fraction=data.eval_fraction,
            shuffle=data.shuffle,
            seed=config.training.seed,
            media=media,
            reader_version=reader_version,
            scored_before=_pad_token(source, tokenizer) if config.head == "score" else None,
            **data.about_reading,
        )
        # A run that an earlier release began did not inherit them.
        settings = with_prompt_defaults(settings, PromptDefaults() if settings.old_rules else inherited)
        return cls(source, tokenizer, media, settings, model.new_tokens)

    def edits(
        self,
        end_tokens: Collection[int],
        system_prompt: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        learned_tokens: Collection[int] = (),
    ) -> TokenizerEdits:
        """Return how the export's tokenizer differs from the source's, once it has learned `end_tokens`.

        `system_prompt` and `template_kwargs` are the records' own, and `learned_tokens` are their targets.
        """
        edits = TokenizerEdits.between(self.source.tokenizer, self.tokenizer, end_tokens)
        settings = self.settings
        special = special_text_tokens(self.tokenizer, {*edits.end_tokens, *self.source.stop_token_ids})
        printed = [text for i, text in special.items() if i in learned_tokens or text in self.new_tokens]
        edits = replace(
            edits,
            processor_files=self.media.edited_files if self.media else {},
            system_prompt=system_prompt or settings.system,
            template_kwargs={**settings.template_kwargs, **(template_kwargs or {})},
            scored_before=settings.scored_before,
            printed_tokens=sorted({*edits.printed_tokens, *printed}),
        )
        return with_servable_template(replace(edits, private_prompt=self.has_private_prompt), self.source)

    def prompt_format(self, edits: TokenizerEdits | None = None) -> PromptFormat:
        """Return how the model is prompted, or with a run's `edits` how its export will be."""
        settings, family = self.settings, Family.of(self.source.config)
        settings = replace(settings, system=settings.system or (edits.system_prompt if edits else None))
        # A template may print the EOS token, so that stays the first.
        ends = [self.tokenizer.eos_token_id, *self.end_of_turn(), *self.source.stop_token_ids]
        stops = [
            one for one in dict.fromkeys([*ends, *(edits.end_tokens if edits else ())]) if one is not None
        ]
        return PromptFormat(
            self.tokenizer, settings, None if family.extrapolates else family.max_positions, stops
        )

    def require_trainable(self, config: Config) -> None:
        """Refuse an adapter that hp cannot go on training, and a rank that the model cannot have."""
        width = getattr(self.source.config.get_text_config(), "hidden_size", None)
        check_lora_rank(config.lora.rank, self.source.name, width)
        if self.source.continued:
            self.source.continued.require_trainable()

    @property
    def has_private_prompt(self) -> bool:
        """Whether the system prompt is inherited from files that not everybody may read."""
        inherited = self.source.system_prompt()
        return bool(inherited) and inherited == self.settings.system and self.source.has_private_template

    def end_of_turn(self) -> list[int]:
        """Return the token that the chat template ends an answer with, if there is a template that works."""
        settings = replace(self.settings, columns={}, max_seq_len=_LONGEST_BY_DEFAULT, on_error="error")
        if settings.scored_before is not None:
            return []
        try:
            with warnings.catch_warnings(action="ignore"):  # they would be about a made-up record
                return sorted(RecordEncoder(self.tokenizer, settings).encode([_SMALLEST_CHAT]).end_tokens)
        except DataError:  # Such a model can still learn plain text or token ids.
            return []

    def untrained_tokens(self, edits: TokenizerEdits) -> list[int]:
        """Return the tokens that the source cannot have learned: new ones, and a base model's template's.

        A base model is one that was given another template, or that does not stop where a turn ends.
        """
        tokens = {token["id"] for token in edits.added_tokens}
        # One that the vocabulary has already is a spare token, which pretraining never saw.
        vocabulary = self.tokenizer.get_vocab() if self.new_tokens else {}
        tokens |= {vocabulary[token] for token in self.new_tokens if token in vocabulary}
        own = self.source.tokenizer.chat_template
        own = own["default"] if isinstance(own, dict) else own
        # A prelude for tools leaves the model's own template inside the new one.
        changed = self.tokenizer.chat_template != self.source.tokenizer.chat_template
        replaced = changed and (not own or own not in str(self.tokenizer.chat_template))
        if replaced or not set(edits.end_tokens) <= set(self.source.stop_token_ids):
            template, added = str(self.tokenizer.chat_template), self.tokenizer.added_tokens_decoder
            tokens |= {i for i, token in added.items() if token.content.strip() and token.content in template}
            tokens |= set(edits.end_tokens)
        return sorted(tokens)


def _pad_token(source: ModelSource, tokenizer: PreTrainedTokenizerBase) -> int:
    """A reward model keeps its own. A new one takes the tokenizer's, or else the end token, as TRL does."""
    own = vars(source.config.get_text_config()).get("pad_token_id") if is_classifier(source.config) else None
    for token in (own, tokenizer.pad_token_id, tokenizer.eos_token_id):
        if token is not None:
            return int(token)
    raise InputError(f"{source.name} has no pad token and no end token.\nSet model.eos_token.")


def with_prompt_defaults(settings: DataConfig, defaults: PromptDefaults) -> DataConfig:
    """Return the settings with a model's system prompt and template variables, where they have none."""
    both = PromptDefaults(settings.system, settings.template_kwargs).over(defaults)
    return replace(settings, system=both.system, template_kwargs=both.variables)


def open_model(model: Model) -> ModelSource:
    return ModelSource(model.name_or_path, revision=model.revision, trust_remote_code=model.trust_remote_code)


def open_media(config: Config, source: ModelSource, make_media: MediaFactory | None) -> Processor | None:
    """Return the model's processor in an app that takes media. The source's tokenizer becomes its own."""
    data = config.data
    if make_media is None:
        if (key := data.media_key) and data.media is False:
            raise InputError(f"data.{key} is about media, and data.media is false.\nRemove one of them.")
        if key:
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
    media = make_media(source.folder, data.about_media, source.trust_remote_code)
    if PromptDefaults.take_from(media.tokenizer):
        PromptDefaults.take_from(media.processor)
    source.tokenizer, source.config = media.tokenizer, with_vision_tower(source.config)
    return media
