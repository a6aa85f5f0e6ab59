"""FSDP2 and HSDP, with gradients summed and never averaged."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from hp_mesh import Axis, MeshContext, Traits
from hp_parallel._compat import finish_fsdp_backward
from hp_parallel.config import ParallelConfig
from hp_parallel.data_parallel import gloo
from hp_parallel.data_parallel.fsdp_check import FSDPRuntimeCheck
from hp_parallel.data_parallel.fsdp_sums import UnshardedSums
from hp_parallel.data_parallel.master_weights import MasterWeights
from hp_parallel.data_parallel.parameters import Weights, trainable_and_frozen
from hp_parallel.data_parallel.placement import ParameterPlacement
from hp_parallel.data_parallel.precision import cast_for_sharding, fp32_parameters, materialize, replace_data
from hp_parallel.wrapping import map_hidden_output

_PREFETCHING = Traits.kinds_with(lambda traits: traits.overlaps_collectives)


class FSDPParameters(Weights):
    """Each block is gathered as it runs, and what lies outside the blocks is gathered with the root.

    In a pipeline, a stage stays gathered through a round, and its gradients are reduced once. FSDP casts
    all of a block's parameters to one type, so those that are kept in fp32 are replicated instead.
    """

    in_lockstep = True

    def __init__(
        self,
        module: nn.Module,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        experts: Sequence[nn.Module],
        names: Mapping[str, str],
        placements: Mapping[str, ParameterPlacement],
        mesh: MeshContext,
        config: ParallelConfig,
    ) -> None:
        super().__init__(placements, mesh)
        self._reduce_once = config.reduce_once
        self._reshard = config.reshard_after_forward and mesh.pp.size == 1
        self._pipeline_ran = False
        storage_device = torch.device("cpu") if config.cpu_offload else mesh.device

        cast_for_sharding(module, config.compute_dtype)
        on_meta = any(parameter.is_meta for parameter in module.parameters())
        replicated = fp32_parameters(module) if config.compute_dtype != torch.float32 else set()
        for parameter in replicated:
            # `to_empty` would make a new object of a parameter on `meta`.
            replace_data(parameter, materialize(parameter, mesh.device, torch.float32))
        self._units = _shard(module, blocks, experts, replicated, mesh, config, reshard=self._reshard)
        self._root = self._units[-1]
        if mesh.device.type in _PREFETCHING and mesh.pp.size == 1:
            _prefetch(model, blocks)
        buffers = [(m, name, b) for m in module.modules() for name, b in m.named_buffers(recurse=False)]
        if on_meta:
            module.to_empty(device=storage_device)
        for owner, name, buffer in buffers:
            setattr(owner, name, buffer.to(mesh.device))

        trainable, self.frozen = trainable_and_frozen(model, names)
        self._replicated = MasterWeights(
            {name: parameter for name, parameter in trainable.items() if parameter in replicated},
            dict.fromkeys(replicated, torch.float32),
            mesh.device,
            storage_device,
        )
        self.trainable = trainable | self._replicated.masters
        self._replicated_names = {name for name, p in (trainable | self.frozen).items() if p in replicated}
        for parameter in replicated.intersection(self.frozen.values()):
            parameter.data = parameter.data.to(mesh.device)

        self._last_micro_batch, self._local_sums = False, dict[str, Tensor]()
        self._hooked: dict[nn.Parameter, str] = {}
        prefixes = {part: f"{name}.".lstrip(".") for name, part in model.named_modules()}
        for unit in (*experts, *blocks, module):
            inner = model if unit is module else unit
            unit.register_forward_pre_hook(partial(self._hook_gradients, inner, prefixes[inner], names))
        # Elsewhere no whole sums are kept, or a compiler makes the backward.
        self._keeps_sums = mesh.traits.is_host and (config.reduce_once or mesh.pp.size > 1)
        self._unsharded_sums = UnshardedSums((*experts, *blocks, module) if self._keeps_sums else ())
        self._check = None
        if config.check_runtime:
            self._check = FSDPRuntimeCheck(model, [*experts, *blocks], replicated, reshards=self._reshard)

    def before_micro_batch(self, *, last: bool) -> None:
        super().before_micro_batch(last=last)
        self._offer_sums()
        self._root.set_requires_gradient_sync(last or not self._reduce_once)
        self._root.set_requires_all_reduce(last)
        self._last_micro_batch = last
        self._root.set_reshard_after_backward(last or self._reshard)
        if self._check and torch.is_grad_enabled():
            self._check.before_micro_batch(reduces=last or not self._reduce_once)

    def before_pipeline(self) -> None:
        super().before_pipeline()
        self._offer_sums()
        self._set_last_backward(False)
        if torch.is_grad_enabled():
            self._pipeline_ran = True
            if self._check:
                self._check.before_micro_batch(reduces=True)

    def _offer_sums(self) -> None:
        if torch.is_grad_enabled():
            self._unsharded_sums.open(keep=self.on_local_gradient is not None)

    def after_backward(self) -> None:
        finish_fsdp_backward(self._root)

    def refresh(self) -> None:
        # What a forward without a backward has left gathered holds the old values.
        for unit in self._units:
            unit.reshard()
        self._replicated.refresh()

    def _clear_gradients(self) -> None:
        self._unsharded_sums.close()
        self._replicated.restart_sums(self._replicated.masters)
        for name, parameter in self.trainable.items():
            if name not in self._replicated_names:
                parameter.grad = None

    def _reduce_over_data(self) -> None:
        if self._pipeline_ran:
            self._pipeline_ran = False
            self._set_last_backward(True)
            self.after_backward()
        self._local_sums |= {self._hooked[p]: total for p, total in self._unsharded_sums.close().items()}
        while self._local_sums and self.on_local_gradient:
            self.on_local_gradient(*self._local_sums.popitem())
        if self._check:
            self._check.after_round()
        self._fill_missing_gradients()
        if names := self._replicated.masters:
            for name in names:
                self._replicated.gradient(name)
            self._sum_over_replicas(names)
            # A further round adds to the first replica's sum, and overwrites the others.
            self._replicated.restart_sums(name for name in names if self._replicas(name).rank)

    def _replicas(self, name: str) -> Axis:
        if name in self._replicated_names:
            return self._data_ranks(name)
        return self._mesh.edp_replicate if self._placements[name].expert else self._mesh.dp_replicate

    def _hook_gradients(self, unit: nn.Module, prefix: str, names: Mapping[str, str], *_: Any) -> None:
        """Hook a unit's gathered parameters, which are in the module only while it runs."""
        for key, parameter in unit.named_parameters() if self.on_local_gradient else ():
            if parameter.requires_grad and not (parameter in self._hooked or isinstance(parameter, DTensor)):
                self._hooked[parameter] = name = names[prefix + key]
                if not self._keeps_sums:
                    parameter.register_hook(partial(self._add_local_gradient, name))

    def _add_local_gradient(self, name: str, gradient: Tensor | None) -> None:
        if self.on_local_gradient is None or gradient is None:
            return
        if (earlier := self._local_sums.pop(name, None)) is not None:
            gradient = earlier.add_(gradient.to(earlier.device))
        elif not self._last_micro_batch:
            # Where unsharded gradients do not fit the device, their sums wait on the host.
            gradient = gradient.to(gradient.device if self._reduce_once else "cpu", torch.float32, copy=True)
        if self._last_micro_batch:
            self.on_local_gradient(name, gradient)
        else:
            self._local_sums[name] = gradient

    def _set_last_backward(self, last: bool) -> None:
        self._root.set_is_last_backward(last)
        self._root.set_requires_gradient_sync(last)
        self._root.set_reshard_after_backward(last)


