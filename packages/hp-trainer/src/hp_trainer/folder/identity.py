"""What decides a run's result, so that a resume continues the same run or is refused."""

from pathlib import Path
from typing import Any

from hp_base import InputError, digest
from hp_data import StreamedDataset
from hp_trainer.app import App
from hp_trainer.checkpoint.identity import differences, identify_model
from hp_trainer.checkpoint.migrations import OLD_READER
from hp_trainer.checkpoint.state import RunRecord
from hp_trainer.config.reading import NO_SOURCE
from hp_trainer.config.schema import Config
from hp_trainer.config.sections.evaluation import OF_THE_ENDPOINT
from hp_trainer.config.sections.training import Group
from hp_trainer.data.dataset import TrainingData
from hp_trainer.data.trained import identify_tokens

_OF_THE_DATA = ("tokens", "draws", "columns", "evaluation")  # which `checkpoint.allow_changed_data` frees


def identify_run(
    config: Config, app: App, data: TrainingData, precision: str, dp_size: int
) -> dict[str, Any]:
    """Return all that decides the result but the weights' digest, which needs them downloaded."""
    dataset, media = data.dataset, data.preprocessor.media
    identity = identify_model(config, data.preprocessor.source, precision) | {
        "data.max_seq_len": dataset.config.max_seq_len,
        "tokens": identify_tokens(dataset),
        "draws": dataset.order.draws,
    }
    if isinstance(dataset, StreamedDataset):
        # Records that join the evaluation later may have been trained on, and nobody could tell.
        unseen = config.data.eval_source and dataset.eval_corpus.digest(dataset.eval_split)[:16]
        identity |= {"tokens": dataset.identity, "draws": None, "unseen": unseen}
    for key in data.other_models:  # They are compared by their content.
        identity.pop(key, None)
    if data.profile.completions:
        sampled = config.generation.model_dump(
            mode="json", exclude={"batch_size", "cache_gb", *OF_THE_ENDPOINT}
        )
        identity |= {f"generation.{key}": value for key, value in sampled.items()}
    if app.algorithm:
        identity["algorithm"] = app.name
    if media:
        identity["processor"] = digest(media.settings)
    if config.training.loss_aggregation == "rank_average":
        identity["dp_ranks"] = dp_size
    if config.checkpoint.export == "best":
        evaluation = [dataset.eval_corpus.digest(dataset.eval_records), config.training.eval_iters]
        identity["evaluation"] = digest(evaluation)
    return identity


def refuse_changes(earlier: RunRecord | None, now: dict[str, Any], config: Config, where: Path) -> None:
    """Refuse to resume if the two differ. A key that an older run lacks had its default."""
    if not earlier:
        return
    defaults = type(config).model_validate({"model": {"name_or_path": "-"}, "data": {"source": NO_SOURCE}})
    before: dict[str, Any] = defaults.flat() | {"algorithm": "SFT"} | earlier.identity
    before["optimizer.groups"] = [
        Group(**group).model_dump(mode="json") for group in before["optimizer.groups"]
    ]
    now = {"algorithm": "SFT"} | now
    others = differences(before, {k: v for k, v in now.items() if k not in _OF_THE_DATA})
    changes = others if config.checkpoint.allow_changed_data else differences(before, now)
    if not changes:
        return
    lines = [f"{where} holds a run that differs from this one in what decides the result:", *changes]
    if others:
        lines.append("To resume it, undo that.")
    elif earlier.reader_version == 1:
        lines += [
            f"{OLD_READER} If you changed nothing, that is the cause; `data` shows what is learned now."
        ]
    else:
        lines.append("To resume it as it was, undo that.")
    if not others:
        lines.append(
            "To go on from its checkpoint with the data as it is now, set checkpoint.allow_changed_data=true"
        )
    raise InputError("\n".join([*lines, "To start afresh, give another --out, or remove the folder."]))
