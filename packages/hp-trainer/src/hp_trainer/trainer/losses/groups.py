"""A loss that is a sum over groups of samples, for which the decoder runs once.

In each micro-batch the head gives the log-probabilities, the loss of its groups is differentiated on the
host, and the head runs again with the resulting weights. Only a group that is too large for one micro-batch
needs a forward pass beforehand.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hp_base import InputError
from hp_data import Sample, fit_together
from hp_mesh import MeshContext, to_device
from hp_models import Reweighting
from hp_trainer.trainer.batch import GlobalBatch
from hp_trainer.trainer.losses.custom import Differentiated, call_loss, differentiate
from hp_trainer.trainer.module import TrainModule
from hp_trainer.trainer.outputs import StepOutput

Result = Tensor | tuple[Tensor, Mapping[str, Any]]
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class GroupLoss:
    """A loss that is a sum over groups of `size` consecutive samples, such as pairs or single answers.

    `function(logprobs, indices)` gets the log-probabilities of some whole groups' samples, and where those
    stand among all samples. It returns their part of the loss, so it divides by totals of the whole step.
    It may add a dict of metrics. Those that count come from a last call, on all samples.

    `constant_gradient` promises that the gradient is the same for any log-probabilities, as that of a plain
    policy gradient is. The head then runs once too.
    """

    function: Callable[[list[Tensor], list[int]], Result]
    size: int = 1
    constant_gradient: bool = False

    def __call__(self, logprobs: list[Tensor], samples: Sequence[Sample]) -> Result:
        return self.function(logprobs, list(range(len(samples))))


def try_out(loss: GroupLoss, batch: GlobalBatch, mesh: MeshContext) -> None:
    """Refuse a loss that fails, differs between ranks or is no sum, while no rank waits for another."""
    made_up = -torch.ones(sum(batch.target_counts))
    whole = differentiate(loss, made_up, batch.target_counts, batch.samples, mesh).weights
    part = _of_some(loss, batch, made_up, list(range(loss.size))).weights
    if (part - whole[: len(part)]).norm() > _TOLERANCE * part.norm():
        raise InputError(
            "the GroupLoss is no sum: a group has another gradient alone than among the others.\n"
            "Divide by a total of the whole step in place of .mean(), or pass a plain function as the loss."
        )


def forward_backward_once(module: TrainModule, batch: GlobalBatch, loss: GroupLoss) -> StepOutput:
    """Add the loss's gradient. The batch has been packed in the loss's groups."""
    starts = range(0, len(batch), loss.size)
    too_large = (at for at in starts if not fit_together(batch[at : at + loss.size], batch.packing))
    apart = [index for at in too_large for index in range(at, at + loss.size)]
    logprobs, weights = torch.zeros(2, sum(batch.target_counts))
    if loss.constant_gradient:
        apart, logprobs = list(range(len(batch))), logprobs - 1
    elif apart:
        logprobs[batch.places_of(apart)] = module.logprobs(module.pack([batch[index] for index in apart]))
    if apart:
        weights[batch.places_of(apart)] = _of_some(loss, batch, logprobs, apart).weights
    index_of = {id(sample): index for index, sample in enumerate(batch)}

    def factors(at: int, indices: list[int], losses: Tensor) -> Tensor:
        for axis in (module.mesh.tp, module.mesh.cp):
            if axis.size > 1:
                dist.all_reduce(losses, group=axis.group)
        logprobs[batch.places[at]] = -losses.cpu()[batch.micro_batches[at].target_index]
        with torch.enable_grad():
            weights[batch.places_of(indices)] = _of_some(loss, batch, logprobs, indices).weights
        return to_device(batch.merged(at, weights), losses.device)

    own = [sorted({index_of[id(sample)] for sample in b.samples} - set(apart)) for b in batch.micro_batches]
    tasks = [Reweighting(partial(factors, at, some)) if some else None for at, some in enumerate(own)]
    done = module.forward_backward(batch.reweighted(weights).with_tasks(tasks, keeps_losses=True))
    output, final = call_loss(loss, -done.extra_sums["losses"], batch.target_counts, batch.samples)
    if loss.constant_gradient and (final - weights).norm() > _TOLERANCE * weights.norm():
        module.clear_gradients()
        raise InputError(
            "the GroupLoss's gradient depends on the log-probabilities, so all gradients were dropped.\n"
            "Leave constant_gradient off."
        )
    return output


def _of_some(loss: GroupLoss, batch: GlobalBatch, logprobs: Tensor, indices: list[int]) -> Differentiated:
    """Differentiate the loss of the samples at `indices`. `logprobs` is [all targets]."""
    counts = [batch.target_counts[index] for index in indices]
    return call_loss(
        lambda own, _: loss.function(own, indices), logprobs[batch.places_of(indices)], counts, ()
    )