def _shard(
    root: nn.Module,
    blocks: Sequence[nn.Module],
    experts: Sequence[nn.Module],
    ignored: set[nn.Parameter],
    mesh: MeshContext,
    config: ParallelConfig,
    *,
    reshard: bool,
) -> list[FSDPModule]:
    """Apply `fully_shard` to the experts, the blocks and the root, and return them in that order."""
    for block in blocks:
        # In a list of experts, each rank leaves other ones idle.
        lists = (child for child in block.modules() if isinstance(child, nn.ModuleList | nn.ModuleDict))
        if any(len(child) > 1 for child in lists):
            block.register_forward_hook(_use_every_parameter)
    options: dict[str, Any] = {
        # Casting inputs would round fp32 ones, such as loss weights.
        "mp_policy": MixedPrecisionPolicy(config.compute_dtype, torch.float32, cast_forward_inputs=False),
        "ignored_params": ignored or None,
    }
    if config.cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=not mesh.traits.is_host)

    def evenly(parameter: nn.Parameter) -> Shard:
        """Shard the first dimension that divides, since a rank may hold fewer experts than it has peers."""
        dims = (dim for dim, size in enumerate(parameter.shape) if size % mesh.edp_shard.size == 0)
        return Shard(next(dims, 0))

    dense, sparse = mesh.fsdp_mesh, mesh.expert_mesh
    for unit in experts:
        fully_shard(unit, mesh=sparse, reshard_after_forward=reshard, shard_placement_fn=evenly, **options)
    for unit in (*blocks, root):
        fully_shard(unit, mesh=dense, reshard_after_forward=reshard and unit is not root, **options)
    units = [cast(FSDPModule, unit) for unit in (*experts, *blocks, root)]
    for sharded in units:
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        if mesh.traits.is_host and max(mesh.dp_shard.size, mesh.edp_shard.size) <= gloo.MOST_RANKS:
            sharded.set_custom_all_gather(cast(Any, gloo.AllGather()))
            sharded.set_custom_reduce_scatter(cast(Any, gloo.ReduceScatter()))
    return units


def _prefetch(model: nn.Module, blocks: Sequence[nn.Module]) -> None:
    """Start the next block's gather before this one runs. By itself FSDP does so only in the backward."""
    parents = {module: name.rpartition(".")[0] for name, module in model.named_modules()}
    for block, following in pairwise(blocks):
        # Blocks of another list, such as multi-token prediction modules, do not run in every pass.
        if parents[block] == parents[following]:
            units = [unit for unit in following.modules() if isinstance(unit, FSDPModule)]
            cast(FSDPModule, block).set_modules_to_forward_prefetch(list(units))


def _use_every_parameter(block: nn.Module, _: Any, output: Any) -> Any:
    """Give each parameter a gradient, since FSDP reduces only those that have one and ranks must agree."""
    trainable = [parameter for parameter in block.parameters() if parameter.requires_grad]
    if not torch.is_grad_enabled() or not trainable:
        return output
    zero = torch.stack([parameter.flatten()[:0].sum() for parameter in trainable]).sum()
    return map_hidden_output(output, lambda hidden: hidden + zero)
