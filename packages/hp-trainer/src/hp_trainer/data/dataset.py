"""From the config to the tokenized data set, and what that means for the model."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from itertools import islice

from hp_data import DataConfig, Dataset, Source, load_dataset, preference_kind
from hp_mesh import World
from hp_models import Family, TokenizerEdits
from hp_trainer.config.reading import overridden
from hp_trainer.config.schema import Config
from hp_trainer.config.sections import model_and_data
from hp_trainer.errors import InputError
from hp_trainer.runtime.console import say
from hp_trainer.trainer.model.extensions import Extensions
from hp_trainer.trainer.model.preprocessor import Preprocessor
from hp_trainer.trainer.model.spec import DataProfile

Sources = str | list[model_and_data.Source] | None

# How much of the data `auto` looks at, to see whether shared prefixes pay for larger micro-batches.
_STEPS_TRIED, _TOKENS_TRIED = 8, 200_000


@dataclass(frozen=True)
class TrainingData:
    """A run's data set, with the model's files and tokenizer that made it."""

    preprocessor: Preprocessor
    dataset: Dataset
    profile: DataProfile


def with_app_choices(config: Config) -> Config:
    """Return the config with the keys that its app chooses, such as a method that suits the data."""

    def kind() -> str | None:
        reading = DataConfig(learn_from="labels", **config.data.about_reading)
        kinds = {preference_kind(source.address, reading) for source in _sources(config.data.source)}
        return "labels" if "labels" in kinds else "pairs" if "pairs" in kinds else None

    keys, lines = config.choose(kind)
    for line in lines if World.current().rank == 0 else ():
        say(line)
    return overridden(config, keys) if keys else config


def read_data(config: Config, today: date, extensions: Extensions) -> TrainingData:
    """Read and tokenize the config's sources, or open their cached tokens."""
    preprocessor = Preprocessor.open(config, today, extensions.media)
    sources, eval_sources = _sources(config.data.source), _sources(config.data.eval_source)
    dataset = load_dataset(sources, preprocessor.tokenizer, preprocessor.settings, eval_sources=eval_sources)
    needs, family = config.needs, Family.of(preprocessor.source.config)
    end_tokens = preprocessor.end_of_turn() if needs.learn_from == "prompts" else dataset.end_tokens
    edits = preprocessor.edits(end_tokens, dataset.system_prompt)
    _check_fits_the_model(dataset, preprocessor, edits)
    sampled = config.generation.max_new_tokens if needs.sampling else 0
    longest, group = dataset.longest + sampled, 0
    if needs.group_size > 1 or needs.completions > 1:
        group = int(dataset.corpus.records["tokens"].max()) + needs.completions * sampled
    profile = DataProfile(
        longest if family.extrapolates else min(longest, family.max_positions or longest),
        edits,
        [
            token
            for token in preprocessor.untrained_tokens(edits)
            if token <= max(dataset.largest_token, *end_tokens, 0)
        ],
        lambda: list(
            islice(dataset.first_steps(config.training.global_batch_size, _TOKENS_TRIED), _STEPS_TRIED)
        ),
        group,
    )
    return TrainingData(preprocessor, dataset, profile)


def with_addresses(config: Config, change: Callable[[str], str]) -> Config:
    """Return the config with `change` applied to each data source's address."""

    def changed(sources: Sources) -> Sources:
        if isinstance(sources, list):
            return [source.model_copy(update={"source": change(source.source)}) for source in sources]
        return sources and change(sources)

    update = {"source": changed(config.data.source), "eval_source": changed(config.data.eval_source)}
    return config.model_copy(update={"data": config.data.model_copy(update=update)})


def _check_fits_the_model(dataset: Dataset, preprocessor: Preprocessor, edits: TokenizerEdits) -> None:
    name, family = preprocessor.source.name, Family.of(preprocessor.source.config)
    if family.max_positions and dataset.longest > family.max_positions and not family.extrapolates:
        raise InputError(
            f"a sample has {dataset.longest} tokens, and {name} has {family.max_positions} positions.\n"
            f"Set data.max_seq_len={family.max_positions} or less."
        )
    if dataset.largest_token >= max(family.vocab_size, edits.min_vocab_size):
        token = preprocessor.tokenizer.convert_ids_to_tokens(dataset.largest_token)
        raise InputError(
            f"the data holds the token {token!r} (id {dataset.largest_token}), and {name} embeds only "
            f"{family.vocab_size}.\nUse the model's own tokenizer; model.new_tokens adds tokens to both."
        )


def _sources(sources: Sources) -> list[Source]:
    if isinstance(sources, str):
        return [Source(sources)]
    return [Source(source.source, source.weight, source.name) for source in sources or ()]
