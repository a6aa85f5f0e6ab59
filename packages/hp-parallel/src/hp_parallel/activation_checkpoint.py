"""Activation checkpointing of whole blocks, and of slices of the sequence. Modules keep their names."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import hp_kernels  # noqa: F401  (registers hp's operators)
from hp_parallel._compat import FP8_MATMUL, checkpoint_by_hooks, ignoring_profiler_marks, is_dry_run
from hp_parallel.wrapping import Forward, wrap_forward

_MIDDLE = slice(1, -2)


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


def run_in_slices(module: nn.Module, tokens: int) -> None:
    """Run the module on slices of at most `tokens`, each recomputed in the backward, to bound its memory.

    Its arguments and its result are [..., tokens, width].
    """
    wrap_forward(module, _in_slices, tokens)


def _in_slices(forward: Forward, tokens: int, /, *args: Tensor, **kwargs: Tensor) -> Any:
    given = (*args, *kwargs.values())
    if given[0].shape[-2] <= tokens:
        return forward(*args, **kwargs)
    # What the checkpoints keep until the backward must hold no tensor.
    run = partial(_call, forward, list(kwargs))
    each = partial(checkpoint, run, use_reentrant=False) if torch.is_grad_enabled() else run
    whole, rest = divmod(given[0].shape[-2], tokens)
    sizes = [tokens] * whole + [rest] * bool(rest)
    calls: list[Forward] = [each] * len(sizes)
    if is_dry_run(given[0]) and sizes[_MIDDLE]:
        # Memory peaks near one end. A slice in between leaves only its result, and its input's gradient.
        sizes[_MIDDLE], calls[_MIDDLE] = [sum(sizes[_MIDDLE])], [lambda first, *_: first * 1]
    slices = zip(*(tensor.split(sizes, -2) for tensor in given), strict=True)
    return torch.cat([call(*parts) for call, parts in zip(calls, slices, strict=True)], -2)


def _call(forward: Forward, names: list[str], *tensors: Tensor) -> Any:
    positional = len(tensors) - len(names)
    return forward(*tensors[:positional], **dict(zip(names, tensors[positional:], strict=True)))
