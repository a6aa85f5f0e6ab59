"""Activation checkpointing through hooks, so that modules and their names stay as they are."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import hp_kernels  # noqa: F401  (registers hp's operators)
from hp_parallel._compat import FP8_MATMUL, checkpoint_by_hooks, ignoring_profiler_marks


def checkpoint_block(block: nn.Module, *, selective: bool) -> None:
    """Run `block` again in the backward. `selective` saves the outputs of its matmuls and attention."""
    if selective:
        checkpoint_by_hooks(block, context_fn=_eager_selective_contexts)
    else:
        checkpoint_by_hooks(block)


def keeping_costly() -> Any:
    """Return the `context_fn` pair under which a checkpoint saves what matmuls and attention give."""
    aten = torch.ops.aten
    own = [torch.ops.hp.attention.default, torch.ops.hp.quantized_matmul.default]
    saved = [aten.mm.default, aten.addmm.default, FP8_MATMUL, *own]
    return create_selective_checkpoint_contexts(saved)


def _eager_selective_contexts() -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
    forward, recomputation = keeping_costly()

    # A recomputation may call only the forward's operators, but FSDP around experts marks other spans in it.
    @contextmanager
    def tolerant_recomputation() -> Iterator[None]:
        with ignoring_profiler_marks(), recomputation:
            yield

    return forward, tolerant_recomputation()
