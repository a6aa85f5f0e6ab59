"""Multi-token prediction modules (DeepSeek-V3, section 2.2). They share the model's embedding and head."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hp_models.architecture.build import embedding_width
from hp_models.architecture.random_init import drawn
from hp_models.errors import ModelError

PREFIX = "mtp"
Call = tuple[tuple[Any, ...], dict[str, Any]]


class MTPModule(nn.Module):
    """One depth, with a layer of the kind that the model ends on. Names are as in transformers' MtpLayer."""

    def __init__(self, layer: nn.Module, width: int, eps: float) -> None:
        super().__init__()
        like = next(layer.parameters())
        options: dict[str, Any] = {"device": like.device, "dtype": like.dtype}
        self.enorm, self.hnorm = nn.RMSNorm(width, eps, **options), nn.RMSNorm(width, eps, **options)
        self.eh_proj = nn.Linear(2 * width, width, bias=False, **options)
        self.mtp_block = copy.deepcopy(layer).requires_grad_()
        self.post_norm = nn.RMSNorm(width, eps, **options)

    def forward(self, embedded: Tensor, hidden: Tensor, call: Call) -> Tensor:
        """`call` is how the model called its last layer: positions, documents and the like."""
        joined = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], -1))
        args, kwargs = call
        out = (
            self.mtp_block(joined, *args[1:], **kwargs)
            if args
            else self.mtp_block(**kwargs | {"hidden_states": joined})
        )
        normed: Tensor = self.post_norm(out if isinstance(out, Tensor) else out[0])
        return normed


class MTPModules:
    """None at depth 0."""

    def __init__(self, model: PreTrainedModel, layers: Sequence[str], depth: int) -> None:
        self._modules, self._owner = nn.ModuleList(), model.get_decoder()
        eps = vars(model.config.get_text_config(decoder=True)).get("rms_norm_eps") or 1e-6
        if depth:
            width = embedding_width(model)
            if not layers or width != model.config.get_text_config(decoder=True).hidden_size:
                raise ModelError(
                    f"{model.config.model_type} has no plain list of layers of its embedding's width.\n"
                    "Set model.mtp_depth=0."
                )
            self._last_layer = layers[-1]
            self._modules.extend(MTPModule(model.get_submodule(layers[-1]), width, eps) for _ in range(depth))
        self.blocks = [module.get_submodule("mtp_block") for module in self._modules]
        self._uncut = copy.deepcopy(self._modules)

    def attach(self, model: PreTrainedModel) -> None:
        if self.blocks:
            model.add_module(PREFIX, self._modules)

    def first_weights(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        for index, outline in enumerate(self._uncut):
            module = copy.deepcopy(outline).float()
            parts = [(part, self._owner) for part in reversed(list(module.modules()))]
            yield from drawn(dict(module.named_parameters(prefix=f"{PREFIX}.{index}")), parts, seed)

    def watch(self, model: PreTrainedModel, hooks: ExitStack) -> list[Call]:
        calls: list[Call] = []
        if self.blocks:
            layer = model.get_submodule(self._last_layer)
            hooks.enter_context(
                layer.register_forward_pre_hook(
                    lambda _, *call: calls.append(call), prepend=True, with_kwargs=True
                )
            )
        return calls

    def run(
        self, model: PreTrainedModel, hidden: Tensor, ids: Sequence[Tensor], calls: list[Call]
    ) -> list[Tensor]:
        """What reaches the head at each depth, from `hidden` at depth 0 and each depth's tokens."""
        found = []
        for module, ahead in zip(self._modules, ids, strict=False):
            hidden = module(model.get_input_embeddings()(ahead[None]), hidden, calls[-1])
            found.append(hidden)
        return found
