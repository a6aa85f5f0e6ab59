"""The self-checks that all ranks run together before training.

An operator also checks a kernel when it first needs it. But not every rank reaches every operator (think of
a pipeline stage, or of a rank without a micro-batch), so ranks cannot compare their results there.
"""

import threading
from contextlib import suppress

import torch

from hp_kernels.attention import efficient, flash, tiled, varlen
from hp_kernels.cpu import bf16_matmul, few_rows, matmul, tokenwise
from hp_kernels.cross_entropy import softmax
from hp_kernels.decoding import attention_cpu, choice
from hp_kernels.replay import operators
from hp_mesh import MeshContext, traits_of


def check_attention(
    device: torch.device,
    dtype: torch.dtype,
    *,
    group_size: int,
    head_dim: int,
    value_dim: int,
    windowed: bool,
    mesh: MeshContext | None = None,
) -> None:
    """Turn off, on every rank of `mesh`, each kernel of `attend` that fails on one. Every rank calls it.

    `group_size` query heads share a key-value head. `windowed` says whether a layer has a sliding window.
    """
    if traits_of(device).is_host and tiled.CHECK.decide(ranks=mesh) and tiled.takes(dtype, head_dim):
        return
    case = device, dtype, group_size, head_dim, value_dim
    for backend in (one for one in (varlen, efficient) if one.takes(device, dtype, head_dim, value_dim)):
        if backend is varlen:
            varlen.NEWER.passes(*case)  # Ranks may differ in this, since their collectives do not.
        kinds = (False, True) if windowed else (False,)
        verdicts = [backend.CHECKS[with_window].decide(*case, ranks=mesh) for with_window in kinds]
        if all(verdicts):
            return
    for check in flash.CHECKS.values() if value_dim == head_dim and flash.takes(device, dtype) else ():
        check.decide(device, dtype, group_size, head_dim, ranks=mesh)


def check_cpu_layers(mesh: MeshContext | None = None) -> None:
    """Turn off, on every rank of `mesh`, each fused layer's kernel that fails on one. Every rank calls it."""
    tokenwise.CHECK.decide(ranks=mesh)
    matmul.CHECK.decide(ranks=mesh)
    few_rows.CHECK.decide(ranks=mesh)
    bf16_matmul.CHECK.decide(ranks=mesh)


def has_cpu_layers() -> bool:
    """Return whether the CPU's fused layers are built, and right."""
    return tokenwise.CHECK.passes()


def build_ahead(*, training: bool = False) -> None:
    """Build the CPU's kernels in the background, in the order of their use, while the caller starts up."""
    if torch.cuda.is_available():
        return
    first = (tiled, tokenwise, matmul, few_rows, bf16_matmul, softmax) if training else ()
    modules = iter((*first, few_rows, attention_cpu, operators, tiled, tokenwise, choice, matmul))

    def build() -> None:
        with suppress(MemoryError):  # The first use meets any fault again, and reports it.
            for module in modules:
                _ = module.KERNELS.fault

    # Training starts more slowly, and keeps a core for that.
    for _ in range(1 if training else 2):
        threading.Thread(target=build, daemon=True).start()
