"""`init --from`: hp-convert's result, checked, and what it asks about the data and the model."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import ValidationError

from hp_base import InputError
from hp_base.yaml_text import Location
from hp_convert import Lookups, as_yaml, convert
from hp_trainer.app import TEXT_SFT, App
from hp_trainer.config.messages import explain_each, numbered
from hp_trainer.config.reading import validate
from hp_trainer.config.schema import Config

# A pattern that names no column fits a row of any shape.
_ANY_ROW = {"text": "{{}}"}


def converted(file: Path, app: App) -> str:
    """Return the YAML of the config that trains as `file` does, or raise all of its errors at once."""
    conversion = convert(file, _FromFiles(), post_training=app.algorithm is not None)

    def place_of(place: Location) -> str:
        setting = conversion.settings.get(".".join(map(str, place[:2])))
        return conversion.place_of(setting.origins[-1] if setting and setting.origins else "")

    errors = conversion.errors
    shared = {key: part for key, part in conversion.config.items() if key in Config.model_fields}
    try:
        Config.model_validate({"model": {}, "data": {}} | shared)
    except ValidationError as error:
        # What is missing after an error follows from that error.
        found = explain_each(error, Config, place_of)
        errors += [text for text in found if not (errors and " is missing." in text)]
    if errors:
        raise InputError(numbered(errors, str(file)))
    return as_yaml(conversion)


class _FromFiles(Lookups):
    """Most conversions ask nothing, so each answer imports torch for itself."""

    def rows(self, address: str, limit: int | None) -> Iterator[Mapping[str, Any]]:
        from hp_data import DataConfig, read_records

        with suppress(InputError):
            settings = DataConfig(columns=_ANY_ROW, max_records=limit, on_error="skip")
            yield from (record.columns for record in read_records(address, settings, to_learn=False))

    def mean_tokens(self, config: Mapping[str, Any]) -> float | None:
        from hp_trainer.data.dataset import read_data

        with suppress(InputError):
            data = read_data(validate(config), date.today(), TEXT_SFT).dataset
            return float(data.corpus.records["tokens"][data.records].mean())
        return None

    def mean_characters(self, config: Mapping[str, Any]) -> float | None:
        from hp_data import DataConfig, read_records
        from hp_trainer.data.sources import sources_of

        with suppress(InputError):
            data = validate(config).data
            settings, sources = DataConfig(**data.about_reading), sources_of(data.source)
            records = (one for s in sources for one in read_records(s.address, settings, to_learn=False))
            return fmean(
                [len(one.text or "".join(m.content for m in one.messages)) for one in records] or [0]
            )
        return None

    def layers(self, model: str, revision: str | None) -> int:
        from hp_models import ModelSource

        return int(ModelSource(model, revision=revision).config.get_text_config().num_hidden_layers)

    def peft_targets(self, folder: str) -> list[str] | None:
        from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as BY_FAMILY

        from hp_models import ModelSource

        with suppress(InputError):
            return list(BY_FAMILY.get(ModelSource(folder).config.model_type, ()))
        return None
