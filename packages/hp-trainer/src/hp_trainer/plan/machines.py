"""The devices that a forecast is for."""

from dataclasses import dataclass, replace

import torch

from hp_base import InputError, counted
from hp_mesh import Device, World, choose_device
from hp_monitor import peak_tflops
from hp_trainer.config.limits import MAX_RANKS
from hp_trainer.config.schema import Config

NODE = 8  # accelerators
_A100_TFLOPS = {2: 312.0, 4: 19.5}  # by the compute type's bytes


@dataclass(frozen=True)
class Machines:
    """The devices to plan for. With `shared`, the ranks divide this machine's memory and cores."""

    one: Device  # as a single rank would have it
    count: int
    shared: bool
    here: bool  # whether the device is this machine's own
    network: float  # the bytes a second that a device sends to other nodes

    @classmethod
    def meant(cls, config: Config, count: int, memory: int | None, network: float) -> "Machines":
        if count > MAX_RANKS:
            raise InputError(
                f"a plan for {count:,} devices is over the limit of {MAX_RANKS:,}.\n"
                "Lower --devices, or the sizes in accelerator and fsdp_config."
            )
        kind = config.training.device
        if memory and kind != "cpu":
            name = "NPU" if kind == "npu" else "GPU"
            device = Device(torch.device("npu" if kind == "npu" else "cuda"), name, True, memory, None)
            return cls(device, count, shared=False, here=False, network=network)
        device = choose_device("cpu" if kind == "cpu" else "auto", World())
        if kind not in ("auto", device.torch.type) or not (memory or device.memory):
            lacks = "does not tell its memory" if kind in ("auto", "cpu") else f"has no {kind} device"
            raise InputError(f"this machine {lacks}.\nGive a device's memory, as with --device-memory 80GB.")
        on_cpu = device.traits.is_host
        device = replace(device, name="CPU" if on_cpu else device.name, memory=memory or device.memory)
        return cls(device, count, shared=on_cpu and not memory, here=True, network=network)

    @property
    def on_cpu(self) -> bool:
        return self.one.traits.is_host

    @property
    def memory(self) -> int:
        assert self.one.memory
        return self.one.memory // self.count if self.shared else self.one.memory

    @property
    def device(self) -> Device:
        """The device that each rank has."""
        host = self.one.host_memory and self.one.host_memory // min(self.count, NODE)
        return replace(self.one, memory=self.memory, host_memory=self.memory if self.on_cpu else host)

    def tflops(self, config: Config, dtype: torch.dtype) -> float:
        """Return each rank's peak TFLOPS."""
        if config.metrics.peak_tflops or not self.here:
            return config.metrics.peak_tflops or _A100_TFLOPS[dtype.itemsize]
        return peak_tflops(self.one.torch, dtype) / (self.count if self.shared else 1)

    def __str__(self) -> str:
        size = f"{round(self.memory / 2**30, 2):g} GB"
        if self.shared:
            return f"{counted(self.count, 'rank')} on this machine's CPU, with {size} each"
        return f"{self.count} x {self.one.name} of {size}"
