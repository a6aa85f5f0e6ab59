"""KTO, which learns from single answers that are labelled good or bad."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from types import MappingProxyType

import numpy as np
import torch
from torch import Tensor

from hp_data import Dataset, Sample
from hp_losses import kto_loss
from hp_post_train.algorithms.answers import Answers, Records, beside, first_target, flat, summed, with_answer
from hp_post_train.algorithms.pairwise import Preference
from hp_trainer import GroupLoss, Needs, RunContext, StepOutput, Trainer

_FAR_OUT_OF_BALANCE = 2


class KTO(Preference):
    """The baseline is taken over the whole step, so that it depends on no micro-batch and no rank."""

    greater_is_better = MappingProxyType(
        {"total_loss": False, "reward_accuracy": True, "reward_margin": True}
    )

    _media_tokens: Collection[int] = ()

    @property
    def needs(self) -> Needs:
        return Needs(learn_from="labels", reference=self.reference, rules="preferences")

    def start(self, run: RunContext) -> None:
        self._media_tokens = run.dataset.media_tokens

    def review(self, dataset: Dataset) -> list[str]:
        good, bad = dataset.label_counts
        if not (good and bad):
            return [
                f"all {good + bad:,} answers are labelled {'good' if good else 'bad'}, so KTO has nothing to "
                "set against them, whatever preference.good_weight and preference.bad_weight are; add "
                "answers of the other kind, or check data.columns.label"
            ]
        lighter, heavier = sorted((good * self.keys.good_weight, bad * self.keys.bad_weight))
        if heavier <= _FAR_OUT_OF_BALANCE * lighter:
            return []
        return [
            f"{good:,} answers are good and {bad:,} bad, so one kind prevails; to balance them, set "
            f"preference.good_weight={max(bad / good, 1):.3g} preference.bad_weight={max(good / bad, 1):.3g}"
        ]

    def reference_samples(self, trainer: Trainer, records: Records) -> list[Sample]:
        return flat(records) + _mismatched(records, trainer.max_seq_len, list(self._media_tokens))

    def step(self, trainer: Trainer, records: Records) -> StepOutput:
        samples = flat(records)
        reference, baseline = self._reference_and_baseline(trainer, records)
        good = torch.tensor([sample.label for sample in samples])

        def loss(logprobs: list[Tensor], indices: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
            ratios, labels = (
                summed(logprobs) - beside(logprobs, reference[indices]),
                beside(logprobs, good[indices]),
            )
            losses = self._losses(ratios, labels, baseline)
            return losses.sum() / len(samples), self._metrics(ratios, labels, baseline) | {"kl": baseline}

        return trainer.forward_backward(samples, GroupLoss(loss, on_device=True))

    def evaluate(self, trainer: Trainer, batches: Iterable[Records]) -> StepOutput:
        parts, labels, baselines = [], [], []
        for records in batches:
            samples, (reference, own) = flat(records), self._reference_and_baseline(trainer, records)
            parts.append(Answers.of(trainer.logprobs(samples), reference))
            labels += [sample.label for sample in samples]
            baselines += [own] * len(samples)
        answers, good, baseline = Answers.joined(parts), torch.tensor(labels), torch.stack(baselines)
        metrics = {"total_loss": self._losses(answers.log_ratio, good, baseline).mean()}
        metrics |= self._metrics(answers.log_ratio, good, baseline)
        lm_loss = (answers[good] if good.any() else answers).cross_entropy
        return StepOutput(lm_loss, {name: float(value) for name, value in metrics.items()})

    def _reference_and_baseline(self, trainer: Trainer, records: Records) -> tuple[Tensor, Tensor]:
        """Return each answer's log-probability under the reference, and the estimate of the KL from it."""
        samples, count = self.reference_samples(trainer, records), len(flat(records))
        reference = summed(trainer.logprobs(samples, reference=True))
        if len(samples) == count:
            return reference, reference.new_zeros(())
        ratios = summed(trainer.logprobs(samples[count:])) - reference[count:]
        return reference[:count], ratios.mean().clamp(min=0)

    def _losses(self, ratios: Tensor, good: Tensor, baseline: Tensor) -> Tensor:
        weights = {"good_weight": self.keys.good_weight, "bad_weight": self.keys.bad_weight}
        return kto_loss(ratios, good, baseline=baseline, beta=self.beta, **weights)

    def _metrics(self, ratios: Tensor, good: Tensor, baseline: Tensor) -> dict[str, Tensor]:
        """The margin is the good answers' mean reward less the bad ones'. An absent kind counts as 0."""
        of_good, of_bad = (
            self.beta * ratios.where(kind, 0).sum() / kind.sum().clamp(min=1) for kind in (good, ~good)
        )
        right = torch.where(good, ratios > baseline, ratios < baseline)
        return {"reward_accuracy": right.double().mean(), "reward_margin": of_good - of_bad}


def _mismatched(records: Records, max_seq_len: int, media_tokens: list[int]) -> list[Sample]:
    """Return each record's prompt with the previous record's answer, as far as that fits.

    An answer with a tool's image in it ends before that.
    """
    found = []
    for index, record in enumerate(records if len(records) > 1 else ()):
        previous: Sequence[Sample] = records[index - 1]
        for side, sample in enumerate(record):
            other = previous[side % len(previous)]
            start, begin = first_target(sample), first_target(other)
            end = begin + min([len(other), *np.flatnonzero(np.isin(other.input_ids[begin:], media_tokens))])
            joined = with_answer(sample, start, other.input_ids[begin:end], other.weights[begin:end])
            slots = np.isin(sample.input_ids[:start], media_tokens).sum()
            seen = int((np.cumsum([one.slots for one in sample.media]) <= slots).sum())
            found.append(replace(joined.head(max_seq_len), media=sample.media[:seen]))
    return found
