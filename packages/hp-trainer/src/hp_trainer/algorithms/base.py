"""The interface between the training loop and what it trains with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from hp_data import Dataset, Sample
from hp_sampling import Completion
from hp_trainer.config.schema import Config
from hp_trainer.trainer.outputs import StepOutput
from hp_trainer.trainer.trainer import Trainer

# It gets each completion's record by its number, and returns each reward function's scores by its name.
Score = Callable[[Sequence[int], Sequence[Completion]], dict[str, list[float | None]]]


class Algorithm(ABC):
    """What a run does in each step. The run adds the update, guards, metrics, checkpoints and the export.

    Every rank makes one from the config, and gets the same records. Each record is the list of its samples.

    Attributes:
        greater_is_better: The direction of each metric that `evaluate` adds, by its name.
            `checkpoint.best_metric` takes only these, and names that end in `loss`.
    """

    greater_is_better: Mapping[str, bool] = MappingProxyType({})

    def __init__(self, config: Config) -> None:
        self.config = config

    def review(self, dataset: Dataset) -> list[str]:
        """Return warnings about the data, or raise InputError. This comes before any weights load."""
        return []

    def start(self, score: Score) -> None:  # noqa: B027
        """Take the function that scores completions, if `config.needs` has rewards. Every rank calls it."""

    def reference_samples(self, trainer: Trainer, records: Sequence[Sequence[Sample]]) -> Sequence[Sample]:
        """Return the samples of which a step or an evaluation on these records asks the reference.

        Where `config.needs` has a reference, the run may compute them before its first step.
        """
        return [sample for record in records for sample in record]

    def prepare(self, trainer: Trainer, records: Sequence[Sequence[Sample]]) -> Any:
        """Return what `step` is to get.

        A thread may call this a step ahead, so it must not use the weights.
        """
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

    def evaluate(self, trainer: Trainer, batches: Iterable[Sequence[Sequence[Sample]]]) -> StepOutput:
        """Return `eval/loss` and further `eval/NAME` over batches of records.

        The default is cross-entropy. It is not called for records that are only prompts.
        """
        return trainer.evaluate(
            trainer.pack([s for record in records for s in record]) for records in batches
        )

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint must hold for this algorithm, as JSON values that all ranks share."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Go on from what `state_dict` returned."""


AlgorithmFactory = Callable[[Config], Algorithm]
