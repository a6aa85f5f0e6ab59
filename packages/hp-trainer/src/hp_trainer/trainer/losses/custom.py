"""A user's loss: any differentiable function of all of a call's log-probabilities.

The loss is differentiated on the host. By the chain rule, the model's gradient is then that of a
cross-entropy in which each target has the weight -d loss / d log-probability.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from hp_base import InputError
from hp_data import Sample
from hp_mesh import MeshContext
from hp_trainer.trainer.checks import on_all_ranks
from hp_trainer.trainer.outputs import StepOutput

Loss = Callable[[list[Tensor], Sequence[Sample]], Tensor | tuple[Tensor, Mapping[str, Any]]]

# Machines may round differently, but no more than this.
_RANKS_AGREE_TO = 1e-3


class Differentiated(NamedTuple):
    output: StepOutput
    weights: Tensor  # [all targets] the weight of each one's cross-entropy


def differentiate(
    loss: Loss, logprobs: Tensor, counts: list[int], samples: Sequence[Sample], mesh: MeshContext
) -> Differentiated:
    """Call the loss on every rank, and return rank 0's result. `counts` splits `logprobs` by sample."""
    mine = on_all_ranks(mesh, "the loss", lambda: call_loss(loss, logprobs, counts, samples), lambda _: {})
    first = mesh.on_first_rank(lambda: mine)
    differs = (mine.weights - first.weights).norm() > _RANKS_AGREE_TO * first.weights.norm()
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
