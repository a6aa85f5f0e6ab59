"""A mixture-of-experts model's routers, seen through hooks."""

import contextlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from hp_losses import moe_balance_loss
from hp_mesh import Axis
from hp_models.architecture.build import decoder_blocks, embedding_width
from hp_models.errors import ModelError
from hp_models.features.vision import Send


@dataclass(frozen=True)
class RouterOutputs:
    """One forward's routing, by the name of each MoE module that ran."""

    logits: dict[str, Tensor] = field(default_factory=dict)  # [tokens, experts]
    chosen: dict[str, Tensor] = field(default_factory=dict)  # [tokens, k]


@dataclass(frozen=True)
class Routed:
    """The tokens that this rank's routers see. A shared row is listed for each document that has it."""

    rows: Tensor  # [tokens] among those that the routers see
    documents: Tensor  # [tokens]
    positions: Tensor  # [tokens] in their documents, on the host
    real: Tensor  # [tokens] which are no filler, on the host
    document_weights: Tensor  # [documents] in the balance loss; 0 for filler
    axes: Sequence[Axis]  # along which other ranks see a document's other tokens


class Routers:
    """`names` gives each MoE module's router: the child beside `experts` with a row of weights for each."""

    def __init__(self, model: PreTrainedModel, *, for_balance: bool) -> None:
        self.names: dict[str, str] = {}
        for prefix, block in decoder_blocks(model).items():
            for name, module in block.named_modules(prefix=prefix):
                children = dict(module.named_children())
                count = _count(children["experts"]) if "experts" in children else None
                for key, child in children.items():
                    has_rows = any(p.ndim == 2 and count in p.shape for p in child.parameters())
                    if has_rows and ("gate" in key or "router" in key):
                        self.names.setdefault(name, f"{name}.{key}")
        self._modules = {
            name: (model.get_submodule(router), model.get_submodule(f"{name}.experts"))
            for name, router in self.names.items()
        }
        self.experts = max((_count(experts) or 0 for _, experts in self._modules.values()), default=0)
        self.sigmoid = (
            False  # whether a token's affinities are the sigmoids of its logits, and not their softmax
        )
        if for_balance:
            if not self.names:
                raise ModelError(
                    f"{model.config.model_type} has no routers beside experts to balance.\n"
                    "Set loss.moe_balance_weight=0."
                )
            name, width = next(iter(self.names)), embedding_width(model)
            self.sigmoid = _squashes_by_sigmoid(model.get_submodule(name), self._modules[name][0], width)

    def watch(self, hooks: ExitStack) -> RouterOutputs:
        """The hooks only take note, so a recomputation without them saves the same tensors."""
        seen = RouterOutputs()

        def routed(name: str, _: nn.Module, __: Any, output: Any) -> None:
            seen.logits[name] = output if isinstance(output, Tensor) else output[0]

        def dispatched(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            for given in (*args, *kwargs.values()):
                if isinstance(given, Tensor) and not given.is_floating_point():
                    seen.chosen[name] = given

        for name, (router, experts) in self._modules.items():
            hooks.enter_context(router.register_forward_hook(partial(routed, name)))
            hooks.enter_context(
                experts.register_forward_pre_hook(partial(dispatched, name), with_kwargs=True)
            )
        return seen

    def routed(
        self,
        paths: list[Tensor],
        places: Tensor,
        documents: int,
        weight: float,
        axes: Sequence[Axis],
        sent: Send,
    ) -> Routed | None:
        """`places` are the rows that this rank's routers see; each of the first `documents` has `weight`."""
        if not self.names:
            return None
        every = torch.cat(paths)
        rows = torch.full((len(every),), -1).index_copy(0, places, torch.arange(len(places)))[every]
        owners = torch.repeat_interleave(torch.tensor([len(path) for path in paths]))[here := rows >= 0]
        positions = torch.cat([torch.arange(len(path)) for path in paths])[here]
        weights = (torch.arange(len(paths)) < documents) * weight
        return Routed(sent(rows[here]), sent(owners), positions, owners < documents, sent(weights), axes)

    def balance(self, seen: RouterOutputs, routed: Routed | None) -> Tensor | None:
        """This rank's share of the mean over the whole model's layers, or None if it ran none."""
        if not (seen.logits and routed):
            return None
        logits = torch.stack([tensor.flatten(0, -2) for tensor in seen.logits.values()]).float()
        chosen = torch.stack([seen.chosen[name].flatten(0, -2) for name in seen.logits]).long()
        logits, chosen = logits.index_select(1, routed.rows), chosen.index_select(1, routed.rows)
        scores = logits.sigmoid() if self.sigmoid else logits.softmax(-1)
        groups = [axis.group for axis in routed.axes if axis.size > 1 and axis.group]
        total = moe_balance_loss(scores, chosen, routed.documents, routed.document_weights, groups=groups)
        return total / len(self.names)


def _count(experts: nn.Module) -> int | None:
    if isinstance(experts, nn.ModuleList | nn.ModuleDict):
        return len(experts)
    return next((len(parameter) for parameter in experts.parameters() if parameter.ndim == 3), None)


def _squashes_by_sigmoid(moe: nn.Module, router: nn.Module, width: int) -> bool:
    """No config key says so in every family, so the module is watched at work, on `meta`."""
    squashes: list[str] = []

    class Watch(TorchFunctionMode):
        def __torch_function__(
            self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if func.__name__ in ("sigmoid", "softmax"):
                squashes.append(func.__name__)
            return func(*args, **kwargs or {})

    like = next(router.parameters())
    # What follows the squashing may not run on `meta`.
    with (
        router.register_forward_pre_hook(lambda *_: squashes.clear()),
        Watch(),
        contextlib.suppress(Exception),
    ):
        moe(torch.zeros(1, 2, width, device=like.device, dtype=next(moe.parameters()).dtype))
    if not squashes:
        raise ModelError(
            f"{type(router).__name__} scores by neither softmax nor sigmoid.\nSet loss.moe_balance_weight=0."
        )
    return squashes[0] == "sigmoid"
