"""Runs a module on slices of the sequence, each recomputed in the backward, so that only one is ever wide."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hp_parallel.wrapping import Forward, wrap_forward


def run_in_slices(module: nn.Module, tokens: int) -> None:
    """Make the module take at most `tokens` at a time. Its arguments and result are [..., tokens, width]."""
    wrap_forward(module, _in_slices, tokens)


def _in_slices(forward: Forward, tokens: int, /, *args: Tensor, **kwargs: Tensor) -> Any:
    given = (*args, *kwargs.values())
    if given[0].shape[-2] <= tokens:
        return forward(*args, **kwargs)
    # What the checkpoints keep until the backward must hold no tensor.
    run = partial(_call, forward, list(kwargs))
    each = partial(checkpoint, run, use_reentrant=False) if torch.is_grad_enabled() else run
    return torch.cat([each(*parts) for parts in zip(*(t.split(tokens, -2) for t in given), strict=True)], -2)


def _call(forward: Forward, names: list[str], *tensors: Tensor) -> Any:
    positional = len(tensors) - len(names)
    return forward(*tensors[:positional], **dict(zip(names, tensors[positional:], strict=True)))
