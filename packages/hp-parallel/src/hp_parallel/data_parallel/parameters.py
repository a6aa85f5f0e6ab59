"""What the optimizer, the gradient norm and a checkpoint see of a module, whatever its layout."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from hp_mesh import Axis, MeshContext, gradient_norm, local_part
from hp_parallel.data_parallel.copies import BUCKET_ELEMENTS, buckets_of, copy_each, exchanged
from hp_parallel.data_parallel.master_weights import MasterWeights
from hp_parallel.data_parallel.placement import ParameterPlacement


class LocalShard(NamedTuple):
    """A rectangular part of a whole tensor: where it starts, and a view of this rank's memory for it."""

    offsets: tuple[int, ...]
    values: Tensor

    def of(self, whole: Tensor) -> Tensor:
        """Return the view of `whole` that this shard covers."""
        sides = zip(self.offsets, self.values.shape, strict=True)
        return whole[tuple(slice(at, at + size) for at, size in sides)]


class Weights(ABC):
    """This rank's shards of a module's parameters, with fp32 gradients summed over micro-batches and ranks.

    A round is `before_micro_batch`, forward and backward for each micro-batch, and then `finish_gradients`.
    A step is one round or several, whose gradients add up, then the optimizer, and then `after_update`.
    Forward passes without gradients may come between rounds. Nobody else may set a gradient to None.
    """

    trainable: dict[str, nn.Parameter]
    frozen: dict[str, nn.Parameter]  # These have no master, and are held in the type in which they compute.
    in_lockstep: bool  # If true, every rank must run the same number of micro-batches.
    sums: MasterWeights | None = None  # the gradients' sums, if all stay at one address on the device

    def __init__(self, places: Mapping[str, ParameterPlacement], mesh: MeshContext) -> None:
        self._placements, self._mesh = places, mesh
        # If set, this sees each gradient of this rank's micro-batches before any reduction. After a step's
        # first round, what it sees may include the sum of the earlier rounds.
        self.on_local_gradient: Callable[[str, Tensor], None] | None = None
        # These are the whole shapes of all trainable parameters, whichever rank holds them.
        self.shapes = {name: placement.shape for name, placement in places.items() if placement.trainable}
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
        """Take in gradients that were computed outside the module's own backward."""

    def finish_gradients(self) -> None:
        """End a round. Each trainable parameter then has its shard of the step's gradient, zero if unused."""
        self._reopen_gradients()  # The round may have had no micro-batch.
        self._reduce_over_data()
        for axis in dict.fromkeys((self._mesh.tp, self._mesh.pp_ends, self._mesh.pp)):
            copied = [p for name, p in self.trainable.items() if axis in self._placements[name].copies]
            all_reduce_gradients(axis, copied)
        self._summed_over_copies = True

    def refresh(self) -> None:  # noqa: B027
        """Let the module see the values that `trainable` now holds, and leave the gradients as they are.

        Call it outside a round, and on every rank.
        """

    def after_update(self) -> None:
        """Clear the gradients, and let the module see the values that `trainable` now holds."""
        self.refresh()
        self._clear_gradients()
        self._summed_over_copies = False

    def holds(self, name: str) -> bool:
        """Return whether the parameter belongs to one of this rank's pipeline stages."""
        return self._placements[name].held

    def owns(self, name: str) -> bool:
        """Return whether this rank's shard is the copy that counts in a norm or a checkpoint."""
        placement = self._placements[name]
        return placement.held and not any(axis.rank for axis in (*placement.copies, self._replicas(name)))

    def gradient_norm(self, also_sum: Mapping[str, Tensor] | None = None) -> tuple[float, dict[str, Tensor]]:
        """Return the model's gradient norm and the sums of `also_sum`, as `hp_mesh.gradient_norm` does."""
        owned = [parameter for name, parameter in self.trainable.items() if self.owns(name)]
        return gradient_norm(owned, self._mesh, counted=True, also_sum=also_sum)

    def pieces(self, name: str, like: Tensor | None = None) -> list[LocalShard]:
        """Return this rank's shards of a parameter, or of `like`: its gradient or optimizer state."""
        placement = self._placements[name]
        if not placement.held:
            return []
        parameter = self._held(name)
        values, starts = local_part(parameter if like is None else like), [0] * parameter.ndim
        if isinstance(parameter, DTensor) and isinstance(fsdp := parameter.placements[-1], Shard):
            mesh = parameter.device_mesh
            chunk = -(-parameter.shape[fsdp.dim] // mesh.size(-1))
            starts[fsdp.dim] = chunk * mesh.get_local_rank(mesh.ndim - 1)
        if not placement.ranges:
            return [LocalShard(tuple(starts), values)] if values.numel() else []
        dim, shards, before = placement.dim, [], 0
        for part in placement.ranges:
            first, end = max(before, starts[dim]), min(before + len(part), starts[dim] + values.shape[dim])
            if first < end and values.numel():
                offsets = (*starts[:dim], part.start + first - before, *starts[dim + 1 :])
                shards.append(LocalShard(offsets, values.narrow(dim, first - starts[dim], end - first)))
            before += len(part)
        return shards

    def assign(self, name: str, whole: Tensor) -> None:
        """Keep this rank's shards of a parameter's value. Call `after_update` or `refresh` after the last."""
        for shard, part in self.parts_of(name, whole):
            shard.values.copy_(part)

    def parts_of(
        self, name: str, whole: Tensor, like: Tensor | None = None
    ) -> Iterator[tuple[LocalShard, Tensor]]:
        """Yield each of `pieces` with its part of a whole value. No other part of that is read."""
        if whole.shape != (shape := self._placements[name].shape):
            raise ValueError(f"{name} has the shape {tuple(shape)}, not {tuple(whole.shape)}")
        for shard in self.pieces(name, like):
            yield shard, shard.of(whole.detach())

    def gather(self, name: str, *, gradient: bool = False, keep: bool = True) -> Tensor:
        """Return a trainable parameter or its gradient, whole and on the host. Every rank must call this.

        A rank without `keep` only gives its shards, and gets a tensor on `meta`.
        """
        whole = torch.empty(self.shapes[name], dtype=torch.float32, device="cpu" if keep else "meta")
        if self._mesh.pp.size == 1 and not self._placements[name].ranges:
            own = self.trainable[name].grad if gradient else self.trainable[name]
            if own is not None and not isinstance(own, DTensor):  # Every rank has all of it.
                return whole.copy_(own.detach())
        like = self.trainable[name].grad if gradient and self.owns(name) else None
        return self._assemble(name, whole, like)

    def whole(self, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return any parameter's whole value, to compute with and not to change. Every rank must call this.

        Where a rank has all of it in that type, this is that memory, and no copy.
        """
        placement = self._placements[name]
        if self._mesh.pp.size == 1 and not placement.ranges and not isinstance(self._held(name), DTensor):
            return self._in_compute_type(name).detach().to(device, dtype)
        return self._assemble(name, torch.empty(placement.shape, dtype=dtype, device=device))

    def as_computed(self, name: str) -> Tensor:
        """Return this rank's memory that forward passes take a parameter's value from."""
        return local_part(self._in_compute_type(name))

    @contextmanager
    def computing_with(self, others: Mapping[str, Tensor]) -> Iterator[None]:
        """Let forward passes see other values of the trainable parameters for a while, outside a round.

        Masters that the module reads change places with `others`, so that no further copy is needed.
        """
        swapped, overwritten = list[tuple[Tensor, Tensor]](), list[tuple[Tensor, Tensor]]()
        for name, master in self.trainable.items():
            read = self.as_computed(name)
            is_master = read.data_ptr() == local_part(master).data_ptr()
            (swapped if is_master else overwritten).append((read, others[name]))
        with ExitStack() as stack:
            stack.callback(self.refresh)
            if swapped:
                stack.enter_context(exchanged(swapped))
                self.refresh()
            copy_each(overwritten)
            yield

    def _held(self, name: str) -> nn.Parameter:
        return self.trainable[name] if name in self.trainable else self.frozen[name]

    def _in_compute_type(self, name: str) -> Tensor:
        """Return the copy that the module computes with, if there is one, or else the parameter itself."""
        return self._held(name)

    @torch.no_grad()
    def _assemble(self, name: str, whole: Tensor, like: Tensor | None = None) -> Tensor:
        """Fill `whole` with all ranks' shards of a parameter, or of `like`, some rows at a time."""
        shards = self.pieces(name, like) if self.owns(name) else []
        if not whole.ndim:
            shards = [LocalShard((0,), shard.values[None]) for shard in shards]
        start, device = 0, self._mesh.device
        rows = torch.atleast_1d(whole)
        for part in rows.split(max(BUCKET_ELEMENTS // max(rows.shape[1:].numel(), 1), 1)):
            total = part.zero_() if part.device == device else torch.zeros_like(part, device=device)
            for (first, *others), values in shards:
                own = values[max(start - first, 0) : max(start + len(part) - first, 0)]
                LocalShard((max(first - start, 0), *others), own).of(total).copy_(own)
            if self._mesh.size > 1:
                dist.all_reduce(total)
            part.copy_(total)
            start += len(part)
        return whole

    @abstractmethod
    def _reduce_over_data(self) -> None:
        """Give every trainable parameter a gradient that is summed over the data-parallel ranks."""

    @abstractmethod
    def _replicas(self, name: str) -> Axis:
        """Return the data-parallel ranks that hold the same elements of a parameter."""

    def _data_ranks(self, name: str) -> Axis:
        """Return all of a parameter's data-parallel ranks, which are its replicas unless FSDP shards it."""
        return self._mesh.edp if self._placements[name].expert else self._mesh.dp_cp

    def _sum_over_replicas(self, names: Iterable[str]) -> None:
        """All-reduce the gradients of parameters that FSDP does not shard."""
        axes = {name: self._data_ranks(name) for name in names}
        for axis in dict.fromkeys((self._mesh.dp_cp, self._mesh.edp)):
            all_reduce_gradients(axis, [self.trainable[name] for name in axes if axes[name] == axis])

    def _reopen_gradients(self) -> None:
        """Leave the earlier rounds' sum in one copy alone, since TP and PP ranks will add theirs up again."""
        if self._summed_over_copies:
            self._summed_over_copies = False
            for name, parameter in self.trainable.items():
                if parameter.grad is not None and any(axis.rank for axis in self._placements[name].copies):
                    local_part(parameter.grad).zero_()

    def _clear_gradients(self) -> None:
        for parameter in self.trainable.values():
            parameter.grad = None

    def _fill_missing_gradients(self) -> None:
        for parameter in self.trainable.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def _report_local_gradients(self) -> None:
        for name, parameter in self.trainable.items():
            if self.on_local_gradient and parameter.grad is not None:
                self.on_local_gradient(name, parameter.grad)


def all_reduce_gradients(axis: Axis, parameters: Sequence[Tensor]) -> None:
    """Sum the parameters' gradients over `axis`, in place. Small ones share a bucket."""
    gradients = [local_part(cast(Tensor, parameter.grad)) for parameter in parameters if axis.size > 1]
    for bucket in (gradients[some] for some in buckets_of(gradients)):
        parts = [gradient.flatten() for gradient in bucket]
        flat = torch.cat(parts) if len(parts) > 1 else parts[0]
        if flat.numel():
            dist.all_reduce(flat, group=axis.group)
        for gradient, total in zip(bucket, flat.split([len(part) for part in parts]), strict=True):
            gradient.copy_(total.view(gradient.shape))


def trainable_and_frozen(
    module: nn.Module, names: Mapping[str, str]
) -> tuple[dict[str, nn.Parameter], dict[str, nn.Parameter]]:
    """Return the trainable parameters and the frozen ones. `names` gives a tied one its first name."""
    held = {names[name]: parameter for name, parameter in module.named_parameters()}
    # The whole model's order is the same on every pipeline stage.
    ordered = {name: held[name] for name in names if name in held}
    trainable = {name: parameter for name, parameter in ordered.items() if parameter.requires_grad}
    return trainable, {name: parameter for name, parameter in ordered.items() if name not in trainable}
