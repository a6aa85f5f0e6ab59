"""The config of a run that goes on from an adapter."""

from hp_models import ModelSource
from hp_trainer.config.schema import LORA_LR, Config
from hp_trainer.errors import InputError


def with_adapter_settings(config: Config, source: ModelSource) -> Config:
    """Return the config with a continued adapter's `lora` keys, and with LoRA's default rate."""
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
    update: dict[str, object] = {"lora": config.lora.model_copy(update=adapter.settings | dropout)}
    if "lr" not in config.optimizer.model_fields_set:
        update["optimizer"] = config.optimizer.model_copy(update={"lr": LORA_LR})
    return config.model_copy(update=update)
