"""The methods that learn from a chosen and a rejected answer: DPO, IPO, SimPO and ORPO."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType

import torch
from torch import Tensor

from hp_base import say
from hp_data import Sample
from hp_losses import dpo_loss, ipo_loss, orpo_loss, simpo_loss
from hp_post_train.algorithms.answers import Answers, Records, flat, summed
from hp_post_train.config import PostTrainConfig
from hp_trainer import Algorithm, GroupLoss, Needs, OtherModel, StepOutput, Trainer


class Preference(Algorithm):
    """What the methods on pairs share with KTO."""

    def __init__(self, config: PostTrainConfig) -> None:
        super().__init__(config)
        self.keys, self.beta = config.preference, config.beta

    @property
    def reference(self) -> bool | OtherModel:
        return OtherModel("preference.reference", self.keys.reference) if self.keys.reference else True

    def headline(self, history: Mapping[str, tuple[float, float]]) -> list[str]:
        # Before the first update these mean nothing.
        last = {
            name: history[name][1]
            for name in ("eval/reward_accuracy", "eval/reward_margin")
            if name in history
        }
        return super().headline(history) + [
            f"{re.sub('[/_]', ' ', name)} {value:.4f}" for name, value in last.items()
        ]


class Pairwise(Preference):
    """A step's loss is the mean over its pairs. A record is its chosen sample and its rejected one."""

    greater_is_better = MappingProxyType(
        {"total_loss": False, "reward_accuracy": True, "reward_margin": True, "ranking_accuracy": True}
    )

    @property
    def needs(self) -> Needs:
        return Needs(learn_from="pairs", group_size=2, reference=self.reference, rules="preferences")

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

        return trainer.forward_backward(records, GroupLoss(loss, size=2, on_device=True))

    def evaluate(self, trainer: Trainer, batches: Iterable[Records]) -> StepOutput:
        packed = (self.prepare(trainer, records) for records in batches)
        answers = Answers.joined(Answers.of(trainer.logprobs(b), self._reference(trainer, b)) for b in packed)
        losses, metrics = self._judge(answers)
        found = {name: float(value) for name, value in ({"total_loss": losses.mean()} | metrics).items()}
        return StepOutput(answers[0::2].cross_entropy, found)

    def conclude(self, metrics: Mapping[int, Mapping[str, float]], best: int | None) -> None:
        key = "eval/ranking_accuracy"
        ranked = {step: logged[key] for step, logged in metrics.items() if key in logged}
        if (step := best or max(ranked, default=0)) and step in ranked:
            before = f", against {ranked[0]:.1%} before training" if 0 in ranked else ""
            say(
                f"At step {step}, the chosen answer is the likelier one in {ranked[step]:.1%} of the "
                f"held-out pairs{before}. The reward accuracy does not show that the answers are "
                "better; eval does."
            )

    def _reference(self, trainer: Trainer, samples: Sequence[Sample]) -> Tensor:
        if not self.reference:
            return torch.zeros(len(samples))
        return summed(trainer.logprobs(samples, reference=True))

    def _judge(self, answers: Answers) -> tuple[Tensor, dict[str, Tensor]]:
        chosen, rejected = answers[0::2], answers[1::2]
        rewards = self.beta * (answers.log_ratio if self.reference else answers.mean_logprob)
        margins = rewards[0::2] - rewards[1::2]
        metrics = {"reward_accuracy": (margins > 0).double().mean(), "reward_margin": margins.mean()}
        # Unlike the rewards, this means the same before training, and a slight move leaves it as it was.
        metrics["ranking_accuracy"] = (chosen.logprob > rejected.logprob).double().mean()
        return self.loss(chosen, rejected) - self.keys.sft_weight * chosen.mean_logprob, metrics


class DPO(Pairwise):
    """The chosen answer is to gain on the reference more than the rejected one."""

    def loss(self, chosen: Answers, rejected: Answers) -> Tensor:
        smoothing = self.keys.label_smoothing
        return dpo_loss(chosen.log_ratio, rejected.log_ratio, beta=self.beta, label_smoothing=smoothing)


class IPO(Pairwise):
    """The gain of the chosen answer over the rejected one, for each token, is drawn to a fixed size."""

    def loss(self, chosen: Answers, rejected: Answers) -> Tensor:
        return ipo_loss(
            chosen.log_ratio / chosen.tokens, rejected.log_ratio / rejected.tokens, beta=self.beta
        )


class SimPO(Pairwise):
    """The chosen answer's mean log-probability is to win by a margin. There is no reference."""

    reference = False

    def loss(self, chosen: Answers, rejected: Answers) -> Tensor:
        return simpo_loss(chosen.mean_logprob, rejected.mean_logprob, beta=self.beta, margin=self.keys.margin)


class ORPO(Pairwise):
    """Fine-tuning on the chosen answer, with a term for its odds against the rejected one."""

    reference = False

    def loss(self, chosen: Answers, rejected: Answers) -> Tensor:
        return orpo_loss(chosen.mean_logprob, rejected.mean_logprob, beta=self.beta)
