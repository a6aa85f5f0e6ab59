"""Activation checkpointing through hooks, so that modules and their names stay as they are."""

from typing import Any

import torch
from torch import nn
from torch.distributed._composable import checkpoint
from torch.utils.checkpoint import SAC_IGNORED_OPS, create_selective_checkpoint_contexts

import hp_kernels  # noqa: F401  (registers hp::attention)

aten, _marks = torch.ops.aten, torch.ops.profiler
# Both runs of a block must call the same operators, and FSDP around experts marks other spans in the second.
SAC_IGNORED_OPS.update(
    (_marks._record_function_enter_new.default, _marks._record_function_exit._RecordFunction)
)


def recompute(block: nn.Module, *, selective: bool) -> None:
    """Run `block` again in backward. `selective` keeps what its matmuls and attention gave."""
    if selective:
        checkpoint(block, context_fn=keeping_costly)
    else:
        checkpoint(block)


def keeping_costly() -> Any:
    costly = [aten.mm.default, aten.addmm.default, aten._scaled_mm.default, torch.ops.hp.attention.default]
    return create_selective_checkpoint_contexts(costly)
