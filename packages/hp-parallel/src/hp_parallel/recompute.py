"""Activation checkpointing through hooks, so that modules and their names stay as they are."""

from functools import partial

import torch
from torch import nn
from torch.distributed._composable import checkpoint
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import hp_parallel.attention.op  # noqa: F401  (registers hp::attention)


def recompute(block: nn.Module, *, selective: bool) -> None:
    """Run `block` again in backward. `selective` keeps what its matmuls and attention gave."""
    if selective:
        costly = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.hp.attention.default]
        checkpoint(block, context_fn=partial(create_selective_checkpoint_contexts, costly))
    else:
        checkpoint(block)
