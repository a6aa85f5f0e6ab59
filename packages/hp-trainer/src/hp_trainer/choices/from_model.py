"""Chooses what follows from the model: the rate, and what the best step goes by."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import median

from hp_data import Dataset
from hp_mesh import MeshContext
from hp_models import PretrainedLoader
from hp_parallel import hidden_matrices
from hp_trainer.choices import rules
from hp_trainer.choices.choices import Choices
from hp_trainer.choices.survey import spread
from hp_trainer.config.reading import overridden
from hp_trainer.data.schedule import Schedule
from hp_trainer.trainer.model.spec import ParallelModelSpec

_MATRICES_READ = 5
# On a few records, the share of right fields tells two steps apart better than the share of right answers.
_GRADED = {"json_match": "json_fields", "tool_call_match": "tool_arguments_match"}


def with_rate(
    choices: Choices, spec: ParallelModelSpec, loader: PretrainedLoader, dataset: Dataset, mesh: MeshContext
) -> Choices:
    config, lora = choices.config, choices.config.lora
    if not choices.survey or config.sets("optimizer.lr"):
        return choices
    steps = Schedule(config, dataset.epoch_size).total
    keys: dict[str, float] = {}
    if not config.sets("lr_scheduler.warmup_ratio"):
        keys["lr_scheduler.warmup_steps"] = rules.warm_up(steps)
    rms = None if config.model.from_scratch else mesh.on_first_rank(lambda: _weights_rms(spec, loader))
    width = spec.as_in_source.config.get_text_config(decoder=True).hidden_size
    alpha = lora.scale * lora.rank
    rate = rules.rate(choices.survey, rms, width, alpha, steps, config.training.global_batch_size)
    keys = {"optimizer.lr": max(rate, config.lr_scheduler.min_lr)} | keys
    weights = "new weights" if rms is None else f"weights of size {rms:.2g}"
    return choices.making(keys, f"for {'LoRA on ' if lora.rank else ''}{weights}, and {steps:,} steps")


def _weights_rms(spec: ParallelModelSpec, loader: PretrainedLoader) -> float:
    """Return the root mean square of a typical matrix in the decoder."""
    model, vision = spec.as_in_source, spec.model.vision
    hidden = hidden_matrices(model, model.get_output_embeddings())
    towers = tuple(f"{part}." for part in vision.parts) if vision else ()
    names = [
        n for n, p in model.named_parameters() if p in hidden and p.ndim == 2 and not n.startswith(towers)
    ]
    values = (loader.value(str(name)).float() for name in spread(names, _MATRICES_READ))
    return median(float(value.square().mean().sqrt()) for value in values)


def with_best_step(
    choices: Choices, dataset: Dataset, scores: Sequence[str], own: Collection[str] | None
) -> Choices:
    """Go by a clear score if there is one, since a loss often turns before that does.

    `scores` are those of generated answers, and `own` are the metrics of an app's algorithm.
    """
    config, survey = choices.config, choices.survey
    if not (survey and len(dataset.eval_records)) or config.sets("checkpoint.export"):
        return choices
    name = None
    if own is not None:
        name = "reward_accuracy" if "reward_accuracy" in own else None
    elif scores and config.eval.metrics:
        name = scores[0]
    elif scores and survey.has_clear_score:
        name = _GRADED.get(scores[0], scores[0])
    keys: dict[str, object] = {"checkpoint.export": "best", "checkpoint.later_on_tie": True}
    if name and not config.training.early_stopping_patience:
        keys["checkpoint.best_metric"] = f"eval/{name}"
    return choices.making(keys, "to keep the best step")


def without_scores(choices: Choices, why: str) -> Choices:
    """Return them for a run that turns out to be unable to score the answers that it chose to."""
    none = {"eval.in_training": 0}
    lines = (*choices.lines, f"eval.in_training=0 after all, since {why}")
    return replace(
        choices, config=overridden(choices.config, none), keys={**choices.keys, **none}, lines=lines
    )
