"""Devices, process start-up, device meshes and the gradient norm."""

from hp_base import cache_root
from hp_mesh.allocator import keep_freed_memory, release_freed_memory, reusing_freed_memory
from hp_mesh.context import Axis, MeshContext
from hp_mesh.devices import Device, choose_device, to_device
from hp_mesh.errors import MeshError
from hp_mesh.host_group import GRACE_SECONDS, SECONDS_FOR_WRITING, HostGroup
from hp_mesh.layout import Layout
from hp_mesh.native import Kernels
from hp_mesh.norm import gradient_norm, local_part
from hp_mesh.processes import World, process_group
from hp_mesh.traits import Traits, traits_of

__all__ = [
    "GRACE_SECONDS",
    "SECONDS_FOR_WRITING",
    "Axis",
    "Device",
    "HostGroup",
    "Kernels",
    "Layout",
    "MeshContext",
    "MeshError",
    "Traits",
    "World",
    "cache_root",
    "choose_device",
    "gradient_norm",
    "keep_freed_memory",
    "local_part",
    "process_group",
    "release_freed_memory",
    "reusing_freed_memory",
    "to_device",
    "traits_of",
]
