"""Expert parallelism: each token goes to the ranks that hold its experts, and none is dropped."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hp_mesh import Axis, MeshContext
from hp_parallel.collectives import all_gather, all_to_all
from hp_parallel.plan.errors import PlanError
from hp_parallel.wrapping import wrap_forward

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


def dispatch(experts: Any, mesh: MeshContext, *, tokens_are_cut: bool) -> None:
    """Let stacked experts compute only this rank's, on the tokens of all ranks."""
    experts.num_experts //= mesh.ep.size
    if mesh.ep.size > 1:
        wrap_forward(experts, _exchanged, experts.num_experts, mesh.ep)
    if mesh.tp.size > 1 and not tokens_are_cut:
        wrap_forward(experts, _once_among, mesh.tp)


def _once_among(forward: Experts, tp: Axis, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """TP ranks hold the same tokens, so each takes a part of them."""
    tokens, chosen, weights = (*args, *kwargs.values())
    each = -(-len(tokens) // tp.size)
    mine = (
        F.pad(t, (0, 0, 0, each * tp.size - len(t))).split(each)[tp.rank] for t in (tokens, chosen, weights)
    )
    return all_gather(forward(*mine), tp, 0)[: len(tokens)]


def _exchanged(forward: Experts, held: int, ep: Axis, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """`tokens` is [tokens, width]; `chosen` and `weights` are [tokens, k]."""
    tokens, chosen, weights = (*args, *kwargs.values())
    order = chosen.flatten().argsort(stable=True)
    counts = chosen.new_zeros(ep.size * held).index_add_(
        0, chosen.flatten(), torch.ones_like(order, dtype=chosen.dtype)
    )
    arriving = all_to_all(counts, ep, [held] * ep.size, [held] * ep.size)
    sent, received = torch.stack([counts, arriving]).view(2, ep.size, held).sum(-1).tolist()
    rows = all_to_all(tokens[order // chosen.shape[1]], ep, sent, received)
    which = (
        torch.arange(held, device=rows.device)
        .repeat(ep.size)
        .repeat_interleave(arriving, output_size=len(rows))
    )
    # One row more, so that a rank whose experts are all idle still has gradients and joins the backward.
    rows, which = F.pad(rows, (0, 0, 0, 1)), F.pad(which, (0, 1))[:, None]
    results = all_to_all(
        forward(rows, which, torch.ones_like(which, dtype=weights.dtype))[:-1], ep, received, sent
    )
    return _combined(results, order, weights)


def _combined(results: Tensor, order: Tensor, weights: Tensor) -> Tensor:
    by_token = results[order.argsort()].view(*weights.shape, results.shape[1])
    return (by_token * weights[..., None]).sum(1).to(results.dtype)


def stack_experts(experts: Sequence[nn.Module]) -> nn.Module:
    """Experts of one class, made of linear layers and work on single tokens, as one module that EP can cut.

    It is called with tokens [n, width], their experts [n, k] and the weights of those [n, k].
    """
    return _Stacked(experts)


class _Stacked(nn.Module):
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
        return _combined(self.expert(tokens[order // chosen.shape[1]]), order, weights)


class _GroupedLinear(nn.Module):
    experts: Tensor  # [rows] each row's expert, rising

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__()
        self.weight, self.bias = (
            None
            if (like := getattr(layers[0], key)) is None
            else nn.Parameter(
                torch.stack([getattr(layer, key).detach() for layer in layers]), like.requires_grad
            )
            for key in ("weight", "bias")
        )

    def forward(self, rows: Tensor) -> Tensor:
        assert self.weight is not None
        each = torch.arange(len(self.weight), device=rows.device)
        ends = torch.searchsorted(self.experts, each, right=True, out_int32=True)
        # The grouped matmul needs rows of a multiple of 16 bytes.
        if len(rows) and not any(size * rows.element_size() % 16 for size in self.weight.shape[1:]):
            out = F.grouped_mm(rows.contiguous(), self.weight.mT, offs=ends)
        else:
            parts = rows.tensor_split(ends[:-1].tolist())
            out = torch.cat([F.linear(part, weight) for part, weight in zip(parts, self.weight, strict=True)])
        return out if self.bias is None else out + self.bias[self.experts]
