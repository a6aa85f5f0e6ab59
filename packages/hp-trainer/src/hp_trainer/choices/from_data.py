"""Reads a run's data, and chooses from it the columns, the hold-out, the length and the scoring."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import partial

from hp_base import InputError, counted, first_line
from hp_data import DataConfig, DataError, label_columns, pair_setting
from hp_mesh import MeshContext
from hp_trainer.app import App
from hp_trainer.checkpoint.state import Checkpoint
from hp_trainer.choices import rules
from hp_trainer.choices.choices import Choices
from hp_trainer.choices.survey import Survey
from hp_trainer.config.reading import overridden
from hp_trainer.config.schema import Config
from hp_trainer.data.dataset import TrainingData, read_data
from hp_trainer.data.labels import find_labels
from hp_trainer.data.schedule import Schedule
from hp_trainer.data.sources import sources_of
from hp_trainer.needs import needs_of

_PAIRS_SHOWN = 6
_LEAST_OF_A_STREAM = 0.005  # Its first records must give enough to evaluate.
_Read = Callable[[Config], TrainingData]


def read_and_choose(
    config: Config, today: date, app: App, start: Checkpoint | None = None, mesh: MeshContext | None = None
) -> tuple[Choices, TrainingData]:
    """Return the data as the run reads it. A run that resumes from `start` chooses nothing anew."""
    needs, read = needs_of(app, config), partial(read_data, today=today, app=app, start=start, mesh=mesh)
    if start or not needs.rules:
        choices = Choices.resumed(config, start.record.chosen) if start else Choices(config)
        choices = _with_fraction_set(choices)
        data = read(choices.config)
        return choices, replace(
            data, labels=find_labels(choices.config, data.dataset) if needs.rules else None
        )
    choices, data = _with_columns(Choices(config), read, app)
    labels = find_labels(choices.config, data.dataset)
    choices = replace(choices, survey=Survey.of(data, needs.rules, labels))
    choices, data = _with_hold_out(choices, data, read)
    choices = _with_length(_with_fraction_set(choices), data, app)
    return _with_evaluations(choices, data), replace(data, labels=labels)


def _with_fraction_set(choices: Choices) -> Choices:
    """Once it is settled that nothing is held out, a key that needs evaluation data is refused."""
    settled = {"data.eval_fraction": choices.config.data.eval_fraction}
    return replace(choices, config=overridden(choices.config, settled))


def _with_columns(choices: Choices, read: _Read, app: App) -> tuple[Choices, TrainingData]:
    """Read the data. A table of texts and labels would be refused, or be taken for plain text."""
    try:
        data = read(choices.config)
    except DataError as error:
        if not (pairs := _texts_and_labels(choices.config, app)):
            raise
        if len(pairs) > 1:
            ways = "\n".join(f"  {pair_setting(*pair)}" for pair in pairs[:_PAIRS_SHOWN])
            raise DataError(
                f"{error}\nFor a classifier, add the text's column and the label's:\n{ways}"
            ) from None
    else:
        shapes = {shape for store in data.dataset.corpus.stores for shape in store.shapes}
        if shapes != {"text"} or len(pairs := _texts_and_labels(choices.config, app)) != 1:
            return choices, data
    columns = dict(zip(("data.columns.user", "data.columns.assistant"), pairs[0], strict=True))
    choices = choices.making(columns, "since the table holds texts and their labels")
    return choices, read(choices.config)


def _texts_and_labels(config: Config, app: App) -> list[tuple[str, str]]:
    """Return the pairs of columns that could be a text and its label, if all sources have the same."""
    keys = config.data
    if keys.about_reading["columns"] or app.algorithm or keys.streaming:
        return []
    with suppress(InputError):
        reading, asked = (
            DataConfig(**keys.about_reading),
            keys.labels if isinstance(keys.labels, list) else (),
        )
        first, *others = (label_columns(source.address, reading, asked) for source in sources_of(keys.source))
        return first if all(pairs == first for pairs in others) else []
    return []


def _with_hold_out(choices: Choices, data: TrainingData, read: _Read) -> tuple[Choices, TrainingData]:
    config, survey = choices.config, choices.survey
    assert survey
    if config.sets("data.eval_fraction") or config.data.eval_source:
        return choices, data
    why = "since each fact is to be learned" if survey.kind == "facts" else "since there are too few records"
    if config.needs_evaluation or (survey.kind != "facts" and survey.records >= rules.FEWEST_TO_SPLIT):
        share = max(
            rules.held_out(survey) / survey.records, _LEAST_OF_A_STREAM if config.data.streaming else 0
        )
        key = {"data.eval_fraction": float(f"{min(share, 0.2):.2g}")}
        try:
            split = read(overridden(config, key))
        except DataError as error:
            if config.needs_evaluation:
                raise
            why = f"since {first_line(error)}"
        else:
            held = counted(len(split.dataset.eval_split), "record")
            why = f"which {'evaluates' if config.data.streaming else 'holds out'} {held}"
            return choices.making(key, why), split
    return choices.making({"data.eval_fraction": 0.0}, why), data


def _with_length(choices: Choices, data: TrainingData, app: App) -> Choices:
    config, survey, records = choices.config, choices.survey, data.dataset.epoch_size
    assert survey
    if config.sets_length:
        return choices
    keys: dict[str, object] = {"training.epochs": rules.epochs(survey, records)}
    if len(data.dataset.eval_records) and not config.training.early_stopping_patience:
        keys["training.stop_early"] = True
    if survey.labels and keys["training.epochs"] != 1 and not (app.algorithm or app.media):
        keys["loss.prompt_weight"] = rules.PROMPT_WEIGHT
    return choices.making(keys, f"for {counted(records, 'record')} of {survey.words}")


def _with_evaluations(choices: Choices, data: TrainingData) -> Choices:
    config, survey, dataset = choices.config, choices.survey, data.dataset
    assert survey
    training, held = config.training, len(dataset.eval_records)
    if not (held or config.eval.in_training or "data.eval_fraction" in choices.keys):
        return choices
    steps = Schedule(config, dataset.epoch_size).total
    passes = steps / math.ceil(dataset.epoch_size / training.global_batch_size)
    is_spaced = config.sets("training.eval_steps") or config.sets("training.eval_epochs")
    if not held:
        count: int | None = 1
    elif is_spaced or "training.epochs" not in choices.keys:
        count = 1 + int(
            steps / (training.eval_steps or math.inf) + passes / (training.eval_epochs or math.inf)
        )
    else:
        count = None
    plan, keys = rules.evaluations(survey, passes, held, count), dict[str, object]()
    if count is None:
        keys |= {"training.eval_steps": math.ceil(steps / plan.times), "training.eval_epochs": 0}
    elif not held:
        keys["training.eval_epochs"] = 0
    is_own = config.sets("eval.metrics") or survey.kind == "rewards" or config.head == "score"
    if not held and config.eval.metrics:
        keys["eval.in_training"] = plan.scored or survey.records
    elif plan.scored and not is_own and (held or survey.kind != "preferences"):
        keys["eval.in_training"] = plan.scored
    why = "to evaluate as it trains" if held else "to score its recall before and after"
    is_idle = not (held or config.eval.in_training or "eval.in_training" in keys)
    return choices if is_idle else replace(choices.making(keys, why), evaluation_cost=plan.cost)
