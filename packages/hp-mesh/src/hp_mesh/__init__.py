"""Devices, process start-up, device meshes and the gradient norm."""

from hp_mesh.allocator import keep_freed_memory, release_freed_memory, reusing_freed_memory
from hp_mesh.cache import cache_root, private_cache
from hp_mesh.context import Axis, MeshContext
from hp_mesh.devices import Device, choose_device, to_device
from hp_mesh.errors import MeshError
from hp_mesh.layout import Layout
from hp_mesh.native import Kernels
from hp_mesh.norm import gradient_norm, local_part
from hp_mesh.processes import World, process_group

__all__ = [
    "Axis",
    "Device",
    "Kernels",
    "Layout",
    "MeshContext",
    "MeshError",
    "World",
    "cache_root",
    "choose_device",
    "gradient_norm",
    "keep_freed_memory",
    "local_part",
    "private_cache",
    "process_group",
    "release_freed_memory",
    "reusing_freed_memory",
    "to_device",
]
