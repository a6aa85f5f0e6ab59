"""What decides a run's result, so that a resume continues the same run or is refused."""

from pathlib import Path
from typing import Any

from hp_trainer.app import App
from hp_trainer.checkpoint.identity import differences, digest, identify_model
from hp_trainer.config.reading import NO_SOURCE
from hp_trainer.config.schema import Config
from hp_trainer.config.sections.training import Group
from hp_trainer.data.dataset import TrainingData
from hp_trainer.errors import InputError

_ALGORITHM = "the algorithm, by its app"


def identify_run(
    config: Config, app: App, data: TrainingData, precision: str, dp_size: int
) -> dict[str, Any]:
    """Return all that decides the result but the weights' digest, which needs them downloaded."""
    dataset, media = data.dataset, data.preprocessor.media
    identity = identify_model(config, data.preprocessor.source, precision) | {
        "data.max_seq_len": dataset.config.max_seq_len,
        "the data's tokens (data.source, or the model's tokenizer or chat template)": {
            "records": len(dataset.records),
            "sha256": dataset.corpus.digest(dataset.records)[:16],
        },
        "the records that each source gives an epoch (the weights in data.source)": dataset.order.draws,
    }
    if app.algorithm:
        identity[_ALGORITHM] = app.name
    if media:
        identity["the processor's settings (model.name_or_path, data.processor)"] = digest(media.settings)
    if config.training.loss_aggregation == "rank_average":
        identity["the number of data-parallel ranks, under training.loss_aggregation=rank_average"] = dp_size
    if config.checkpoint.export == "best":
        evaluation = [dataset.eval_corpus.digest(dataset.eval_records), config.training.eval_iters]
        identity["the evaluation data, under checkpoint.export=best"] = digest(evaluation)
    return identity


def refuse_changes(before: dict[str, Any], now: dict[str, Any], schema: type[Config], where: Path) -> None:
    """Refuse to resume if the two differ. A key that an older run lacks had its default."""
    defaults = schema.model_validate({"model": {"name_or_path": "-"}, "data": {"source": NO_SOURCE}}).flat()
    before = defaults | {_ALGORITHM: "SFT"} | before
    before["optimizer.groups"] = [
        Group(**group).model_dump(mode="json") for group in before["optimizer.groups"]
    ]
    if changes := differences(before, {_ALGORITHM: "SFT"} | now):
        opening = f"{where} holds a run that differs from this one in what decides the result:"
        fix = "To resume it, undo that. To start afresh, give another --out, or remove the folder."
        raise InputError("\n".join([opening, *changes, fix]))
