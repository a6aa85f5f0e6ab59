"""What this machine has, and what hp is known to do slowly on it."""

import importlib.metadata
import os
import platform

import torch

from hp_kernels import compiler_is_disabled
from hp_mesh import Device, choose_device

_LIBRARIES = (
    "hp-text-sft hp-trainer hp-models hp-kernels torch transformers peft triton bitsandbytes fla-core "
    "flash-attn-3 flash-attn-4 torchao"
)
_VARIABLES = "CUDA_VISIBLE_DEVICES PYTORCH_ALLOC_CONF TORCH_COMPILE_DISABLE OMP_NUM_THREADS"


def describe() -> tuple[str, list[str], list[str]]:
    """Return the device's name, what was found, and what is slow."""
    device, versions = choose_device(), {name: _version(name) for name in _LIBRARIES.split()}
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    found = [
        *(
            f"{card.name}: compute capability {card.major}.{card.minor}, {card.total_memory / 2**30:.1f} GB"
            for card in cards
        ),
        f"{platform.platform()}, {os.cpu_count()} cores, {(device.host_memory or 0) / 2**30:.1f} GB",
        f"Python {platform.python_version()}; torch is built for CUDA {torch.version.cuda}",
        ", ".join(f"{name} {version}" for name, version in versions.items() if version),
        f"not installed: {', '.join(name for name in versions if not versions[name]) or 'nothing'}",
        *(f"{name}={os.environ[name]}" for name in _VARIABLES.split() if name in os.environ),
    ]
    return device.name, found, _slow(device, versions)


def _slow(device: Device, versions: dict[str, str | None]) -> list[str]:
    if not device.traits.cuda_libraries:
        cause = f" ({device.note})" if device.note else ""
        return [f"hp found no GPU{cause}."] if device.traits.is_host else []
    major = torch.cuda.get_device_capability(device.torch)[0]
    newer = {9: "flash-attn-3", 10: "flash-attn-4"}.get(major)
    uncompiled = compiler_is_disabled()
    in_tiles = major < 8 or (uncompiled and major not in (9, 10))
    causes = {
        "This card has no fast bf16 and no flash attention. hp trains in fp16, with memory-efficient "
        "attention, and does not use flash-linear-attention.": major < 8,
        "A mixture's experts multiply padded tiles, which is more work: one kernel for all needs compute "
        "capability 8.0, and torch's compiler.": in_tiles,
        f"Attention uses FlashAttention 2. With {newer}, hp would use that.": newer and not versions[newer],
        "TORCH_COMPILE_DISABLE or TORCHDYNAMO_DISABLE leaves blocks and the head unfused.": uncompiled,
    }
    return [cause for cause, holds in causes.items() if holds]


def _version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None
