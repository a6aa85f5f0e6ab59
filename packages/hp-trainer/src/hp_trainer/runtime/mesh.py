"""From the config to a mesh of ranks, and a process group for slow work on the host."""

import atexit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from hp_base import InputError
from hp_mesh import Device, Layout, MeshContext, World, choose_device, process_group
from hp_trainer.config.schema import Config

T = TypeVar("T")

SECONDS_FOR_WRITING = 1800  # the least time that a checkpoint or an export is given
# A collective times out this long after the watchdog, which can name the rank that stalled.
_GRACE_SECONDS = 60


def layout_of(config: Config, ranks: int) -> Layout:
    sizes = config.accelerator
    return Layout.fit(
        ranks,
        tp=sizes.tp_size,
        cp=sizes.cp_size,
        pp=sizes.pp_size,
        ep=sizes.ep_size,
        dp_shard=config.dp_shard_size,
        edp_shard=config.fsdp_config.edp_shard_size,
    )


@contextmanager
def open_mesh(config: Config) -> Iterator[tuple[MeshContext, Device]]:
    """Join the other ranks. The default process group is closed afterwards, unless it was open before."""
    world, training, fsdp = World.current(), config.training, config.fsdp_config
    layout = layout_of(config, world.size)
    device, timeout = choose_device(training.device, world), training.timeout_seconds + _GRACE_SECONDS
    if training.init_device not in ("meta", "cpu", device.torch.type):
        raise InputError(f"training.init_device={training.init_device} is not this run's device.\nUse meta.")
    with process_group(
        device.torch, backend=training.backend, timeout_seconds=timeout, even_alone=fsdp.cpu_offload
    ):
        yield MeshContext(layout, device.torch, timeout_seconds=timeout), device


def join_mesh(config: Config) -> tuple[MeshContext, Device]:
    """Join the other ranks until the process exits, since several Trainers may share one process group."""
    stack = ExitStack()
    atexit.register(_leave, stack)
    return stack.enter_context(open_mesh(config))


def _leave(stack: ExitStack) -> None:
    if dist.is_available() and dist.is_initialized():
        stack.close()


class HostGroup:
    """All ranks over gloo, with a timeout that outlasts a slow disk. Every rank makes each call."""

    def __init__(self, mesh: MeshContext, timeout_seconds: float) -> None:
        self.rank, self.size = mesh.rank, mesh.size
        timeout = timedelta(seconds=max(timeout_seconds, SECONDS_FOR_WRITING) + _GRACE_SECONDS)
        self.group: Any = dist.new_group(backend="gloo", timeout=timeout) if mesh.size > 1 else None

    def broadcast(self, value: Any = None) -> Any:
        """Return rank 0's value."""
        holder = [value]
        if self.group:
            dist.broadcast_object_list(holder, src=0, group=self.group)
        return holder[0]

    def on_each_rank(self, work: Callable[[], T]) -> list[T]:
        """Return each rank's result of `work`. If any rank fails, all raise."""
        if not self.group:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        try:
            result = work()
        except Exception as error:
            dist.all_gather_object(outcomes, (None, error), self.group)
            raise
        dist.all_gather_object(outcomes, (result, None), self.group)
        for failure in (failure for _, failure in outcomes if failure is not None):
            raise failure
        return [result for result, _ in outcomes]

    def on_first_rank(self, work: Callable[[], object]) -> None:
        """Run `work` on rank 0 while the others wait. If it fails, all raise."""
        self.on_each_rank(work if self.rank == 0 else lambda: None)

    def close(self) -> None:
        if self.group:
            dist.destroy_process_group(self.group)
