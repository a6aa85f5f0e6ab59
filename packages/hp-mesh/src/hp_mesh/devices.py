"""Which device to train on, and what it can do."""

import importlib.util
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import dtype

from hp_base import first_line
from hp_mesh._compat import cpu_has_bf16
from hp_mesh.errors import MeshError
from hp_mesh.processes import World
from hp_mesh.traits import Traits, traits_of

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

    @property
    def traits(self) -> Traits:
        return traits_of(self.torch)

    @property
    def fast_dtype(self) -> dtype:
        """The type that it trains in by default: bf16, unless that is slow here."""
        return torch.bfloat16 if self.fast_bf16 else self.traits.without_bf16


def choose_device(kind: str = "auto", world: World | None = None) -> Device:
    """Return this rank's device: `cpu`, `cuda`, `npu`, or with `auto` a GPU or else an NPU, if one works."""
    world = world or World.current()
    if kind not in ("auto", "cpu", "cuda", "npu"):
        raise MeshError(f"device={kind} is not supported.\nUse auto, cpu, cuda or npu.")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    npus, why_no_npu = _npus() if kind == "npu" or (kind == "auto" and not gpus) else (0, None)
    host = _host_memory()
    host = None if host is None else host // world.local_size
    if kind == "cuda" and not gpus:
        raise MeshError(f"device=cuda, but {_why_no_gpu() or 'this machine has no GPU'}.\nUse device=cpu.")
    if kind == "npu" and not npus:
        cause = why_no_npu or "torch_npu is not installed"
        raise MeshError(f"device=npu, but {cause}.\nInstall CANN and the extra npu, or use device=cpu.")
    if kind == "cpu" or not (gpus or npus):
        reason = "device=cpu leaves the GPU unused" if gpus else _why_no_gpu() or why_no_npu
        threads = torch.get_num_threads()
        name = "CPU (1 thread)" if threads == 1 else f"CPU ({threads} threads)"
        return Device(
            torch.device("cpu"), name, cpu_has_bf16(), host, host, reason and f"on the CPU: {reason}"
        )
    count, noun = (npus, "NPU") if npus else (gpus, "GPU")
    if world.local_size > count:
        raise MeshError(
            f"{world.local_size} ranks were started on a machine with {count} {noun}(s).\n"
            f"Use --nproc {count}, or device=cpu."
        )
    idle = count - world.local_size
    note = f"{idle} of {count} {noun}s are unused; --nproc {count} uses them all" if idle else None
    if npus:
        from hp_mesh import npu

        return Device(torch.device("npu", world.local_rank), *npu.describe(world.local_rank), host, note)
    properties = torch.cuda.get_device_properties(world.local_rank)
    device = torch.device("cuda", world.local_rank)
    return Device(device, properties.name, properties.major >= 8, properties.total_memory, host, note)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a tensor to a device. From pinned memory the copy is queued, and the host does not wait."""
    pin = traits_of(device).pins_memory and tensor.is_cpu and torch.cuda.is_initialized()
    return (tensor.pin_memory() if pin else tensor).to(device, non_blocking=tensor.is_cpu)


def _npus() -> tuple[int, str | None]:
    """Return the number of NPUs, and why there are none if torch_npu is installed."""
    if importlib.util.find_spec("torch_npu") is None:
        return 0, None
    try:
        from hp_mesh import npu

        return (count, None) if (count := npu.count()) else (0, "torch_npu finds no NPU")
    except Exception as error:  # without CANN, its import fails in many ways
        return 0, f"torch_npu does not load ({first_line(error)})"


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


def _host_memory() -> int | None:
    if os.name != "posix":
        return None
    limits = [file.read_text().strip() for file in _CGROUP_LIMITS if file.exists()]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])
