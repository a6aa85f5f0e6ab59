"""FSDP2 and HSDP, with gradients summed and never averaged."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor, Shard

from hp_mesh import Axis, MeshContext
from hp_parallel.config import ParallelConfig
from hp_parallel.data_parallel.fsdp_check import FSDPRuntimeCheck
from hp_parallel.data_parallel.parameters import ShardedParameters, by_role, fill_missing_gradients, set_types
from hp_parallel.data_parallel.placement import ParameterPlacement
from hp_parallel.wrapping import map_hidden_output

# Whose collectives run beside the computation.
_PREFETCHING = ("cuda", "npu")


class FSDPParameters(ShardedParameters):
    """Each block is gathered as it runs; what lies outside the blocks is gathered with the root.

    In a pipeline, a stage stays gathered through the step, and its gradients are reduced once.
    """

    in_lockstep = True

    def __init__(
        self,
        module: nn.Module,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        experts: Sequence[nn.Module],
        names: Mapping[str, str],
        places: Mapping[str, ParameterPlacement],
        mesh: MeshContext,
        config: ParallelConfig,
    ) -> None:
        super().__init__(places, mesh)
        self._reduce_once, self._in_pipeline = config.reduce_once, mesh.pp.size > 1
        self._pipeline_ran = False
        self._reshard = config.reshard_after_forward and not self._in_pipeline
        set_types(module, config.compute_dtype)
        on_meta = any(parameter.is_meta for parameter in module.parameters())
        for block in blocks:
            # A list of experts leaves other ones idle on each rank.
            lists = (child for child in block.modules() if isinstance(child, nn.ModuleList | nn.ModuleDict))
            if any(len(child) > 1 for child in lists):
                block.register_forward_hook(_use_every_parameter)
        policies: dict[str, Any] = {
            # Casting inputs would round fp32 ones, such as loss weights.
            "mp_policy": MixedPrecisionPolicy(config.compute_dtype, torch.float32, cast_forward_inputs=False),
            "offload_policy": CPUOffloadPolicy(mesh.device.type != "cpu")
            if config.cpu_offload
            else OffloadPolicy(),
        }

        def evenly(parameter: nn.Parameter) -> Shard:
            """A rank may hold fewer experts than it has peers to share them with."""
            return Shard(
                next((d for d, size in enumerate(parameter.shape) if size % mesh.edp_shard.size == 0), 0)
            )

        dense, sparse = mesh.fsdp_mesh, mesh.expert_mesh
        for unit in experts:
            fully_shard(
                unit, mesh=sparse, reshard_after_forward=self._reshard, shard_placement_fn=evenly, **policies
            )
        for unit in (*blocks, module):
            fully_shard(
                unit, mesh=dense, reshard_after_forward=self._reshard and unit is not module, **policies
            )
        self._units = [cast(FSDPModule, unit) for unit in (*experts, *blocks, module)]
        self._root = self._units[-1]
        for sharded in self._units:
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        if mesh.device.type in _PREFETCHING and not self._in_pipeline:
            _prefetch(model, blocks)
        buffers = [(m, name, b) for m in module.modules() for name, b in m.named_buffers(recurse=False)]
        if on_meta:
            module.to_empty(device="cpu" if config.cpu_offload else mesh.device)
        for owner, name, buffer in buffers:
            setattr(owner, name, buffer.to(mesh.device))
        self.trainable, self.frozen = by_role(model, names)
        self._last, self._local_sums, self._tapped = False, dict[str, torch.Tensor](), set[str]()
        prefixes = {part: f"{name}.".lstrip(".") for name, part in model.named_modules()}
        for unit in (*experts, *blocks, module):
            inner = model if unit is module else unit
            unit.register_forward_pre_hook(partial(self._tap, inner, prefixes[inner], names))
        self._watch = (
            FSDPRuntimeCheck(model, [*experts, *blocks], released=self._reshard)
            if config.check_runtime
            else None
        )

    def before_micro_batch(self, *, last: bool) -> None:
        super().before_micro_batch(last=last)
        self._root.set_requires_gradient_sync(last or not self._reduce_once)
        self._root.set_requires_all_reduce(last)
        self._last = last
        self._root.set_reshard_after_backward(last or self._reshard)
        if self._watch:
            self._watch.before_micro_batch(reduces=last or not self._reduce_once)

    def before_pipeline(self) -> None:
        super().before_pipeline()
        self._last_backward(False)
        self._pipeline_ran |= torch.is_grad_enabled()
        if self._watch and torch.is_grad_enabled():
            self._watch.before_micro_batch(reduces=True)

    def after_backward(self) -> None:
        # No public call ends a backward by hand; torch's own pipeline does it this way.
        fully_shard.state(self._root)._root_post_backward_final_callback()  # type: ignore[attr-defined]

    def refresh(self) -> None:
        for unit in self._units:
            unit.reshard()

    def _reduce_over_data(self) -> None:
        if self._pipeline_ran:
            self._pipeline_ran = False
            self._last_backward(True)
            self.after_backward()
        while self._local_sums and self.on_local_gradient:
            self.on_local_gradient(*self._local_sums.popitem())
        if self._watch:
            self._watch.after_step()
        fill_missing_gradients(self.trainable.values())

    def _replicas(self, place: ParameterPlacement) -> Axis:
        return self._mesh.edp_replicate if place.expert else self._mesh.dp_replicate

    def _tap(self, unit: nn.Module, prefix: str, names: Mapping[str, str], *_: Any) -> None:
        """Only a gathered parameter's hooks fire, and it is in its module only while that runs."""
        for key, parameter in unit.named_parameters() if self.on_local_gradient else ():
            name = names[prefix + key]
            if name not in self._tapped and parameter.requires_grad and not isinstance(parameter, DTensor):
                self._tapped.add(name)
                parameter.register_hook(partial(self._arrived, name))

    def _arrived(self, name: str, gradient: torch.Tensor | None) -> None:
        if self.on_local_gradient is None or gradient is None:
            return
        if (earlier := self._local_sums.pop(name, None)) is not None:
            gradient = earlier.add_(gradient.to(earlier.device))
        elif not self._last:
            # Where whole gradients do not fit the device, their sums wait on the host.
            gradient = gradient.to(gradient.device if self._reduce_once else "cpu", torch.float32, copy=True)
        if self._last:
            self.on_local_gradient(name, gradient)
        else:
            self._local_sums[name] = gradient

    def _last_backward(self, last: bool) -> None:
        self._root.set_is_last_backward(last)
        self._root.set_requires_gradient_sync(last)
        self._root.set_reshard_after_backward(last)


def _prefetch(model: nn.Module, blocks: Sequence[nn.Module]) -> None:
    """Start the next block's gather before this one runs. By itself FSDP does so only in the backward."""
    lists = {module: name.rpartition(".")[0] for name, module in model.named_modules()}
    for block, following in pairwise(blocks):
        # Blocks of another list, such as prediction modules, do not run in every pass.
        if lists[block] == lists[following]:
            units = [unit for unit in following.modules() if isinstance(unit, FSDPModule)]
            cast(FSDPModule, block).set_modules_to_forward_prefetch(list(units))


def _use_every_parameter(block: nn.Module, _: Any, output: Any) -> Any:
    """FSDP reduces only what has a gradient, which must be the same on all ranks."""
    trainable = [parameter for parameter in block.parameters() if parameter.requires_grad]
    if not torch.is_grad_enabled() or not trainable:
        return output
    nothing = torch.stack([parameter.flatten()[:0].sum() for parameter in trainable]).sum()
    return map_hidden_output(output, lambda hidden: hidden + nothing)
