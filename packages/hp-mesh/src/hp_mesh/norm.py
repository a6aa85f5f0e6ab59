"""The global gradient norm, with each element counted once."""

from collections.abc import Iterable, Mapping

import torch
from torch.distributed.tensor import DTensor

from hp_mesh._compat import foreach_norm
from hp_mesh.context import MeshContext

# A CPU sums a long fp32 vector nearly in order, which loses digits; short pieces do not.
_CPU_PIECE = 1 << 18


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a DTensor, or a plain tensor whole, detached and sharing its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gradient_norm(
    parameters: Iterable[torch.Tensor],
    mesh: MeshContext,
    *,
    counted: bool = False,
    also_sum: Mapping[str, torch.Tensor] | None = None,
) -> tuple[float, dict[str, torch.Tensor]]:
    """Return the L2 norm of reduced gradients, and the sums of `also_sum`, which share its one collective.

    A plain gradient is taken to be the same on every rank; a DTensor says how it is sharded. Where
    neither holds, pass each rank only the parameters whose local part it is to count, and `counted`.
    """
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    mine = [local_part(gradient) for gradient in gradients if counted or _counts_here(gradient, mesh)]
    totals = mesh.sum({**(also_sum or {}), "": _sum_of_squares([grad for grad in mine if grad.numel()])})
    return float(totals.pop("").sqrt()), totals


def _counts_here(gradient: torch.Tensor, mesh: MeshContext) -> bool:
    if not isinstance(gradient, DTensor):
        return mesh.rank == 0
    # The ranks outside its mesh hold copies, except those of another pipeline stage.
    own_mesh = gradient.device_mesh
    if own_mesh.size() < mesh.size and mesh.pp.rank * (mesh.size // mesh.pp.size) not in own_mesh.mesh:
        return False
    places = zip(gradient.placements, own_mesh.get_coordinate() or (), strict=True)
    return all(index == 0 for placement, index in places if placement.is_replicate())


def _sum_of_squares(tensors: list[torch.Tensor]) -> torch.Tensor:
    if not tensors:
        return torch.zeros(())
    if tensors[0].is_cpu:
        pieces = (piece.float() for tensor in tensors for piece in tensor.flatten().split(_CPU_PIECE))
        return torch.stack([piece.dot(piece) for piece in pieces]).sum()
    return torch.stack(foreach_norm(tensors)).square().sum()
