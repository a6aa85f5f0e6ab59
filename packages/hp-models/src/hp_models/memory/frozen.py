"""How a model holds its frozen weights, quantized or on the host, and how the source's values reach them."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hp_kernels import FourBit, WeightFormat, quantized_matmul
from hp_mesh import to_device
from hp_models.adapters.lora import Adapter
from hp_models.adapters.settings import is_inside
from hp_models.architecture.experts import recomputed, use_own_experts_forward
from hp_models.architecture.modules import name_of
from hp_models.architecture.packed import PACKED_SUFFIX, hold_packed
from hp_models.errors import ModelError
from hp_models.io.loader import PretrainedLoader
from hp_models.io.source import ModelSource
from hp_parallel import fp32_parameters, is_expert_weight, replace_forward, wrap_forward

_HOST_IDS = "hp_host_ids"


class FrozenWeights:
    """Holds the frozen weights. Call `quantize` if wanted, `open`, `apply` before the layout, and `load`.

    Attributes:
        formats: The format of each weight that stays quantized, by its name in the source. Until `open` has
            seen a quantized checkpoint's files, these are the likely ones.
        host_embedding: The input embedding, once `apply` has left it on the host.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        adapter: Adapter | None,
        layers: Collection[str],
        routers: Collection[str],
        *,
        plain_lookup: bool,
    ) -> None:
        self._model, self._adapter, self._plain_lookup = model, adapter, plain_lookup
        self._layers, self._routers = layers, routers
        self._candidates: list[str] = []
        self._to_nf4 = False
        self.formats: dict[str, WeightFormat] = {}
        self.host_embedding: Any = None

    def quantize(self, source: ModelSource, *, nf4: bool) -> None:
        """Hold the decoder's matrices in NF4, or else as a quantized source has them."""
        weights, stored = _quantizable(self._model, self._layers, self._routers), source.quantization
        self._candidates, self._to_nf4 = list(weights), nf4 and not (stored and stored.kind == "nf4")
        if self._to_nf4 and not weights:
            raise ModelError(f"{source.name} has no frozen layer to quantize.\nRemove model.quantization.")
        for name, weight in weights.items():
            if self._to_nf4:
                self.formats[name] = FourBit(tuple(weight.shape), weight.dtype)
            elif stored and (likely := stored.expected_format(name, weight)):
                self.formats[name] = likely

    @property
    def movable_embedding(self) -> Tensor | None:
        """The input embedding's weight, if it is frozen and only looked up, so that the host can hold it."""
        embedding, named = self._model.get_input_embeddings(), self._model.named_parameters
        if not (self._plain_lookup and isinstance(embedding, nn.Embedding)) or embedding.weight.requires_grad:
            return None
        uses = sum(parameter is embedding.weight for _, parameter in named(remove_duplicate=False))
        return embedding.weight if uses == 1 else None

    def expect_ids(self, on_device: Sequence[Tensor], on_host: Sequence[Tensor], until: ExitStack) -> None:
        """Give an embedding that is on the host its own copies of the ids that it is about to look up."""
        if self.host_embedding is not None:
            known = {(ids.data_ptr(), ids.numel()): own for ids, own in zip(on_device, on_host, strict=True)}
            vars(self.host_embedding)[_HOST_IDS] = known
            until.callback(vars(self.host_embedding).pop, _HOST_IDS)

    def name_in_model(self, name: str) -> str:
        """Return the name that one of the source's parameters has before `apply`."""
        return self._adapter.name_in_model(name) if self._adapter else name

    def open(
        self,
        source: ModelSource,
        plain: PreTrainedModel,
        scratch_seed: int | None,
        device: torch.device | None = None,
    ) -> PretrainedLoader:
        """Return the loader of the `plain` model, which has no adapter, and settle `formats` by its files."""
        to_nf4 = self._candidates if self._to_nf4 else ()
        loader = PretrainedLoader(source, plain, scratch_seed=scratch_seed, to_nf4=to_nf4, device=device)
        self.formats = {name: loader.formats[name] for name in self._candidates if name in loader.formats}
        return loader

    def apply(self, *, embedding_on_host: bool) -> None:
        """Change the model's modules, which are still on `meta`."""
        if embedding_on_host and self.movable_embedding is not None:
            self.host_embedding = self._model.get_input_embeddings()
            _keep_on_host(self.host_embedding)
        formats = {self.name_in_model(name): stored for name, stored in self.formats.items()}
        _pack_weights(self._model, formats, self._adapter.lora.scale if self._adapter else 0.0)

    def load(
        self,
        loader: PretrainedLoader,
        assign: Callable[[str, Tensor], None],
        wanted: Callable[[str], bool],
        *,
        lazily: bool = False,
    ) -> None:
        """Call `assign(name, full tensor)` for each of the source's wanted parameters, and fill buffers."""
        names = {name: self.name_in_model(name) for name in loader.names}
        names |= {name: names[name] + PACKED_SUFFIX for name in names.keys() & self.formats.keys()}
        embedding = self.host_embedding
        if embedding is not None:
            del names[name := f"{name_of(self._model, embedding)}.weight"]
            if not vars(embedding).get("hp_loaded"):
                # In the file's own type it stays mapped, and only the rows that are used take memory.
                embedding.weight, embedding.hp_loaded = loader.value(name).to(embedding.weight.dtype), True
        skip = [name for name in loader.names if name not in names or not wanted(names[name])]
        loader.load(
            lambda n, value: assign(names[n], value),
            skip=skip,
            buffers_of=self._model,
            packed=self.formats,
            lazily=lazily,
        )


