"""Loads the scoring functions that a config names, with the judge and the reward models among them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from hp_base import InputError
from hp_eval import Judge, LocalGrader, RewardModel, ServedGrader
from hp_sampling import Scorer, TrainerState
from hp_trainer.callback import RunCallback, RunState
from hp_trainer.config.schema import Config

JUDGE, MODEL = "judge", "model:"
_RUBRIC = "A good answer is correct, agrees with any reference, does what was asked, and is clear."


class Scorers:
    """Its scorers share one `state`, and each model."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self._config, self._device = config, device
        self.state, self._models = TrainerState(), dict[str, Callable[..., Any]]()

    def __call__(self, entries: Sequence[str | Callable[..., Any]]) -> Scorer:
        functions = [self._model(one) if isinstance(one, str) and is_model(one) else one for one in entries]
        scorer = Scorer(functions, self._config.training.timeout_seconds)
        scorer.state = self.state
        return scorer

    def _model(self, entry: str) -> Callable[..., Any]:
        if entry not in self._models:
            name = entry.removeprefix(MODEL)
            self._models[entry] = self._judge() if entry == JUDGE else RewardModel(name, self._device)
        return self._models[entry]

    def _judge(self) -> Judge:
        keys = self._config.judge
        if keys.endpoint:
            seconds = self._config.training.timeout_seconds / 2
            return Judge(ServedGrader(keys.endpoint, keys.endpoint_model, seconds), keys.rubric or _RUBRIC)
        if keys.model:
            return Judge(LocalGrader(keys.model, self._device), keys.rubric or _RUBRIC)
        raise InputError("the scoring function judge needs a model.\nSet judge.model or judge.endpoint.")


def is_model(entry: str) -> bool:
    """Return whether an entry names a model. `model:name` without such a folder is a function in model.py."""
    name = entry.removeprefix(MODEL)
    return entry == JUDGE or (name != entry and (not name.isidentifier() or Path(name).is_dir()))


class StateKeeper(RunCallback):
    """It tells the scoring functions how far a run of so many `records` an epoch has come."""

    def __init__(self, state: TrainerState, records: int) -> None:
        self._state, self._records = state, records

    def on_step_end(self, state: RunState) -> RunState:
        shown, progress = self._state, state.progress
        shown.global_step, shown.max_steps = progress.step, progress.planned_steps
        shown.epoch = progress.records / self._records
        return state

    on_run_start = on_step_end
