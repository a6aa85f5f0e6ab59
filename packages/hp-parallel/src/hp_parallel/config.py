"""The settings that trade memory against speed."""

from dataclasses import dataclass
from typing import Literal

import torch


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    """How `distribute` holds and runs a module. Apart from rounding, no setting changes the result."""

    compute_dtype: torch.dtype = torch.float32
    activation_checkpointing: Literal["none", "selective", "full", "offload"] = "none"
    reshard_after_forward: bool = True
    reduce_once: bool = False  # FSDP keeps unsharded fp32 gradients until a round's last micro-batch.
    cpu_offload: bool = False
    compile_blocks: bool | None = None  # None compiles on CUDA, if the compute type has 16 bits.
    check_runtime: bool = False  # This raises if FSDP does not reshard and reduce as planned.
    replicate: bool = False  # Each data-parallel rank holds all weights, though the layout has FSDP ranks.
    master_dtype: torch.dtype = torch.float32  # The compute type saves the masters, except under FSDP.
    mlp_chunk_tokens: int = 0  # Tokenwise modules run on slices of so many tokens; 0 is off.
    fuse_on_cpu: bool = True  # An engine gives uncompiled layers hp's fused CPU kernels.
