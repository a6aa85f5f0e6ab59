"""What the methods that learn from a chosen and a rejected answer have in common."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from types import MappingProxyType

import torch
from torch import Tensor

from hp_data import Sample
from hp_post_train.algorithms.answers import Answers, Records, flat, summed
from hp_post_train.config import PostTrainConfig
from hp_trainer import Algorithm, GroupLoss, StepOutput, Trainer


class Pairwise(Algorithm):
    """A step's loss is the mean over its pairs. A record is its chosen sample and its rejected one."""

    greater_is_better = MappingProxyType(
        {"total_loss": False, "reward_accuracy": True, "reward_margin": True, "ranking_accuracy": True}
    )

    def __init__(self, config: PostTrainConfig) -> None:
        super().__init__(config)
        self.keys, self.beta = config.preference, config.beta

    @abstractmethod
    def loss(self, chosen: Answers, rejected: Answers) -> Tensor:
        """Return each pair's loss."""

    def prepare(self, trainer: Trainer, records: Records) -> Sequence[Sample]:
        return trainer.pack(flat(records), group_size=2)

    def step(self, trainer: Trainer, records: Sequence[Sample]) -> StepOutput:
        reference, pairs = self._reference(trainer, records), len(records) // 2

        def loss(logprobs: list[Tensor], indices: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
            losses, metrics = self._judge(Answers.of(logprobs, reference[indices]))
            return losses.sum() / pairs, metrics

        return trainer.forward_backward(records, GroupLoss(loss, size=2))

    def evaluate(self, trainer: Trainer, batches: Iterable[Records]) -> StepOutput:
        packed = (self.prepare(trainer, records) for records in batches)
        answers = Answers.joined(Answers.of(trainer.logprobs(b), self._reference(trainer, b)) for b in packed)
        losses, metrics = self._judge(answers)
        found = {name: float(value) for name, value in ({"total_loss": losses.mean()} | metrics).items()}
        return StepOutput(answers[0::2].cross_entropy, found)

    def _reference(self, trainer: Trainer, samples: Sequence[Sample]) -> Tensor:
        if not self.config.needs.reference:
            return torch.zeros(len(samples))
        return summed(trainer.logprobs(samples, reference=True))

    def _judge(self, answers: Answers) -> tuple[Tensor, dict[str, Tensor]]:
        chosen, rejected = answers[0::2], answers[1::2]
        rewards = self.beta * (answers.log_ratio if self.config.needs.reference else answers.mean_logprob)
        margins = rewards[0::2] - rewards[1::2]
        metrics = {"reward_accuracy": (margins > 0).double().mean(), "reward_margin": margins.mean()}
        # Unlike the rewards, this means the same before training, and a slight move leaves it as it was.
        metrics["ranking_accuracy"] = (chosen.logprob > rejected.logprob).double().mean()
        return self.loss(chosen, rejected) - self.keys.sft_weight * chosen.mean_logprob, metrics
