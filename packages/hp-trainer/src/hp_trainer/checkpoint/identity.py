"""What decides a result, so that a checkpoint continues the same training or is refused."""

import json
from collections.abc import Mapping
from typing import Any

from hp_base import InputError, digest
from hp_mesh import MeshContext
from hp_models import ModelSource
from hp_trainer.config.schema import Config, app_sections

# The keys that may change are listed, so that a new key counts until somebody decides otherwise.
_SECTIONS_THAT_MAY_CHANGE = (
    *("accelerator", "fsdp_config", "checkpoint", "debug", "model_integration"),
    *("memory", "metrics", "monitor", "profiler", "wandb", "eval", "generation"),
)
_MAY_CHANGE = (
    # These two lines' keys are compared by the content that they lead to instead.
    *(
        f"data.{key}"
        for key in ("encoding", "sheet", "text_unit", "max_records", "columns", "ignore_columns")
    ),
    *("model.name_or_path", "model.revision", "model.chat_template", "data.source", "data.eval_source"),
    *("judge.model", "judge.endpoint"),
    *("model.trust_remote_code", "model.activation_checkpointing", "model.mlp_chunk_tokens"),
    "model.tower_cache_gb",
    *(f"data.{key}" for key in ("packing", "share_prefixes", "on_error", "media_root", "fetch_urls")),
    *(f"training.{key}" for key in ("train_iters", "train_samples", "epochs", "stop_at_step", "max_minutes")),
    *(f"training.{key}" for key in ("micro_batch_tokens", "micro_batch_size", "device", "backend")),
    *(f"training.{key}" for key in ("eval_steps", "eval_epochs", "eval_iters", "logging_steps", "callbacks")),
    *("training.early_stopping_patience", "training.stop_early", "training.eval_at", "data.labels"),
    *(f"training.{key}" for key in ("gc_steps", "empty_cache_steps", "empty_cache_before_backward")),
    *(f"training.{key}" for key in ("init_device", "enable_full_determinism", "timeout_seconds")),
)
# These change only how the weights move, so not the model before training, and not what its loss means.
OF_THE_UPDATES = (
    *("optimizer.", "lr_scheduler.", "lora.", "data.shuffle"),
    *(
        f"training.{key}"
        for key in ("epochs", "train_", "lr_scheduler_iters", "global_batch_size", "max_grad")
    ),
)

# An identity's ids are dotted keys, `model:KEY` for another model, and these. Messages show the words.
_WORDS = {
    "weights": "the model's weights (model.name_or_path)",
    "model_config": "the model's config.json (model.name_or_path)",
    "chat_template": "the model's chat template (model.name_or_path)",
    "tokenizer": "the model's tokenizer.json (model.name_or_path)",
    "processor": "the processor's settings (model.name_or_path, data.processor)",
    "tokens": "the data's tokens (data.source, or the model's tokenizer or chat template)",
    "draws": "the records that each source gives an epoch (the weights in data.source)",
    "columns": "the records' columns, which the reward functions see (data.source)",
    "evaluation": "the evaluation data, under checkpoint.export=best",
    "unseen": "the evaluation data, whose prompts a stream has left out (data.eval_source)",
    "algorithm": "the algorithm, by its app",
    "rewards": "the reward functions",
    "player": "the tools' schemas, or the agent's name",
    "dp_ranks": "the number of data-parallel ranks, under training.loss_aggregation=rank_average",
}


def identify_model(config: Config, source: ModelSource, precision: str) -> dict[str, Any]:
    """Return the config's keys that decide the result, and a digest of the model's own config."""
    harmless = {name for name, section in app_sections(config).items() if not section.changes_result}
    harmless.update(_SECTIONS_THAT_MAY_CHANGE)
    free = {*_MAY_CHANGE, *config.function_keys}  # An algorithm identifies its functions itself.
    keys = {k: v for k, v in config.flat().items() if k not in free and k.split(".")[0] not in harmless}
    return keys | {"training.precision": precision, "model_config": config_digest(source)}


def config_digest(source: ModelSource) -> str:
    """Return a digest of a model's config.json, without the keys that only say where it came from."""
    settings = source.read_json("config.json").items()
    return digest({k: value for k, value in settings if k not in ("transformers_version", "_name_or_path")})


def identify_weights(config: Config, source: ModelSource) -> dict[str, Any]:
    """Return a digest of the pretrained weights, which downloads them."""
    return {} if config.model.from_scratch else {"weights": source.weights_digest()[:16]}


def identify_tokenizer(source: ModelSource) -> dict[str, str]:
    """Return digests of the source's chat template and vocabulary, which an export copies."""

    def read(name: str) -> dict[str, Any]:
        return source.read_json(name) if (source.folder / name).is_file() else {}

    file, tokenizer = source.folder / "chat_template.jinja", read("tokenizer.json")
    template = (
        file.read_text("utf-8") if file.is_file() else read("tokenizer_config.json").get("chat_template")
    )
    found = {"chat_template": digest(template)}
    if tokenizer:
        added = [token["content"] for token in tokenizer.get("added_tokens", ())]
        found["tokenizer"] = digest([tokenizer.get("model", {}).get("vocab"), added])
    return found


def require_same_on_all_ranks(identity: Mapping[str, Any], mesh: MeshContext) -> None:
    everyones = mesh.gather_objects(identity)
    for key in dict.fromkeys(key for theirs in everyones for key in theirs):
        if any(theirs.get(key) != identity.get(key) for theirs in everyones):
            raise InputError(
                f"the ranks differ in {_in_words(key)}.\nGive every machine the same config, model and data."
            )


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Return a line for each key that both have, with different values."""
    return [
        f"  {_in_words(key)}: was {json.dumps(before[key])}, is now {json.dumps(value)}"
        for key, value in now.items()
        if key in before and before[key] != value
    ]


def _in_words(key: str) -> str:
    return _WORDS.get(key) or key.replace("model:", "the model in ")
