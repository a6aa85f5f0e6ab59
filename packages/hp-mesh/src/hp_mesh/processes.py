"""Joining the processes that torchrun started."""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from hp_mesh.errors import MeshError
from hp_mesh.traits import traits_of


def has_group() -> bool:
    """Return whether the default process group is open."""
    return dist.is_available() and dist.is_initialized()


@dataclass(frozen=True)
class World:
    """This process's place among all ranks, and among those of its machine."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def current(cls) -> "World":
        """Read it from the process group, or else from the variables that torchrun sets."""
        if has_group():
            rank, size = dist.get_rank(), dist.get_world_size()
        else:
            rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        return cls(
            rank, size, int(os.environ.get("LOCAL_RANK", rank)), int(os.environ.get("LOCAL_WORLD_SIZE", size))
        )


@contextmanager
def process_group(
    device: torch.device,
    *,
    backend: str | None = None,
    timeout_seconds: float = 1800,
    even_alone: bool = False,
    meeting_seconds: float | None = None,
) -> Iterator[None]:
    """Hold the default process group open. One that exists already is used, and left open.

    One process gets no group, unless `even_alone`. Several machines wait `meeting_seconds` for each other.
    """
    offered = traits_of(device).backends
    backend = backend or offered[0]
    if backend not in offered:
        raise MeshError(f"backend={backend} does not run on {device.type}.\nUse {' or '.join(offered)}.")
    world = World.current()
    if not traits_of(device).is_host:
        torch.get_device_module(device).set_device(device)
    if has_group() or (world.size == 1 and not even_alone):
        yield
        return
    timeout = timedelta(seconds=timeout_seconds)
    store: dist.Store | None = dist.HashStore() if world.size == 1 else None
    if world.local_size < world.size:
        _refuse_loopback()
        store = _meet(world, timedelta(seconds=meeting_seconds or timeout_seconds))
        store.set_timeout(timeout)
    dist.init_process_group(
        # Offloaded shards and checkpoint plans travel between hosts.
        backend if backend == "gloo" else f"cpu:gloo,{device.type}:{backend}",
        timeout=timeout,
        store=store,
        rank=world.rank,
        world_size=world.size,
        device_id=device if backend == "nccl" else None,  # Without it, NCCL guesses the rank's GPU.
    )
    finished = False
    try:
        yield
        finished = True
    finally:
        # Closing on an error would fail the other ranks before this one has said why.
        if finished or world.size == 1:
            dist.destroy_process_group()


def _meet(world: World, within: timedelta) -> dist.Store:
    """Return the ranks' store. torch's own meeting would take as long as a collective may."""
    store, _, _ = next(dist.rendezvous("env://", world.rank, world.size, timeout=within))
    return dist.PrefixStore("default_pg", store)


def _refuse_loopback() -> None:
    """gloo listens at the address of the machine's name, which Debian and Ubuntu set to 127.0.1.1."""
    name, first = socket.gethostname(), os.environ.get("MASTER_ADDR", "localhost")
    if "GLOO_SOCKET_IFNAME" in os.environ or not _is_loopback(name) or _is_loopback(first) is not False:
        return
    cards = [card for _, card in socket.if_nameindex() if not card.startswith("lo")]
    raise MeshError(
        f"the name {name} leads to a loopback address here, at which the other machines cannot reach it.\n"
        f"On each machine, set GLOO_SOCKET_IFNAME to the interface that joins them; here: {', '.join(cards)}."
    )


def _is_loopback(name: str) -> bool | None:
    try:
        return ipaddress.ip_address(socket.getaddrinfo(name, None)[0][4][0]).is_loopback
    except OSError:
        return None
