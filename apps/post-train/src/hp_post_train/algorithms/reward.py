"""A reward model, which learns to give a pair's chosen answer the higher score."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from types import MappingProxyType

import torch
import torch.nn.functional as F
from torch import Tensor

from hp_data import Sample
from hp_eval import against_length, pair_scores
from hp_post_train.algorithms.answers import Records, flat
from hp_trainer import Algorithm, GroupLoss, Needs, StepOutput, Trainer


class Reward(Algorithm):
    """The Bradley-Terry loss. Under a score's head, a sample's one "log-probability" is its score."""

    greater_is_better = MappingProxyType(
        {"total_loss": False, "reward_accuracy": True, "reward_margin": True}
    )

    @property
    def needs(self) -> Needs:
        return Needs(learn_from="pairs", group_size=2, rules="preferences")

    def prepare(self, trainer: Trainer, records: Records) -> Sequence[Sample]:
        return trainer.pack(flat(records), group_size=2)

    def step(self, trainer: Trainer, records: Sequence[Sample]) -> StepOutput:
        def loss(scores: list[Tensor], _: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
            margins = _margins(scores)
            metrics = {"reward_accuracy": (margins > 0).float().mean(), "reward_margin": margins.mean()}
            return -F.logsigmoid(margins).sum() / (len(records) // 2), metrics

        return trainer.forward_backward(records, GroupLoss(loss, size=2, on_device=True))

    def evaluate(self, trainer: Trainer, batches: Iterable[Records]) -> StepOutput:
        scores, longer_by = list[Tensor](), list[int]()
        for records in batches:
            scores += trainer.logprobs(self.prepare(trainer, records))
            longer_by += (len(chosen) - len(rejected) for chosen, rejected in records)
        margins = _margins(scores)
        loss, each = -F.logsigmoid(margins).mean().item(), pair_scores(margins.tolist(), longer_by)
        metrics = {name: fmean(values) for name, values in each.items()} | against_length(each)
        return StepOutput(loss, {"total_loss": loss, **metrics, "reward_margin": margins.mean().item()})

    def headline(self, history: Mapping[str, tuple[float, float]]) -> list[str]:
        name = "eval/reward_accuracy"  # Before the first update all scores are equal.
        last = [f"eval reward accuracy {history[name][1]:.4f}"] if name in history else []
        return super().headline(history) + last


def _margins(scores: Sequence[Tensor]) -> Tensor:
    joined = torch.cat([*scores])
    return joined[0::2] - joined[1::2]
