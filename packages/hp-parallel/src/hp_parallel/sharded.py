"""FSDP2 and HSDP, with gradients summed and never averaged."""

from collections.abc import Sequence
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

from hp_mesh import MeshContext
from hp_parallel.weights import Weights, by_role, replace_data


class ShardedWeights(Weights):
    """Each block is gathered as it runs; what lies outside the blocks is gathered with the root."""

    in_lockstep = True

    def __init__(
        self,
        module: nn.Module,
        named: nn.Module,
        blocks: Sequence[nn.Module],
        mesh: MeshContext,
        dtype: torch.dtype,
        *,
        reshard_after_forward: bool,
        reduce_once: bool,
        cpu_offload: bool,
    ) -> None:
        self._reduce_once, self._stay_gathered = reduce_once, not reshard_after_forward
        for parameter in module.parameters():
            if parameter.is_floating_point():
                replace_data(
                    parameter, parameter.detach().to(torch.float32 if parameter.requires_grad else dtype)
                )
        on_meta = any(parameter.is_meta for parameter in module.parameters())
        # Casting inputs would round fp32 ones, such as loss weights.
        precision = MixedPrecisionPolicy(
            param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
        )
        offload = CPUOffloadPolicy(pin_memory=mesh.device.type != "cpu") if cpu_offload else OffloadPolicy()
        self._units = [cast(FSDPModule, unit) for unit in (*blocks, module)]
        for block in blocks:
            if any(isinstance(child, nn.ModuleList | nn.ModuleDict) for child in block.modules()):
                block.register_forward_hook(_use_every_parameter)
        for unit in (*blocks, module):
            reshard = reshard_after_forward and unit is not module
            fully_shard(
                unit,
                mesh=mesh.fsdp_mesh,
                reshard_after_forward=reshard,
                mp_policy=precision,
                offload_policy=offload,
            )
        for sharded in self._units:
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        buffers = [(m, name, b) for m in module.modules() for name, b in m.named_buffers(recurse=False)]
        if on_meta:
            module.to_empty(device="cpu" if cpu_offload else mesh.device)
        for owner, name, buffer in buffers:
            setattr(owner, name, buffer.to(mesh.device))
        self.trainable, self.frozen = by_role(named)

    def before_micro_batch(self, *, last: bool) -> None:
        root = self._units[-1]
        root.set_requires_gradient_sync(last or not self._reduce_once)
        root.set_requires_all_reduce(last)
        root.set_reshard_after_backward(last or not self._stay_gathered)

    def finish_gradients(self) -> None:
        for parameter in self.trainable.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def after_update(self) -> None:
        for unit in self._units:
            unit.reshard()
        for parameter in self.trainable.values():
            parameter.grad = None


def _use_every_parameter(block: nn.Module, _: Any, output: Any) -> Any:
    """A list of experts leaves other ones idle on each rank, and FSDP reduces only what has a gradient."""
    trainable = [parameter for parameter in block.parameters() if parameter.requires_grad]
    if not torch.is_grad_enabled() or not trainable:
        return output
    nothing = torch.stack([parameter.flatten()[:0].sum() for parameter in trainable]).sum()
    return output + nothing if isinstance(output, torch.Tensor) else (output[0] + nothing, *output[1:])
