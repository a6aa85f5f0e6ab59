"""What decides a run's result, so that a resume continues the same run or is refused."""

import hashlib
import json
from pathlib import Path
from typing import Any

from hp_trainer.config.schema import Config, Group
from hp_trainer.errors import InputError
from hp_trainer.inputs import Inputs

# Listed, and not the rest, so that a new key counts until somebody decides otherwise.
_SECTIONS_THAT_MAY_CHANGE = (
    "accelerator.",
    "checkpoint.",
    "debug.",
    "fsdp_config.",
    "graph.",
    "memory.",
    "metrics.",
    "monitor.",
    "profiler.",
    "wandb.",
    "model_integration.",
)
_MAY_CHANGE = (
    # Known by content instead.
    *("model.name_or_path", "model.revision", "model.chat_template", "data.source", "data.eval_source"),
    *(
        "model.trust_remote_code",
        "model.activation_checkpointing",
        "data.packing",
        "data.share_prefixes",
        "data.on_error",
        "data.media_root",
        "data.fetch_urls",
    ),
    *(f"training.{key}" for key in ("train_iters", "train_samples", "epochs", "stop_at_step", "max_minutes")),
    *(
        f"training.{key}"
        for key in ("micro_batch_tokens", "micro_batch_size", "device", "backend", "init_device")
    ),
    *(f"training.{key}" for key in ("eval_steps", "eval_epochs", "eval_iters", "logging_steps", "callbacks")),
    *(f"training.{key}" for key in ("gc_steps", "empty_cache_steps", "empty_cache_before_backward")),
    *(f"training.{key}" for key in ("enable_full_determinism", "timeout_seconds")),
)
WEIGHTS = "the model's weights (model.name_or_path)"


def identify(config: Config, inputs: Inputs, *, precision: str, dp_size: int) -> dict[str, Any]:
    """All but the weights' digest, which needs them downloaded."""
    dataset, source = inputs.dataset, inputs.source
    keys = {
        k: v
        for k, v in config.flat().items()
        if k not in _MAY_CHANGE and not k.startswith(_SECTIONS_THAT_MAY_CHANGE)
    }
    keys |= {"training.precision": precision, "data.max_seq_len": dataset.config.max_seq_len}
    settings = {
        k: v
        for k, v in source.read_json("config.json").items()
        if k not in ("transformers_version", "_name_or_path")
    }
    identity = keys | {
        "the model's config.json (model.name_or_path)": digest(settings),
        "the data's tokens (data.source, or the model's tokenizer or chat template)": {
            "records": len(dataset.records),
            "sha256": dataset.corpus.digest(dataset.records)[:16],
        },
        "the records that each source gives an epoch (the weights in data.source)": dataset.order.draws,
    }
    if inputs.media:
        identity["the processor's settings (model.name_or_path, data.processor)"] = digest(
            inputs.media.settings
        )
    if config.training.loss_aggregation == "rank_average":
        identity["the number of data-parallel ranks, under training.loss_aggregation=rank_average"] = dp_size
    if config.checkpoint.export == "best":
        evaluation = [dataset.eval_corpus.digest(dataset.eval_records), config.training.eval_iters]
        identity["the evaluation data, under checkpoint.export=best"] = digest(evaluation)
    return identity


def refuse_changes(before: dict[str, Any], now: dict[str, Any], where: Path) -> None:
    """Compare what both know. A key that an older run lacks had its default."""
    defaults = Config.model_validate({"model": {"name_or_path": "-"}, "data": {"source": "-"}}).flat()
    before = defaults | before
    before["optimizer.groups"] = [
        Group(**group).model_dump(mode="json") for group in before["optimizer.groups"]
    ]
    changes = [
        f"  {key}: was {json.dumps(before[key])}, is now {json.dumps(value)}"
        for key, value in now.items()
        if key in before and before[key] != value
    ]
    if changes:
        raise InputError(
            "\n".join(
                [
                    f"{where} holds a run that differs from this one in what decides the result:",
                    *changes,
                    "To resume it, undo that. To start afresh, give another --out, or remove the folder.",
                ]
            )
        )


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
