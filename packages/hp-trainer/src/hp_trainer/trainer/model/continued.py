"""The config of a run that goes on from an adapter."""

from hp_base import InputError
from hp_models import ModelSource
from hp_trainer.config.reading import overridden
from hp_trainer.config.schema import Config


def with_adapter_settings(config: Config, source: ModelSource) -> Config:
    """Return the config with a continued adapter's `lora` keys and quantization, and LoRA's default rate."""
    if not (adapter := source.continued):
        return config
    if config.model.from_scratch:
        raise InputError(f"model.from_scratch is set, and {adapter.name} is an adapter.\nName its base.")
    given = config.lora.model_dump(exclude_defaults=True)
    for key, value in adapter.settings.items():
        if key != "dropout" and given.get(key, value) != value:
            raise InputError(
                f"lora.{key}={given[key]}, and the adapter {adapter.name} has {value}.\n"
                "Remove that key. To train another adapter, start from a model that has this one merged in."
            )
    dropout = {"dropout": config.lora.dropout} if "dropout" in config.lora.model_fields_set else {}
    keys = {f"lora.{key}": value for key, value in (adapter.settings | dropout).items()}
    if adapter.quantization and config.model.quantization == "auto":
        keys["model.quantization"] = adapter.quantization
    return overridden(config, keys)
