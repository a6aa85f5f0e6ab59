"""What optimizer, norm and checkpoint see of a module, whatever its layout."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from hp_mesh import Axis, MeshContext, gradient_norm, local_part
from hp_parallel.data_parallel.placement import ParameterPlacement

_ELEMENTS_A_COLLECTIVE = 1 << 24


class LocalShard(NamedTuple):
    """A box of a whole tensor: where it starts, and a view of this rank's memory for it."""

    offsets: tuple[int, ...]
    values: Tensor

    def of(self, whole: Tensor) -> Tensor:
        return whole[
            tuple(slice(at, at + size) for at, size in zip(self.offsets, self.values.shape, strict=True))
        ]


class ShardedParameters(ABC):
    """This rank's parts of named fp32 parameters, with fp32 gradients summed over micro-batches and ranks.

    A round is `before_micro_batch`, forward and backward for each micro-batch, and then `finish_gradients`.
    A step is one round or several, whose gradients add up, then the optimizer, and then `after_update`.
    Forward passes without gradients may come between rounds. Nobody else may set a gradient to None.
    """

    trainable: dict[str, nn.Parameter]
    frozen: dict[str, nn.Parameter]  # held once, in the compute type
    in_lockstep: bool  # whether every rank must run the same number of micro-batches

    def __init__(self, places: Mapping[str, ParameterPlacement], mesh: MeshContext) -> None:
        self._places, self._mesh = places, mesh
        # If set for a step, it sees each gradient of this rank's micro-batches, before any reduction.
        self.on_local_gradient: Callable[[str, Tensor], None] | None = None
        # Of every trainable parameter, on whichever rank.
        self.shapes = {name: place.shape for name, place in places.items() if place.trainable}
        self._summed_over_copies = False

    def before_micro_batch(self, *, last: bool) -> None:
        """Prepare for a micro-batch's forward and backward. `last` says whether it ends the round."""
        if torch.is_grad_enabled():
            self._reopen_gradients()

    def before_pipeline(self) -> None:
        """Prepare for forwards and backwards in any order, in place of `before_micro_batch`."""
        if torch.is_grad_enabled():
            self._reopen_gradients()

    def after_backward(self) -> None:  # noqa: B027
        """Take in gradients that came outside the module's own backward."""

    def refresh(self) -> None:  # noqa: B027
        """Let the module see the values that `trainable` now holds, and leave the gradients as they are.

        Call it outside a round, and on every rank.
        """

    def after_update(self) -> None:
        """Clear the gradients, and let the module see the values that `trainable` now holds."""
        self.refresh()
        self._clear_gradients()
        self._summed_over_copies = False

    def _clear_gradients(self) -> None:
        for parameter in self.trainable.values():
            parameter.grad = None

    def _reopen_gradients(self) -> None:
        """Leave the earlier rounds' sum in one copy alone, since TP and PP ranks will add theirs up again."""
        if self._summed_over_copies:
            self._summed_over_copies = False
            for name, parameter in self.trainable.items():
                if parameter.grad is not None and any(axis.rank for axis in self._places[name].copies):
                    local_part(parameter.grad).zero_()

    @abstractmethod
    def _reduce_over_data(self) -> None: ...

    @abstractmethod
    def _replicas(self, place: ParameterPlacement) -> Axis:
        """The data-parallel ranks that hold the same elements."""

    def _show_local_gradients(self) -> None:
        for name, parameter in self.trainable.items():
            if self.on_local_gradient and parameter.grad is not None:
                self.on_local_gradient(name, parameter.grad)

    def finish_gradients(self) -> None:
        """Leave each trainable parameter its part of the whole step's gradient, zero if it was unused."""
        self._reopen_gradients()  # for a round in which this rank had no micro-batch
        self._reduce_over_data()
        for axis in dict.fromkeys((self._mesh.tp, self._mesh.pp_ends, self._mesh.pp)):
            sum_over(axis, [p for name, p in self.trainable.items() if axis in self._places[name].copies])
        self._summed_over_copies = True

    def owns(self, name: str) -> bool:
        """Whether this rank's part is the copy that counts, in a norm or a checkpoint."""
        place = self._places[name]
        return place.held and not any(axis.rank for axis in (*place.copies, self._replicas(place)))

    def gradient_norm(self, also_sum: Mapping[str, Tensor] | None = None) -> tuple[float, dict[str, Tensor]]:
        """As `hp_mesh.gradient_norm`, for the whole model."""
        owned = [parameter for name, parameter in self.trainable.items() if self.owns(name)]
        return gradient_norm(owned, self._mesh, counted=True, also_sum=also_sum)

    def pieces(self, name: str, like: Tensor | None = None) -> list[LocalShard]:
        """The boxes that this rank holds of a parameter, or of `like`: its gradient or a moment."""
        place = self._places[name]
        if not place.held:
            return []
        parameter = self.trainable[name] if name in self.trainable else self.frozen[name]
        values, starts = local_part(parameter if like is None else like), [0] * parameter.ndim
        if isinstance(parameter, DTensor) and isinstance(shard := parameter.placements[-1], Shard):
            mesh = parameter.device_mesh
            starts[shard.dim] = -(-parameter.shape[shard.dim] // mesh.size(-1)) * mesh.get_local_rank(
                mesh.ndim - 1
            )
        if not place.runs:
            return [LocalShard(tuple(starts), values)] if values.numel() else []
        dim, pieces, before = place.dim, [], 0
        for run in place.runs:
            first, end = max(before, starts[dim]), min(before + len(run), starts[dim] + values.shape[dim])
            if first < end and values.numel():
                offsets = (*starts[:dim], run.start + first - before, *starts[dim + 1 :])
                pieces.append(LocalShard(offsets, values.narrow(dim, first - starts[dim], end - first)))
            before += len(run)
        return pieces

    def holds(self, name: str) -> bool:
        return self._places[name].held

    def assign(self, name: str, whole: Tensor) -> None:
        """Keep this rank's part of a parameter's value. Call `after_update` after the last one."""
        if whole.shape != (shape := self._places[name].shape):
            raise ValueError(f"{name} has the shape {tuple(shape)}, not {tuple(whole.shape)}")
        for piece in self.pieces(name):
            piece.values.copy_(piece.of(whole.detach()))

    def gather(self, name: str, *, gradient: bool = False) -> Tensor:
        """A trainable parameter or its gradient, whole and on the host. Every rank must ask."""
        whole = torch.zeros(self.shapes[name])
        if self.owns(name):
            for piece in self.pieces(name, self.trainable[name].grad if gradient else None):
                piece.of(whole).copy_(piece.values)
        for run in whole.view(-1).split(_ELEMENTS_A_COLLECTIVE) if self._mesh.size > 1 else ():
            dist.all_reduce(on_device := run.to(self._mesh.device))
            run.copy_(on_device)
        return whole


