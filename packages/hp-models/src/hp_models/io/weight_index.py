"""Says which tensors of a model's files fill which of its parameters, and checks that they fit."""

import copy

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hp_models._compat import revert_weight_conversion
from hp_models.architecture.families import Family
from hp_models.errors import ModelError, first_line
from hp_models.io.conversion import TensorGroup, WeightConversion
from hp_models.io.embedded_adapter import EmbeddedAdapter
from hp_models.io.source import ModelSource
from hp_models.io.tensor_files import TensorFiles

_UNQUANTIZED_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class WeightIndex:
    """Maps between the keys in the source's files and the names of the model's parameters and buffers.

    With `from_scratch` no file is read, and the keys are those that `save_pretrained` would write.

    Attributes:
        shapes: Each parameter's shape. A tied parameter is listed once, under its first name.
        canonical: That first name, for every name of a parameter.
        meta_tensors: Each key's shape and dtype, as a tensor on `meta`.
        groups: Each group of keys that is converted together, with the names that it fills.
    """

    def __init__(self, source: ModelSource, model: PreTrainedModel, *, from_scratch: bool) -> None:
        # Adapters and layouts will change the modules and shapes of the caller's model.
        self.model = model = copy.deepcopy(model)
        self._source = source
        self.vocab_size = Family.of(model.config).vocab_size
        self._source_vocab_size = Family.of(source.config).vocab_size
        self.shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        first_names = {parameter: name for name, parameter in model.named_parameters()}
        self.canonical = {name: first_names[p] for name, p in model.named_parameters(remove_duplicate=False)}
        self.files = TensorFiles([] if from_scratch else source.weight_files)
        self.meta_tensors = self._meta_tensors_of_a_new_model() if from_scratch else self.files.meta_tensors
        self.conversion = WeightConversion(model, list(self.meta_tensors))
        self.groups = [(group, self._checked_names(group)) for group in self.conversion.groups]
        self.adapter = None
        if not from_scratch and source.adapter_files:
            self.adapter = EmbeddedAdapter(source.adapter_files, model, self.conversion.unused)
        self._check_coverage(compare_tied=not from_scratch)

    @property
    def unused_weights(self) -> list[str]:
        """The keys of the weight matrices that the model has no place for."""
        return [key for key in self.conversion.unused if key.endswith("weight")]

    def read(self, group: TensorGroup) -> dict[str, Tensor]:
        """Read one group from the files, and return its tensors by their names in the model."""
        tensors = self.conversion.to_model(group, self.files.read)
        if self.adapter:
            tensors = {name: self.adapter.merged(name, tensor) for name, tensor in tensors.items()}
        return {name: self._with_new_tokens(name, tensor) for name, tensor in tensors.items()}

    def _with_new_tokens(self, name: str, tensor: Tensor) -> Tensor:
        """Grow a tensor to the model's vocabulary. A new token starts as the mean of the old ones."""
        wanted = self.shapes.get(self.canonical.get(name, ""), tensor.shape)
        lengths = (*wanted[:1], *tensor.shape[:1])
        if wanted == tensor.shape or lengths != (self.vocab_size, self._source_vocab_size):
            return tensor
        mean = tensor.mean(0, keepdim=True, dtype=torch.float32)
        return torch.cat([tensor.float(), mean.expand(self.vocab_size - len(tensor), *tensor.shape[1:])])

    def _checked_names(self, group: TensorGroup) -> list[str]:
        """Return the names that a group fills, after converting it there and back on `meta`."""
        key = next(iter(group.patterns))
        try:
            tensors = self.conversion.to_model(group, self.meta_tensors.__getitem__)
        except (RuntimeError, ValueError, KeyError) as error:
            raise self._mismatch(
                f"{key} and its like do not make up {group.first_name} ({first_line(error)})"
            ) from None
        for name, tensor in tensors.items():
            if name not in self.canonical:
                continue
            if tensor.dtype not in _UNQUANTIZED_DTYPES:
                raise ModelError(
                    f"{self._source.name} is quantized: {key} is {tensor.dtype}.\nUse a dequantized copy."
                )
            if self._with_new_tokens(name, tensor).shape != (shape := self.shapes[self.canonical[name]]):
                raise self._mismatch(
                    f"{name} is {tuple(tensor.shape)} in the files, and {tuple(shape)} by the config"
                )
        self.conversion.to_file(group, tensors)
        return list(tensors)

    def _check_coverage(self, *, compare_tied: bool) -> None:
        filled_by: dict[str, list[tuple[TensorGroup, str]]] = {name: [] for name in self.shapes}
        for group, names in self.groups:
            for name in names:
                if name in self.canonical:
                    filled_by[self.canonical[name]].append((group, name))
        if missing := [name for name, copies in filled_by.items() if not copies]:
            raise self._mismatch(f"no file holds {missing[0]} ({len(missing)} parameters lack a value)")
        for copies in filled_by.values():
            if len(copies) > 1 and compare_tied:
                first, *others = (self.read(group)[name] for group, name in copies)
                if not all(torch.equal(first, other) for other in others):
                    raise ModelError(
                        f"{self._source.name} ties {copies[0][1]} to {copies[1][1]}, and its files hold "
                        "two different tensors.\nSet tie_word_embeddings to false in its config.json."
                    )

    def _meta_tensors_of_a_new_model(self) -> dict[str, Tensor]:
        stated = self._source.config.dtype
        dtype = stated if isinstance(stated, torch.dtype) else torch.float32
        state = {
            name: torch.empty(t.shape, device="meta", dtype=dtype if name in self.canonical else t.dtype)
            for name, t in self.model.state_dict().items()
            if self.canonical.get(name, name) == name
        }
        return dict(revert_weight_conversion(self.model, state))

    def _mismatch(self, cause: str) -> ModelError:
        return ModelError(
            f"the weights of {self._source.name} do not fit its config: {cause}.\nCopy the model again."
        )