def _quantizable(model: nn.Module, layers: Collection[str], routers: Collection[str]) -> dict[str, Tensor]:
    """Return the frozen matrices of the `layers`' linear layers and experts, by their names in the source.

    Routers stay as they are, since rounding would change their choices.
    """
    in_fp32 = fp32_parameters(model)
    return {
        name.replace(".base_layer.", "."): weight
        for name, weight in model.named_parameters()
        if not (weight.requires_grad or weight in in_fp32 or is_inside(name, routers))
        and is_inside(name, layers)
        and (is_expert_weight(name, weight) or _is_linear_weight(model, name))
    }


def _pack_weights(model: nn.Module, formats: Mapping[str, WeightFormat], lora_scale: float) -> None:
    """Make the model, still on `meta`, hold the weights of these names packed."""
    for name, stored in formats.items():
        owner, _, key = name.rpartition(".")
        module = model.get_submodule(owner)
        if len(stored.shape) == 3:
            use_own_experts_forward(module, lora_scale)
        elif type(module) in (nn.Linear, Conv1D):
            replace_forward(module, _linear, type(module) is nn.Linear)
        else:
            wrap_forward(module, recomputed)
        hold_packed(module, key, stored)


def _is_linear_weight(model: nn.Module, name: str) -> bool:
    owner, _, key = name.rpartition(".")
    return key == "weight" and isinstance(model.get_submodule(owner), nn.Linear | Conv1D)


def _linear(module: Any, transposed: bool, input: Tensor) -> Tensor:
    out = quantized_matmul(input, module.weight_packed, module.hp_formats["weight"], transposed=transposed)
    return out if module.bias is None else out + module.bias


def _keep_on_host(embedding: Any) -> None:
    """Make the weight a plain tensor, which no layout moves or shards. Only used rows go to the device."""
    weight = embedding.weight
    del embedding.weight
    embedding.weight = torch.empty(weight.shape, dtype=weight.dtype, device="cpu")
    replace_forward(embedding, _look_up)


def _look_up(embedding: Any, input: Tensor) -> Tensor:
    """Run the family's own forward, which may scale the rows, on a table of just these rows."""
    small: nn.Module = copy.copy(embedding)
    # Reading the ids back would make the host wait.
    known = vars(embedding).get(_HOST_IDS)
    ids = known.get((input.data_ptr(), input.numel()), input) if known else input
    rows = to_device(embedding.weight.index_select(0, ids.flatten().cpu()), input.device)
    vars(small).update(weight=rows, padding_idx=None)
    indices = torch.arange(len(rows), device=input.device).view(input.shape)
    out: Tensor = type(embedding).forward(small, indices)
    return out
