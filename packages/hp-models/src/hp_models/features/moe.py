"""The routers of a mixture-of-experts model, which are observed through hooks, and their balance loss."""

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
from hp_models.architecture.modules import decoder_blocks, embedding_width
from hp_models.errors import ModelError
from hp_parallel import is_expert_weight


@dataclass(frozen=True)
class RouterOutputs:
    """What the routers computed in one forward, by the name of each MoE module that ran."""

    logits: dict[str, Tensor] = field(default_factory=dict)  # [tokens, experts]
    chosen: dict[str, Tensor] = field(default_factory=dict)  # [tokens, k]


@dataclass(frozen=True)
class RoutedTokens:
    """The tokens that this rank's routers see. A shared token is listed once for each document that has it.

    Attributes:
        rows: Each token's index in the routers' outputs, [tokens].
        documents: Each token's document, [tokens].
        positions: Each token's position in its document, [tokens], on the host.
        real: Whether each token is no padding, [tokens], on the host.
        document_weights: Each document's weight in the balance loss, [documents]. Padding has 0.
        axes: The mesh axes along which other ranks see a document's other tokens.
    """

    rows: Tensor
    documents: Tensor
    positions: Tensor
    real: Tensor
    document_weights: Tensor
    axes: Sequence[Axis]

    @classmethod
    def of(
        cls,
        paths: list[Tensor],
        local_tokens: Tensor,
        documents: int,
        weight: float,
        axes: Sequence[Axis],
        to_device: Callable[[Tensor], Tensor],
    ) -> "RoutedTokens":
        """List the `local_tokens` by document. The first `documents` are real, and each has `weight`."""
        tokens = torch.cat(paths)
        local_index = torch.full((len(tokens),), -1)
        rows = local_index.index_copy(0, local_tokens, torch.arange(len(local_tokens)))[tokens]
        local = rows >= 0
        owners = torch.repeat_interleave(torch.tensor([len(path) for path in paths]))[local]
        positions = torch.cat([torch.arange(len(path)) for path in paths])[local]
        weights = torch.where(torch.arange(len(paths)) < documents, weight, 0.0)
        return cls(
            to_device(rows[local]), to_device(owners), positions, owners < documents, to_device(weights), axes
        )


class Routers:
    """Finds a model's routers. A router is the module beside `experts` with a row of weights for each.

    Attributes:
        names: The name of each MoE module's router, by the MoE module's name.
        experts: The largest number of experts in a layer.
        sigmoid: Whether scores are the logits' sigmoids, not their softmax. It is set only `for_balance`.
    """

    def __init__(self, model: PreTrainedModel, *, for_balance: bool) -> None:
        self.names: dict[str, str] = {}
        for prefix, block in decoder_blocks(model).items():
            for name, module in block.named_modules(prefix=prefix):
                children = dict(module.named_children())
                count = _expert_count(children["experts"]) if "experts" in children else None
                for key, child in children.items():
                    has_rows = any(p.ndim == 2 and count in p.shape for p in child.parameters())
                    if has_rows and ("gate" in key or "router" in key):
                        self.names.setdefault(name, f"{name}.{key}")
        self._modules = {
            name: (model.get_submodule(router), model.get_submodule(f"{name}.experts"))
            for name, router in self.names.items()
        }
        self.experts = max((_expert_count(experts) or 0 for _, experts in self._modules.values()), default=0)
        self.sigmoid = False
        if for_balance:
            if not self.names:
                raise ModelError(
                    f"{model.config.model_type} has no routers beside experts to balance.\n"
                    "Set loss.moe_balance_weight=0."
                )
            name, width = next(iter(self.names)), embedding_width(model)
            self.sigmoid = _scores_by_sigmoid(model.get_submodule(name), self._modules[name][0], width)

    def record(self, hooks: ExitStack) -> RouterOutputs:
        """Return an object that hooks fill with the routers' outputs, until `hooks` closes.

        The hooks compute nothing, so that a recomputation without them saves the same tensors.
        """
        outputs = RouterOutputs()

        def after_router(name: str, _: nn.Module, __: Any, output: Any) -> None:
            outputs.logits[name] = output if isinstance(output, Tensor) else output[0]

        def before_experts(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            for given in (*args, *kwargs.values()):
                if isinstance(given, Tensor) and not given.is_floating_point():
                    outputs.chosen[name] = given

        for name, (router, experts) in self._modules.items():
            hooks.enter_context(router.register_forward_hook(partial(after_router, name)))
            hook = experts.register_forward_pre_hook(partial(before_experts, name), with_kwargs=True)
            hooks.enter_context(hook)
        return outputs

    def balance_loss(self, outputs: RouterOutputs, routed: RoutedTokens | None) -> Tensor | None:
        """Return this rank's share of the mean loss over all MoE layers, or None if it ran none of them."""
        if not (outputs.logits and routed):
            return None
        logits = torch.stack([tensor.flatten(0, -2) for tensor in outputs.logits.values()]).float()
        chosen = torch.stack([outputs.chosen[name].flatten(0, -2) for name in outputs.logits]).long()
        logits, chosen = logits.index_select(1, routed.rows), chosen.index_select(1, routed.rows)
        scores = logits.sigmoid() if self.sigmoid else logits.softmax(-1)
        groups = [axis.group for axis in routed.axes if axis.size > 1 and axis.group]
        total = moe_balance_loss(scores, chosen, routed.documents, routed.document_weights, groups=groups)
        return total / len(self.names)


def _expert_count(experts: nn.Module) -> int | None:
    if isinstance(experts, nn.ModuleList | nn.ModuleDict):
        return len(experts)
    stacks = (p for name, p in experts.named_parameters("experts") if is_expert_weight(name, p))
    return next(map(len, stacks), None)


def _scores_by_sigmoid(moe: nn.Module, router: nn.Module, width: int) -> bool:
    """Return whether the router applies a sigmoid. No config key says so in every family, so it is run."""
    activations: list[str] = []

    class RecordActivations(TorchFunctionMode):
        def __torch_function__(
            self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if func.__name__ in ("sigmoid", "softmax"):
                activations.append(func.__name__)
            return func(*args, **kwargs or {})

    like = next(router.parameters())
    # What follows the activation may not run on `meta`.
    with (
        router.register_forward_pre_hook(lambda *_: activations.clear()),
        RecordActivations(),
        contextlib.suppress(Exception),
    ):
        moe(torch.zeros(1, 2, width, device=like.device, dtype=next(moe.parameters()).dtype))
    if not activations:
        raise ModelError(
            f"{type(router).__name__} scores by neither softmax nor sigmoid.\nSet loss.moe_balance_weight=0."
        )
    return activations[0] == "sigmoid"
