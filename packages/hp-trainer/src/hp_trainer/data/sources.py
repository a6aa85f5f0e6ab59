"""The config's sources and settings, as hp-data takes them."""

from dataclasses import replace
from datetime import date

from hp_data import LearnFrom, Source
from hp_models import Family
from hp_trainer.app import App
from hp_trainer.config.schema import Config
from hp_trainer.config.sections import model_and_data
from hp_trainer.trainer.model.preprocessor import Preprocessor

Sources = str | list[model_and_data.Source] | None
_NO_LIMIT = 2**31 - 1  # for a model without positions, such as Mamba


def sources_of(sources: Sources) -> list[Source]:
    if isinstance(sources, str):
        return [Source(sources)]
    return [Source(source.source, source.weight, source.name) for source in sources or ()]


def open_preprocessor(
    config: Config, today: date, app: App, reader_version: int, learn_from: LearnFrom
) -> Preprocessor:
    """Open the config's model for a whole data set, whose samples may be as long as the model's context."""
    preprocessor = Preprocessor.open(config, today, app.media_for(config), reader_version, learn_from)
    settings = replace(preprocessor.settings, deduplicate=config.data.deduplicate)
    if not (config.data.max_seq_len or settings.old_rules or config.data.streaming):
        context = Family.of(preprocessor.source.config).max_positions or _NO_LIMIT
        settings = replace(settings, max_seq_len=context, limit_is_context=True)
    return replace(preprocessor, settings=settings)
