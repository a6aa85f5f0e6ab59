"""Activation offloading: a block is recomputed in the backward, and its input waits in host memory."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from hp_mesh import traits_of
from hp_parallel.wrapping import Forward, hidden_input, with_hidden_input, wrap_forward


def offload_block(block: nn.Module) -> None:
    """Make `block` keep nothing on the device between its forward and its backward."""
    wrap_forward(block, _offloaded)


def _offloaded(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    hidden = hidden_input(args, kwargs)
    # The recomputation's closure must not hold the input.
    others = with_hidden_input(args, kwargs, torch.empty(0))

    def run(hidden: Tensor) -> Any:
        args, kwargs = with_hidden_input(*others, hidden)
        return forward(*args, **kwargs)

    # The checkpoint saves its own input under these hooks, and all else under its own.
    with saved_tensors_hooks(_to_host, _to_device):
        return checkpoint(run, hidden, use_reentrant=False)


class _OnHost(NamedTuple):
    copy: Tensor
    device: torch.device


def _to_host(tensor: Tensor) -> _OnHost:
    copy = _host_buffer(tensor := tensor.detach())
    if not traits_of(tensor.device).pins_memory:
        return _OnHost(copy.copy_(tensor), tensor.device)
    side = _side_stream(tensor.device)
    side.wait_stream(torch.cuda.current_stream(tensor.device))
    with torch.cuda.stream(side):
        copy.copy_(tensor, non_blocking=True)
    tensor.record_stream(side)
    return _OnHost(copy, tensor.device)


def _to_device(saved: _OnHost) -> Tensor:
    if pinned := traits_of(saved.device).pins_memory:
        torch.cuda.current_stream(saved.device).wait_stream(_side_stream(saved.device))
    return saved.copy.to(saved.device, non_blocking=pinned, copy=True)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


# It is an operator so that a run on fake tensors can tell the host's memory from the device's.
@torch.library.custom_op("hp::host_buffer", mutates_args=())
def _host_buffer(like: Tensor) -> Tensor:
    return torch.empty(
        like.shape, dtype=like.dtype, device="cpu", pin_memory=traits_of(like.device).pins_memory
    )


@_host_buffer.register_fake
def _fake_buffer(like: Tensor) -> Tensor:
    return like.new_empty(like.shape, device="cpu")
