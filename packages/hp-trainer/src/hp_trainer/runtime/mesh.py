"""From the config to a mesh of ranks."""

import atexit
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch.distributed as dist

from hp_base import InputError, TrainingError, first_line, note
from hp_mesh import GRACE_SECONDS, Device, Layout, MeshContext, World, choose_device, process_group
from hp_trainer.config.schema import Config

# Without it, torchrun keeps one store for all attempts, and never tells a new machine where that is.
_OWN_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"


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
    device, timeout = choose_device(training.device, world), training.timeout_seconds + GRACE_SECONDS
    if training.init_device not in ("meta", "cpu", device.torch.type):
        raise InputError(f"training.init_device={training.init_device} is not this run's device.\nUse meta.")
    restarts = world.size > 1 and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    if restarts and world.rank == 0 and os.environ.get(_OWN_STORE) != "1":
        note(f"torchrun's restarts may fail, and a machine that joins may end the job; export {_OWN_STORE}=1")
    group = process_group(
        device.torch,
        backend=training.backend,
        timeout_seconds=timeout,
        even_alone=fsdp.cpu_offload,
        meeting_seconds=training.timeout_seconds / 2,
    )
    with ExitStack() as stack:
        try:
            stack.enter_context(group)
        except (dist.DistStoreError, dist.DistNetworkError) as error:
            raise TrainingError(
                f"the {world.size} ranks did not all meet at {os.environ.get('MASTER_ADDR')} "
                f"({first_line(error)}).\nCheck that each machine runs this command and can reach it."
            ) from None
        yield MeshContext(layout, device.torch, timeout_seconds=timeout), device


def join_mesh(config: Config) -> tuple[MeshContext, Device]:
    """Join the other ranks until the process exits, since several Trainers may share one process group."""
    stack = ExitStack()
    atexit.register(_leave, stack)
    return stack.enter_context(open_mesh(config))


def _leave(stack: ExitStack) -> None:
    if dist.is_available() and dist.is_initialized():
        stack.close()
