"""The Trainer's calls in plain transformers, a document at a time, so that an algorithm can step on both."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hp_base import InputError
from hp_data import MediaReader, Sample
from hp_models.plain_step import Document, PlainStep, Routes, cross_entropy, in_pieces
from hp_sampling import Completion
from hp_trainer.events import StepOutput
from hp_trainer.trainer.losses import Loss, call_loss
from hp_trainer.trainer.parity.compare import as_documents
from hp_trainer.trainer.teacher import Distillation


@dataclass(frozen=True)
class PlainTrainer:
    """It takes no update, so `model` is its own reference. It repeats the layout's `completions`."""

    model: PlainStep
    reference: PlainStep | None
    teacher: PlainStep | None
    trained: Sequence[str]
    routes: Routes
    follow: bool
    media: MediaReader | None
    completions: Iterator[list[list[Completion]]]
    max_seq_len: int
    vocab_size: int

    def __getattr__(self, name: str) -> Any:
        raise InputError(f"verify cannot follow an algorithm that calls Trainer.{name}.\nVerify without it.")

    def pack(self, samples: Sequence[Sample], group_size: int = 1) -> Sequence[Sample]:
        return samples

    def add_zero_gradient(self) -> None:
        raise InputError(
            "the first step has no loss, so there is no gradient to compare.\n"
            "If its completions were all cut off, raise generation.max_new_tokens."
        )

    def sample(self, *_: Any, **__: Any) -> list[list[Completion]]:
        return next(self.completions)

    @torch.no_grad()
    def logprobs(
        self, samples: Sequence[Sample], reference: bool = False, temperature: float = 1.0
    ) -> list[Tensor]:
        other = self.reference if reference else None
        return [
            self._logprobs(document, temperature, other) for document in as_documents(samples, self.media)
        ]

    def forward_backward(
        self, samples: Sequence[Sample], loss: Loss | Distillation | None = None, temperature: float = 1.0
    ) -> StepOutput:
        documents = as_documents(samples, self.media)
        if loss is None:
            return StepOutput(self.model.run(documents, self.routes, self.trained, follow=self.follow))
        self.model.track(self.trained)
        if isinstance(loss, Distillation):
            total = sum(float(weights.sum()) for _, weights, _ in documents)
            return StepOutput(sum(self._distil(document, loss, total) for document in documents))
        logprobs = self.logprobs(samples, temperature=temperature)
        counts = list(map(len, logprobs))
        output, weights = call_loss(loss, torch.cat(logprobs), counts, samples)
        for document, own in zip(documents, weights.split(counts), strict=True):
            (-own @ self._logprobs(document, temperature)).backward()
        return output

    def _logits(self, document: Document, other: PlainStep | None = None) -> Tensor:
        """Return the logits of a document's targets."""
        logits = (
            other.logits(document, {}, False)
            if other
            else self.model.logits(document, self.routes, self.follow)
        )
        return logits[document[1][1:] > 0]

    def _logprobs(self, document: Document, temperature: float, other: PlainStep | None = None) -> Tensor:
        ids, weights, _ = document
        return -self.model.losses(self._logits(document, other) / temperature, ids[weights > 0])

    def _distil(self, document: Document, loss: Distillation, total: float) -> float:
        ids, weights, arguments = document
        with torch.no_grad():
            known = ids.clamp(max=self.vocab_size - 1)
            taught = self._logits(
                (known, weights, lambda: {**arguments(), "input_ids": known[None]}), self.teacher
            )
        logits = self._logits(document)
        losses = in_pieces(
            partial(_divergence, loss), logits[:, : self.vocab_size], taught[:, : self.vocab_size]
        )
        losses = losses + loss.sft_weight * cross_entropy(logits, ids[weights > 0])
        (value := losses @ weights[weights > 0] / total).backward()
        return value.item()


def _divergence(loss: Distillation, logits: Tensor, taught: Tensor) -> Tensor:
    def kl(p: Tensor, q: Tensor) -> Tensor:
        return F.kl_div(q, p, reduction="none", log_target=True).sum(-1)

    s, t = ((rows.double() / loss.temperature).log_softmax(-1) for rows in (logits, taught))
    if loss.beta in (0, 1):
        found = kl(s, t) if loss.beta else kl(t, s)
    else:
        mixture = (loss.beta * t.exp() + (1 - loss.beta) * s.exp()).log()
        found = loss.beta * kl(t, mixture) + (1 - loss.beta) * kl(s, mixture)
    return (loss.temperature**2 * found).float()