def sum_over(axis: Axis, parameters: Sequence[Tensor]) -> None:
    """Sum gradients in place. Small ones travel together."""
    buckets: list[list[Tensor]] = []
    room = 0
    for parameter in parameters if axis.size > 1 else ():
        assert parameter.grad is not None
        gradient = local_part(parameter.grad)
        if not buckets or gradient.numel() > room:
            buckets.append([])
            room = _ELEMENTS_A_COLLECTIVE
        buckets[-1].append(gradient)
        room -= gradient.numel()
    for bucket in buckets:
        flat = (
            torch.cat([gradient.flatten() for gradient in bucket]) if len(bucket) > 1 else bucket[0].flatten()
        )
        if flat.numel():
            dist.all_reduce(flat, group=axis.group)
        for gradient, total in zip(
            bucket, flat.split([gradient.numel() for gradient in bucket]), strict=True
        ):
            gradient.copy_(total.view(gradient.shape))


def by_role(
    module: nn.Module, names: Mapping[str, str]
) -> tuple[dict[str, nn.Parameter], dict[str, nn.Parameter]]:
    """The trainable parameters and the frozen ones. `names` gives a tied one its first name."""
    held = {names[name]: parameter for name, parameter in module.named_parameters()}
    # In the whole model's order, which is the same on every pipeline stage.
    ordered = {name: held[name] for name in names if name in held}
    return (
        {name: parameter for name, parameter in ordered.items() if parameter.requires_grad},
        {name: parameter for name, parameter in ordered.items() if not parameter.requires_grad},
    )


def set_types(module: nn.Module, frozen: torch.dtype) -> None:
    """What is trained is held in fp32."""
    for parameter in module.parameters():
        if parameter.is_floating_point():
            replace_data(
                parameter,
                parameter.detach().to(torch.float32 if parameter.requires_grad else frozen).contiguous(),
            )


def fill_missing_gradients(parameters: Iterable[nn.Parameter]) -> None:
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)


def replace_data(parameter: nn.Parameter, data: Tensor) -> None:
    """Give a parameter other storage. The object stays, so tied parameters stay tied."""
    torch.utils.swap_tensors(parameter, nn.Parameter(data, requires_grad=parameter.requires_grad))
