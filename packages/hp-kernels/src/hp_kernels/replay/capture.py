"""Captures a step for any device that can replay one."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from hp_kernels.cpu import few_rows
from hp_kernels.decoding.attention import kernel_has_failed
from hp_kernels.replay import operators
from hp_kernels.replay.cuda_graph import CudaGraph
from hp_kernels.replay.program import Program
from hp_mesh import traits_of

Step = Callable[[], Sequence[Tensor]]


class Replay(Protocol):
    """A captured step. Its results last until it, or one that it shares memory with, runs again."""

    def __call__(self) -> Sequence[Tensor]: ...

    def bind(self, variables: Sequence[Tensor]) -> bool:
        """Use these tensors in place of those of the capture, or return False if that takes a new capture."""

    def unbind(self) -> None:
        """Let go of the variables and the working memory, until the next `bind`."""


def can_capture(device: torch.device) -> bool:
    """Return whether a decoding step is worth capturing here. Ask after a first step, which tries kernels."""
    traits = traits_of(device)
    if traits.is_host:
        return operators.CHECK.passes() and few_rows.CHECK.passes()
    return traits.captures_graphs and not kernel_has_failed(device)


def capture(step: Step, variables: Sequence[Tensor], beside: Replay | None = None) -> Replay:
    """Return a replay of `step`, which must have run before, and which the capture may run once more.

    Only what it does to tensors is replayed, so it must read no tensor's value on the host. That raises.
    `variables` are the tensors that may be replaced later, such as weights. The replay shares its working
    memory with `beside`.
    """
    if traits_of(variables[0].device).is_host:
        return Program(step, variables, beside if isinstance(beside, Program) else None)
    return CudaGraph(step, variables, beside if isinstance(beside, CudaGraph) else None)
