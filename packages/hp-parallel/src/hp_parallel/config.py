"""What trades memory against speed, and leaves the result alone."""

from dataclasses import dataclass
from typing import Literal

import torch


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    compute_dtype: torch.dtype = torch.float32
    activation_checkpointing: Literal["none", "selective", "full"] = "none"
    reshard_after_forward: bool = True
    reduce_once: bool = False  # keep whole fp32 gradients until the step's last micro-batch
    cpu_offload: bool = False
    compile_blocks: bool | None = None  # None: on CUDA, in a 16-bit type
    check_runtime: bool = False  # raise if FSDP does not release and reduce as planned
