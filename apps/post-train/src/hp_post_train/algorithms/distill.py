"""Distillation from a teacher's whole distribution, on the records' answers or on the student's own."""

from collections.abc import Iterable
from dataclasses import replace
from types import MappingProxyType

import numpy as np
import torch
from torch import Tensor

from hp_data import Dataset, Sample
from hp_post_train.algorithms.answers import Records, complete, flat, with_answer
from hp_post_train.config import PostTrainConfig
from hp_trainer import Algorithm, Distillation, GroupLoss, InputError, Needs, OtherModel, StepOutput, Trainer


class Distill(Algorithm):
    """Evaluation is on the records' own answers in either case, so that its values can be compared."""

    greater_is_better = MappingProxyType({"total_loss": False, "divergence": False})

    def __init__(self, config: PostTrainConfig) -> None:
        super().__init__(config)
        keys, self.on_policy = config.distill, config.distill.on_policy
        self._teacher = OtherModel("distill.teacher", str(keys.teacher), keys.teacher_quantization)
        self.loss = Distillation(beta=keys.beta, temperature=keys.temperature, sft_weight=keys.sft_weight)

    @property
    def needs(self) -> Needs:
        return Needs(
            teacher=self._teacher, sampling="distill.on_policy" if self.on_policy else None, rules="answers"
        )

    def review(self, dataset: Dataset) -> list[str]:
        has_text = any(shape == "text" for store in dataset.corpus.stores for shape in store.shapes)
        if self.on_policy and (
            has_text or dataset.config.train_on == "all" or "text" in dataset.config.columns
        ):
            raise InputError(
                "distill.on_policy samples answers to prompts, and with plain text or data.train_on=all "
                "every token is a target.\nGive conversations, or turn distill.on_policy off."
            )
        return []

    def step(self, trainer: Trainer, records: Records) -> StepOutput:
        if not self.on_policy:
            return trainer.forward_backward(flat(records), self.loss)
        output = trainer.forward_backward(
            self._own_answers(trainer, records), replace(self.loss, sft_weight=0)
        )
        metrics = {"divergence": output.loss}
        if self.loss.sft_weight:
            metrics["lm_loss"] = self._learn_answers(trainer, flat(records))
        return StepOutput(output.loss + self.loss.sft_weight * metrics.get("lm_loss", 0), metrics)

    def evaluate(self, trainer: Trainer, batches: Iterable[Records]) -> StepOutput:
        found = trainer.evaluate((trainer.pack(flat(records)) for records in batches), self.loss)
        metrics = {"total_loss": found.loss, "divergence": found.metrics["divergence"]}
        return StepOutput(found.metrics["lm_loss"], metrics)

    def _own_answers(self, trainer: Trainer, records: Records) -> list[Sample]:
        """Return the records with the student's answer in place of their last one."""
        samples, found = [record[-1] for record in records], []
        for sample, completion in zip(samples, complete(trainer, samples, self.config), strict=True):
            ids = np.array(completion.token_ids)
            # The teacher cannot read on past a row that only pads the student's head.
            ids = ids[: 1 + min([len(ids), *np.flatnonzero(ids >= trainer.vocab_size)])]
            found.append(with_answer(sample, sample.last_answer_start, ids, np.ones(len(ids))))
        return found

    def _learn_answers(self, trainer: Trainer, samples: list[Sample]) -> float:
        """Add the gradient of `sft_weight` times the answers' cross-entropy, and return the latter."""
        weights = [torch.from_numpy(sample.weights[sample.weights > 0]) for sample in samples]
        scale = self.loss.sft_weight / sum(float(own.sum()) for own in weights)

        def loss(logprobs: list[Tensor], indices: list[int]) -> Tensor:
            return -scale * torch.cat(logprobs) @ torch.cat([weights[index] for index in indices])

        return trainer.forward_backward(samples, GroupLoss(loss)).loss / self.loss.sft_weight
