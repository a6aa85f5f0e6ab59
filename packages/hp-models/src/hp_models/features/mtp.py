"""Multi-token prediction modules (DeepSeek-V3, section 2.2). They share the model's embedding and head."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hp_models.architecture.modules import embedding_width
from hp_models.architecture.random_init import initial_values
from hp_models.errors import ModelError

MTP_PREFIX = "mtp"
LayerCall = tuple[tuple[Any, ...], dict[str, Any]]


class MTPModule(nn.Module):
    """One depth, with a layer like the model's last. Its submodules are named as in transformers."""

    def __init__(self, layer: nn.Module, width: int, eps: float) -> None:
        super().__init__()
        like = next(layer.parameters())
        options: dict[str, Any] = {"device": like.device, "dtype": like.dtype}
        self.enorm, self.hnorm = nn.RMSNorm(width, eps, **options), nn.RMSNorm(width, eps, **options)
        self.eh_proj = nn.Linear(2 * width, width, bias=False, **options)
        self.mtp_block = copy.deepcopy(layer).requires_grad_()
        self.post_norm = nn.RMSNorm(width, eps, **options)

    def forward(self, embedded: Tensor, hidden: Tensor, call: LayerCall) -> Tensor:
        """Return this depth's hidden state. `call` has the other arguments of the model's last layer."""
        joined = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], -1))
        args, kwargs = call
        if args:
            out = self.mtp_block(joined, *args[1:], **kwargs)
        else:
            out = self.mtp_block(**kwargs | {"hidden_states": joined})
        normed: Tensor = self.post_norm(out if isinstance(out, Tensor) else out[0])
        return normed


class MTPModules:
    """A model's MTP modules, one for each depth. With a depth of 0 there are none, and nothing runs."""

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
        self._unsharded = copy.deepcopy(self._modules)

    def attach(self, model: PreTrainedModel) -> None:
        """Add the modules to the model, so that they are sharded and saved with it."""
        if self.blocks:
            model.add_module(MTP_PREFIX, self._modules)

    def initial_weights(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        """Yield the modules' weights, as the decoder's own rule initializes them."""
        for index, unsharded in enumerate(self._unsharded):
            module = copy.deepcopy(unsharded).float()
            parts = [(part, self._owner) for part in reversed(list(module.modules()))]
            parameters = dict(module.named_parameters(prefix=f"{MTP_PREFIX}.{index}"))
            yield from initial_values(parameters, parts, seed)

    def record_last_layer_call(self, model: PreTrainedModel, hooks: ExitStack) -> list[LayerCall]:
        """Return a list that gains the arguments of the model's last layer, until `hooks` closes."""
        calls: list[LayerCall] = []
        if self.blocks:
            add_hook = model.get_submodule(self._last_layer).register_forward_pre_hook
            hooks.enter_context(add_hook(lambda _, *call: calls.append(call), prepend=True, with_kwargs=True))
        return calls

    def run(
        self, model: PreTrainedModel, hidden: Tensor, ids: Sequence[Tensor], calls: list[LayerCall]
    ) -> list[Tensor]:
        """Return each depth's input to the head, given the model's own `hidden` and each depth's ids."""
        outputs = []
        for module, future_ids in zip(self._modules, ids, strict=False):
            hidden = module(model.get_input_embeddings()(future_ids[None]), hidden, calls[-1])
            outputs.append(hidden)
        return outputs
