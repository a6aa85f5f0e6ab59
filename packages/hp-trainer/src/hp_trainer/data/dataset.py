"""From the config to the tokenized data set, and what that means for the model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date
from functools import cache, cached_property, partial
from itertools import islice
from operator import call
from pathlib import Path

from hp_base import PRIVATE, InputError, mode_for, say
from hp_data import (
    READER_VERSION,
    DataConfig,
    Dataset,
    PreferenceData,
    first_rows,
    holds_media,
    load_dataset,
    load_stream,
    preference_kind,
)
from hp_eval import PromptFormat
from hp_mesh import MeshContext, World
from hp_models import VISION, Family, TokenizerEdits
from hp_sampling import Labels
from hp_trainer.app import App
from hp_trainer.checkpoint.state import Checkpoint
from hp_trainer.config.reading import overridden
from hp_trainer.config.schema import Config
from hp_trainer.data import stream_file
from hp_trainer.data.sources import Sources, open_preprocessor, sources_of
from hp_trainer.data.trained import OLD_RULES, run_of, saved_prompts, trained_prompts
from hp_trainer.errors import NeedsPostTraining
from hp_trainer.needs import OtherModel, needs_of
from hp_trainer.trainer.model.preprocessor import Preprocessor, open_model
from hp_trainer.trainer.model.spec import DataProfile
from hp_trainer.trainer.sharing import GROWTH, RECORDS_TRIED

# How much of the data `auto` looks at, to see whether shared prefixes pay for larger micro-batches.
_STEPS_TRIED, _TOKENS_TRIED = 8, 200_000


@dataclass(frozen=True)
class TrainingData:
    """A run's data set, with the model's files and tokenizer that made it."""

    preprocessor: Preprocessor
    dataset: Dataset
    profile: DataProfile
    other_models: list[str]  # the keys that name a teacher or a reference
    labels: Labels | None = None

    @property
    def vocabulary(self) -> int:
        """The number of tokens that the model embeds."""
        return max(Family.of(self.preprocessor.source.config).vocab_size, self.profile.edits.min_vocab_size)

    @cached_property
    def prompt_format(self) -> PromptFormat:
        """How the run's export will be prompted."""
        return self.preprocessor.prompt_format(self.profile.edits)


def with_app_choices(config: Config, app: App, start: Checkpoint | None = None) -> Config:
    """Return the config with the keys that its app chooses, such as a method that suits the data."""

    def kind() -> str | None:
        reading = DataConfig(learn_from="labels", **config.data.about_reading)
        addresses = (source.address for source in sources_of(config.data.source))
        places = (first_rows(one, reading) if config.data.streaming else one for one in addresses)
        kinds = {preference_kind(place, reading) for place in places}
        return "labels" if "labels" in kinds else "pairs" if "pairs" in kinds else None

    keys, lines = config.choose(kind)
    for line in lines if World.current().rank == 0 else ():
        say(line)
    config = overridden(config, keys) if keys else config
    if app.media_on_demand and config.data.media == "auto" and _has_media(config, app, start):
        config = overridden(config, {"data.media": True})
    # A method that samples is scored with the limit that it was trained with.
    limit = {"generation.max_new_tokens": config.generation.max_new_tokens}
    return overridden(config, limit) if needs_of(app, config).sampling else config


def _has_media(config: Config, app: App, start: Checkpoint | None) -> bool:
    """Return whether a run needs a media reader. Of a stream, only the first records are looked at."""
    data = config.data
    if start:
        return "processor" in start.record.identity
    if data.media_key or open_model(config.model).config.model_type not in VISION:
        return bool(data.media_key)
    reading = DataConfig(learn_from=needs_of(app, config).learn_from, **data.about_reading)
    addresses = (source.address for source in sources_of(data.source))
    places = (first_rows(one, reading) if data.streaming else one for one in addresses)
    return any(holds_media(place, reading) for place in places) or any(
        holds_media(source.address, reading, evaluation=True) for source in sources_of(data.eval_source)
    )


def read_data(
    config: Config, today: date, app: App, start: Checkpoint | None = None, mesh: MeshContext | None = None
) -> TrainingData:
    """Read and tokenize the config's sources, or open their cached tokens. A run may resume from `start`.

    With a `mesh`, every rank calls this, and rank 0 alone lists a stream's files.
    """
    version = max(start.record.reader_version, OLD_RULES) if start else READER_VERSION
    needs = needs_of(app, config)
    preprocessor = open_preprocessor(config, today, app, version, needs.learn_from)
    preprocessor.require_trainable(config)
    # A resumed run's own prompts give its own split again, and stay in training if the data has changed.
    before = saved_prompts(start.path.parent.parent) if start else None
    if not (before or config.model.from_scratch):
        before = trained_prompts(run_of(config.model.name_or_path), app, config)
    sources, held_out = sources_of(config.data.source), sources_of(config.data.eval_source)
    load: Callable[..., Dataset] = load_dataset
    if config.data.streaming:
        load = partial(
            load_stream,
            shuffle_buffer=config.data.shuffle_buffer,
            saved=stream_file.read(start.path.parent.parent) if start else None,
            pin_anew=config.checkpoint.allow_changed_data,
            once=mesh.on_first_rank if mesh else call,
        )
    try:
        dataset = load(
            sources,
            preprocessor.tokenizer,
            preprocessor.settings,
            eval_sources=held_out,
            trained_before=before,
        )
    except PreferenceData as error:
        raise NeedsPostTraining(str(error)) from None
    family = Family.of(preprocessor.source.config)
    end_tokens = preprocessor.end_of_turn() if needs.learn_from == "prompts" else dataset.end_tokens
    edits = preprocessor.edits(
        end_tokens, dataset.system_prompt, dataset.template_kwargs, dataset.learned_tokens
    )
    if edits.system_prompt != preprocessor.settings.system:  # Then it quotes the records.
        files = (file for store in dataset.corpus.stores for file in store.part_names)
        edits = replace(edits, private_prompt=mode_for(files, Path(config.output_dir or ".")) == PRIVATE)
    _check_fits_the_model(dataset, preprocessor, edits)
    sampled = config.generation.max_new_tokens if needs.sampling else 0
    longest, group = dataset.longest + sampled, 0
    if needs.group_size > 1 or needs.completions > 1:
        group = int(dataset.corpus.records["tokens"].max()) + needs.completions * sampled
        if config.data.streaming:
            group = needs.group_size * dataset.longest + needs.completions * sampled
    if needs.turns:
        longest = preprocessor.settings.max_seq_len
        group = int(GROWTH[-1] * longest)
    tried = min(config.training.global_batch_size, RECORDS_TRIED)
    profile = DataProfile(
        longest if family.extrapolates else min(longest, family.max_positions or longest),
        edits,
        [
            token
            for token in preprocessor.untrained_tokens(edits)
            if config.data.streaming or token <= max(dataset.largest_token, *end_tokens, 0)
        ],
        cache(lambda: list(islice(dataset.first_steps(tried, _TOKENS_TRIED), _STEPS_TRIED))),
        group,
        needs.group_size,
        needs.completions if needs.sampling else 0,
        needs.turns,
        config.data.streaming,
    )
    others = [one.key for one in (needs.reference, needs.teacher) if isinstance(one, OtherModel)]
    return TrainingData(preprocessor, dataset, profile, others)


def open_to_answer(config: Config, app: App) -> Preprocessor:
    """Open a model for `eval` or `chat`, which read records as the config's method does."""
    return Preprocessor.open(
        config, date.today(), app.media_for(config), learn_from=needs_of(app, config).learn_from
    )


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
