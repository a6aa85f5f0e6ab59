"""A list of experts turned into one module with stacked weights, which expert parallelism can shard."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hp_parallel.plan.styles import PlanError


def stack_experts(experts: Sequence[nn.Module]) -> nn.Module:
    """Return the experts as one module that expert parallelism can shard.

    They must be of one class, and made of linear layers and work on single tokens. The module is called
    with tokens [n, width], their experts [n, k] and the routing weights of those [n, k].
    """
    return _StackedExperts(experts)


class _StackedExperts(nn.Module):
    """Runs one expert's own code on all tokens, with a grouped matmul in place of each linear layer."""

    def __init__(self, experts: Sequence[nn.Module]) -> None:
        super().__init__()
        self.num_experts, self.expert = len(experts), copy.deepcopy(experts[0])
        shapes = [{name: p.shape for name, p in expert.named_parameters()} for expert in experts]
        if any(other != shapes[0] for other in shapes) or len(set(map(type, experts))) > 1:
            raise PlanError("the experts differ in class or shape.\nStack only those that are alike.")
        for name, module in list(self.expert.named_modules()):
            if isinstance(module, nn.Linear):
                grouped = _GroupedLinear([expert.get_submodule(name) for expert in experts])
                self.set_submodule(f"expert.{name}".rstrip("."), grouped)
            elif list(module.parameters(recurse=False)):
                raise PlanError(
                    f"{name or 'an expert'} has parameters and is no linear layer.\n"
                    "Move it out of the experts."
                )

    def forward(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        experts, order = chosen.flatten().sort(stable=True)
        for module in self.modules():
            if isinstance(module, _GroupedLinear):
                module.experts = experts
        results: Tensor = self.expert(tokens[order // chosen.shape[1]])
        by_token = results[order.argsort()].view(*weights.shape, results.shape[1])
        return (by_token * weights[..., None]).sum(1).to(results.dtype)


class _GroupedLinear(nn.Module):
    """One linear layer of all experts, with the weight [experts, out, in]."""

    experts: Tensor  # This is each input row's expert, in rising order.

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__()
        self.weight = _stacked([layer.weight for layer in layers])
        self.bias = None if layers[0].bias is None else _stacked([layer.bias for layer in layers])

    def forward(self, rows: Tensor) -> Tensor:
        each = torch.arange(len(self.weight), device=rows.device)
        ends = torch.searchsorted(self.experts, each, right=True, out_int32=True)
        # The grouped matmul needs rows of a multiple of 16 bytes.
        if len(rows) and not any(size * rows.element_size() % 16 for size in self.weight.shape[1:]):
            out = F.grouped_mm(rows.contiguous(), self.weight.mT, offs=ends)
        else:
            parts = rows.tensor_split(ends[:-1].tolist())
            out = torch.cat([F.linear(part, weight) for part, weight in zip(parts, self.weight, strict=True)])
        return out if self.bias is None else out + self.bias[self.experts]


def _stacked(parameters: Sequence[Tensor]) -> nn.Parameter:
    return nn.Parameter(torch.stack([p.detach() for p in parameters]), parameters[0].requires_grad)
