"""Finds the modules that treat each token alone, and so can run on slices of the sequence."""

import copy
import inspect
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hp_kernels import SelfCheck, require_close
from hp_models._compat import shallow_copy
from hp_parallel import is_stacked_experts

_TRIAL_TOKENS = 5


def tokenwise_mlps(blocks: Iterable[nn.Module]) -> list[nn.Module]:
    """Return the blocks' MLPs and stacked experts. A trial must show that an MLP mixes no tokens."""
    verdicts: dict[type, bool] = {}

    def inside(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if (kind := type(child)).__name__.endswith("MLP") and kind not in verdicts:
                verdicts[kind] = SelfCheck(None, partial(_trial, child)).passes()
            if is_stacked_experts(child) or verdicts.get(kind):
                yield child
            else:
                yield from inside(child)

    return [mlp for block in blocks for mlp in inside(block)]


def tokenwise_norms(blocks: Iterable[nn.Module]) -> list[nn.Module]:
    """Return the RMSNorms of the blocks' hidden states. Unfused, each saves copies in fp32."""
    return [
        child for block in blocks for child in block.children() if type(child).__name__.endswith("RMSNorm")
    ]


@torch.no_grad()
def _trial(mlp: nn.Module) -> None:
    """Compare the whole sequence with single tokens. The weights may be on `meta`, so they have stand-ins."""
    layers = {name: _StandIn(child) for name, child in mlp.named_children() if list(child.parameters())}
    if list(mlp.parameters(recurse=False)) or len(inspect.signature(type(mlp).forward).parameters) != 2:
        raise ValueError("it is more than linear layers on one input")
    others = {name: copy.copy(child) for name, child in mlp.named_children() if name not in layers}
    stand_in = shallow_copy(mlp, parameters={}, children=layers | others).eval()
    width, generator = next(iter(layers.values())).inputs, torch.Generator().manual_seed(0)
    x = torch.randn(1, _TRIAL_TOKENS, width, generator=generator, device="cpu")
    run = partial(type(mlp).forward, stand_in)
    require_close("the MLP", [torch.cat([run(token) for token in x.split(1, 1)], 1)], [run(x)], 1e-5)


class _StandIn(nn.Module):
    """A stand-in with a linear layer's sizes and no weights."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        layer = dict(layer.named_children()).get("base_layer", layer)
        if not isinstance(layer, nn.Linear | Conv1D):
            raise TypeError(f"{type(layer).__name__} is no linear layer")
        shape = layer.weight.shape
        self.inputs, self._outputs = shape if isinstance(layer, Conv1D) else reversed(shape)
        self.weight = torch.empty(0, device="cpu")  # for code that asks for its type

    def forward(self, x: Tensor) -> Tensor:
        return x[..., torch.arange(self._outputs, device="cpu") * 7 % self.inputs]
