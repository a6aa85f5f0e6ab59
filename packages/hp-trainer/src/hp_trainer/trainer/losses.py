"""How each kind of loss runs: the cross-entropy, a sum over groups, and any function of log-probabilities.

A function is differentiated on the host. By the chain rule, the model's gradient is then that of a
cross-entropy in which each target has the weight -d loss / d log-probability.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from hp_base import InputError
from hp_data import Sample, fit_together
from hp_mesh import MeshContext, to_device
from hp_models import Reweighting
from hp_trainer.events import StepOutput
from hp_trainer.trainer.batch import GlobalBatch
from hp_trainer.trainer.checks import on_all_ranks
from hp_trainer.trainer.module import TrainModule
from hp_trainer.trainer.share import BatchShare

Result = Tensor | tuple[Tensor, Mapping[str, Any]]
_TOLERANCE = 1e-3  # Machines may round differently, but no more than this.
Loss = Callable[[list[Tensor], Sequence[Sample]], Result]


class Differentiated(NamedTuple):
    output: StepOutput
    weights: Tensor  # [all targets] the weight of each one's cross-entropy


def differentiate(
    loss: Loss, logprobs: Tensor, counts: list[int], samples: Sequence[Sample], mesh: MeshContext
) -> Differentiated:
    """Call the loss on every rank, and return rank 0's result. `counts` splits `logprobs` by sample."""
    mine = on_all_ranks(mesh, "the loss", lambda: call_loss(loss, logprobs, counts, samples), lambda _: {})
    first = mesh.on_first_rank(lambda: mine)
    differs = (mine.weights - first.weights).norm() > _TOLERANCE * first.weights.norm()
    if any(everyones := mesh.gather_objects(bool(differs))):
        raise InputError(
            f"the loss has another gradient on rank {everyones.index(True)} than on rank 0.\n"
            "Give every rank the same loss, with the same advantages, references and random numbers."
        )
    return first


def call_loss(loss: Loss, logprobs: Tensor, counts: list[int], samples: Sequence[Sample]) -> Differentiated:
    """Call the loss on this rank alone, and check what it returns."""
    leaf = logprobs.clone().requires_grad_()
    # Copies may be changed in place, which a leaf's views may not.
    result: Any = loss([part.clone() for part in leaf.split(counts)], samples)
    value, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not (isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point()):
        what = f"a {value.dtype} tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else None
        raise InputError(
            f"the loss returned {what or f'a {type(value).__name__}'}, and no scalar tensor.\n"
            "Return one number as a tensor, as from .mean() or .sum(), or that and a dict of metrics."
        )
    try:
        numbers = {
            str(name): float(v.detach() if isinstance(v, Tensor) else v) for name, v in metrics.items()
        }
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise InputError(
            "the loss's second result is no dict of numbers.\nGive each metric a name and one number."
        ) from None
    if value.requires_grad:
        value.backward()
    if leaf.grad is None:
        raise InputError(
            "the loss does not depend on the log-probabilities, so it has no gradient.\n"
            "Compute it from them with torch operations, without .item(), .detach() or torch.tensor()."
        )
    return Differentiated(StepOutput(value.item(), numbers), -leaf.grad)


@dataclass(frozen=True)
class GroupLoss:
    """A loss that is a sum over groups of `size` consecutive samples, such as pairs or single answers.

    `function(logprobs, indices)` gets the log-probabilities of some whole groups' samples, and where those
    stand among all samples. It returns their part of the loss, so it divides by totals of the whole step.
    It may add a dict of metrics. Those that count come from a last call, on all samples.

    `constant_gradient` promises that the gradient is the same for any log-probabilities, as that of a plain
    policy gradient is. The head then runs once too. `on_device` promises that `function` also takes tensors
    on the model's device, and reads no value there. The host then waits for no forward pass.
    """

    function: Callable[[list[Tensor], list[int]], Result]
    size: int = 1
    constant_gradient: bool = False
    on_device: bool = False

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


def grouped_loss(module: TrainModule, batch: GlobalBatch, loss: GroupLoss) -> StepOutput:
    """Add the gradient of a loss in whose groups the batch is packed, with one pass of the decoder.

    In each micro-batch the head gives the log-probabilities, the loss of its groups is differentiated, and
    the head runs again with the resulting weights. Only a group that is too large for one micro-batch needs
    a forward pass beforehand.
    """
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
        if loss.on_device and module.mesh.traits.ieee_arithmetic and not losses.is_cpu:
            return _on_device(loss, batch, at, indices, losses, weights)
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


@torch.enable_grad()
def _on_device(
    loss: GroupLoss, batch: GlobalBatch, at: int, indices: list[int], losses: Tensor, known: Tensor
) -> Tensor:
    """Return a micro-batch's weights [targets]: those `known` ahead, and those of the `indices`."""
    rows = torch.empty(len(known), dtype=torch.long)
    rows[batch.places[at]] = batch.micro_batches[at].target_index
    rows = to_device(rows[batch.places_of(indices)], losses.device)
    leaf = (-losses[rows]).requires_grad_()
    result = loss.function(list(leaf.split([batch.target_counts[index] for index in indices])), indices)
    (gradient,) = torch.autograd.grad(result if isinstance(result, Tensor) else result[0], leaf)
    # Unlike `index_add_`, this sums a shared target's weights in a fixed order.
    return to_device(batch.merged(at, known), losses.device).index_put_((rows,), -gradient, accumulate=True)


def _of_some(loss: GroupLoss, batch: GlobalBatch, logprobs: Tensor, indices: list[int]) -> Differentiated:
    """Differentiate the loss of the samples at `indices`. `logprobs` is [all targets]."""
    counts = [batch.target_counts[index] for index in indices]
    return call_loss(
        lambda own, _: loss.function(own, indices), logprobs[batch.places_of(indices)], counts, ()
    )


def custom_loss(module: TrainModule, batch: GlobalBatch, loss: Loss, samples: Sequence[Sample]) -> StepOutput:
    """Add the gradient of any function, which takes a forward pass beforehand."""
    output, weights = differentiate(loss, module.logprobs(batch), batch.target_counts, samples, module.mesh)
    module.forward_backward(batch.reweighted(weights))
    return output


def cross_entropy(module: TrainModule, batch: GlobalBatch) -> StepOutput:
    """Add the gradient of the weighted mean cross-entropy, with the config's further terms."""
    if isinstance(batch, BatchShare):
        batch = batch.joined(module.mesh, module.spec.media)
    done = module.forward_backward(batch)
    return mean_cross_entropy(done.source_sums, batch.source_weights, done.terms)


def mean_cross_entropy(sums: Tensor, weights: Tensor, terms: Mapping[str, float]) -> StepOutput:
    """Return the default loss, from each source's weighted sum and total weight [sources]."""
    metrics = {"lm_loss": float(sums.sum() / weights.sum()), **terms}
    pairs = enumerate(zip(sums.tolist(), weights.tolist(), strict=True))
    return StepOutput(
        sum(metrics.values()), metrics, {source: s / weight for source, (s, weight) in pairs if weight}
    )
