"""The interface between a run and its method of training, and supervised fine-tuning as the default one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from hp_data import Dataset, Sample
from hp_eval import Player, PromptFormat, WeightedScorer
from hp_losses import rank_average_scales
from hp_mesh import MeshContext
from hp_sampling import Scorer
from hp_trainer.callback import RunCallback
from hp_trainer.config.schema import Config
from hp_trainer.data.loader import Share
from hp_trainer.events import StepOutput
from hp_trainer.needs import Needs
from hp_trainer.trainer.trainer import Trainer

Records = Sequence[Sequence[Sample]]
History = Mapping[str, tuple[float, float]]  # each metric's first and last value


@dataclass(frozen=True)
class RunContext:
    """What an algorithm gets to know of its run.

    Attributes:
        functions: The entries of each of the config's `function_keys`, as names or as Python objects.
        score: It runs the user's scoring code on rank 0 during a step, and returns the result on all ranks.
            The run stays interruptible meanwhile. Every rank calls it.
        scorer_of: It loads scoring functions, among which may be `judge` and `model:NAME`.
        is_trial: Whether only one gradient is wanted, as by `verify`, so that no code of the user's need run.
    """

    dataset: Dataset
    prompt_format: PromptFormat
    mesh: MeshContext
    functions: Mapping[str, Sequence[str | Callable[..., Any]]]
    score: Callable[[Callable[[], Any]], Any]
    scorer_of: Callable[[Sequence[str | Callable[..., Any]]], Scorer] = Scorer
    is_trial: bool = False


class Algorithm(ABC):
    """What a run does in each step. The run adds the update, guards, metrics, checkpoints and the export.

    Every rank makes one from the config, and gets the same records. Each record is the list of its samples.

    Attributes:
        greater_is_better: The direction of each metric that `evaluate` adds, by its name.
            `checkpoint.best_metric` takes only these, and names that end in `loss`.
        logs: The files that its callbacks append to in the run's folder, each with a pattern of how it
            begins. The run refuses to overwrite another file of that name, and gives them the data's mode.
        identity: JSON values, set in `start`, that a resume refuses to see changed.
        scorer: Functions, set in `start`, with which each evaluation scores answers to held-out prompts.
    """

    greater_is_better: Mapping[str, bool] = MappingProxyType({})
    logs: Mapping[str, bytes] = MappingProxyType({})
    identity: Mapping[str, Any] = MappingProxyType({})
    scorer: WeightedScorer | None = None

    def __init__(self, config: Config) -> None:
        self.config = config

    @property
    def needs(self) -> Needs:
        """What the run must read, load and make room for."""
        return Needs()

    @property
    def takes_shares(self) -> bool:
        """Whether `prepare` may get a `Share` in place of all records, as only hp's own SFT does."""
        return False

    def start(self, run: RunContext) -> None:  # noqa: B027
        """Load what the steps need beside the models, or raise InputError. No weights are loaded yet."""

    def player(self, functions: Mapping[str, Sequence[Any]], prompt_format: PromptFormat) -> Player | None:
        """Return what plays episodes with these entries of the config's `player_keys`, if any does."""
        return None

    def review(self, dataset: Dataset) -> list[str]:
        """Return warnings about the data, or raise InputError. This follows `start`."""
        return []

    def callbacks(self, folder: Path) -> list[RunCallback]:
        """Return callbacks of its own. They hear of a step's end before its evaluation and checkpoint."""
        return []

    def reference_samples(self, trainer: Trainer, records: Records) -> Sequence[Sample]:
        """Return the samples of which a step or an evaluation on these records asks the reference.

        Where `needs` has a reference, the run may compute them before its first step.
        """
        return [sample for record in records for sample in record]

    def prepare(self, trainer: Trainer, records: Records) -> Any:
        """Return what `step` is to get. A thread may call this a step ahead, so it must use no weights."""
        return records

    @abstractmethod
    def step(self, trainer: Trainer, records: Any) -> StepOutput:
        """Leave the step's gradient in the Trainer, through one or more calls of `forward_backward`.

        The result is logged as `training/total_loss`, and each of its metrics as `training/NAME`.
        """

    def further_updates(self, trainer: Trainer) -> Iterator[StepOutput]:
        """After the step's update, leave another gradient and yield its result, as often as is wanted.

        The run judges and applies each at the step's rate, and logs the means of their metrics.
        """
        return iter(())

    def evaluate(self, trainer: Trainer, batches: Iterable[Records]) -> StepOutput | None:
        """Return `eval/loss` and further `eval/NAME` over batches of records, or None without a loss."""
        if self.needs.learn_from == "prompts":
            return None
        return trainer.evaluate(trainer.pack([s for one in records for s in one]) for records in batches)

    def headline(self, history: History) -> list[str]:
        """Return the phrases that tell how the steps just taken went."""
        own = "eval/total_loss" if "eval/total_loss" in history else "eval/loss"
        return self.changes(history, {"training/total_loss": "loss", own: "eval loss"})

    @staticmethod
    def changes(history: History, labels: Mapping[str, str]) -> list[str]:
        """Return the first and last value of each metric that has a label, for `headline`."""
        shown = ((label, dict.fromkeys(history[name])) for name, label in labels.items() if name in history)
        return [f"{label} {' -> '.join(f'{value:.4f}' for value in ends)}" for label, ends in shown]

    def conclude(self, metrics: Mapping[int, Mapping[str, float]], best: int | None) -> None:  # noqa: B027
        """Print what a whole run's metrics say, on rank 0. `best` is set under `checkpoint.export=best`."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint must hold for this algorithm, as JSON values that all ranks share."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Go on from what `state_dict` returned, on a resume or after a rollback."""


class SFT(Algorithm):
    """The weighted mean cross-entropy of the targets. Every app that names no algorithm has this one."""

    @property
    def takes_shares(self) -> bool:
        return type(self) is SFT and self.config.training.loss_aggregation != "rank_average"

    def prepare(self, trainer: Trainer, records: Records) -> Sequence[Sample]:
        is_share = isinstance(records, Share)
        if weight := self.config.loss.prompt_weight:
            records = [[_with_prompt(sample, weight) for sample in record] for record in records]
        if self.config.training.loss_aggregation == "rank_average":
            records = _rank_averaged(records, self._ranks)
        samples = [sample for record in records for sample in record]
        return trainer.module.pack_share(samples, self._sources) if is_share else trainer.pack(samples)

    def start(self, run: RunContext) -> None:
        self._ranks, self._sources = run.mesh.dp.size, len(run.dataset.corpus.names)

    def step(self, trainer: Trainer, records: Sequence[Sample]) -> StepOutput:
        return trainer.forward_backward(records)


def _with_prompt(sample: Sample, weight: float) -> Sample:
    """Weigh the other tokens before the last answer too. An image's tokens cannot be predicted."""
    if sample.media:
        return sample
    weights = sample.weights.copy()
    before = weights[1 : sample.last_answer_start]
    before[before == 0] = weight
    return replace(sample, weights=weights)


def _rank_averaged(records: Records, ranks: int) -> list[list[Sample]]:
    """Scale the weights so that the loss is the mean of the data-parallel ranks' means, as under DDP."""
    totals = [sum(float(sample.weights.sum(dtype=np.float64)) for sample in record) for record in records]
    scales = rank_average_scales(torch.tensor(totals, dtype=torch.float64), ranks).tolist()
    return [
        [replace(sample, weights=sample.weights * np.float32(scale)) for sample in record]
        for record, scale in zip(records, scales, strict=True)
    ]
