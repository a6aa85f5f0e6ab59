"""Which device to train on, and what it can do."""

import ctypes
import os
import platform
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from hp_mesh.errors import MeshError
from hp_mesh.processes import World

_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class Device:
    """A rank's device. Memory is this rank's share of the total in bytes, or None where unknown."""

    torch: torch.device
    name: str
    fast_bf16: bool
    memory: int | None
    host_memory: int | None
    note: str | None = None  # why a GPU was passed over or left unused


def choose_device(kind: str = "auto", world: World | None = None) -> Device:
    """This rank's device: `cpu`, `cuda`, or with `auto` a GPU if one works."""
    world = world or World.current()
    if kind not in ("auto", "cpu", "cuda"):
        raise MeshError(f"device={kind} is not supported.\nUse auto, cpu or cuda.")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    host = _host_memory()
    host = None if host is None else host // world.local_size
    if kind == "cuda" and not gpus:
        raise MeshError(f"device=cuda, but {_why_no_gpu() or 'this machine has no GPU'}.\nUse device=cpu.")
    if kind == "cpu" or not gpus:
        reason = "device=cpu leaves the GPU unused" if gpus else _why_no_gpu()
        name = f"CPU ({torch.get_num_threads()} threads)"
        return Device(
            torch.device("cpu"), name, _cpu_has_bf16(), host, host, reason and f"on the CPU: {reason}"
        )
    if world.local_size > gpus:
        raise MeshError(
            f"{world.local_size} ranks were started on a machine with {gpus} GPU(s).\n"
            f"Use --nproc {gpus}, or device=cpu."
        )
    properties = torch.cuda.get_device_properties(world.local_rank)
    idle = gpus - world.local_size
    note = f"{idle} of {gpus} GPUs are unused; --nproc {gpus} uses them all" if idle else None
    device = torch.device("cuda", world.local_rank)
    return Device(device, properties.name, properties.major >= 8, properties.total_memory, host, note)


def keep_freed_memory() -> None:
    """Have glibc reuse freed tensors' memory, which a CPU step otherwise faults in anew. Process-wide."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def _why_no_gpu() -> str | None:
    if torch.backends.mps.is_available():
        return "Apple's GPU is not supported"
    if not shutil.which("nvidia-smi"):
        return None
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA; install a CUDA build"
    return f"torch finds no GPU whose driver runs CUDA {torch.version.cuda}; compare with nvidia-smi"


def _cpu_has_bf16() -> bool:
    if platform.machine().lower() in ("aarch64", "arm64"):
        return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def _host_memory() -> int | None:
    if os.name != "posix":
        return None
    limits = [file.read_text().strip() for file in _CGROUP_LIMITS if file.exists()]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])
