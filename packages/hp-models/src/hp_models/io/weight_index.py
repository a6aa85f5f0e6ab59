"""Says which tensors of a model's files fill which of its parameters, and checks that they fit."""

import copy
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hp_base import first_line
from hp_kernels import WeightFormat
from hp_models._compat import revert_weight_conversion
from hp_models.architecture.families import Family
from hp_models.errors import ModelError
from hp_models.io.conversion import TensorGroup, WeightConversion, only_stacks
from hp_models.io.embedded_adapter import EmbeddedAdapter
from hp_models.io.quantized_files import QuantizedFiles
from hp_models.io.source import ModelSource
from hp_models.io.stacked import StackedInFiles
from hp_models.io.tensor_files import TensorFiles

_UNQUANTIZED_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class WeightIndex:
    """Maps between the keys in the source's files and the names of the model's parameters and buffers.

    With `from_scratch` no file is read, and the keys are those that `save_pretrained` would write.

    Attributes:
        shapes: Each parameter's shape. A tied parameter is listed once, under its first name.
        canonical: That first name, for every name of a parameter.
        meta_tensors: Each key's shape and dtype, as a tensor on `meta`.
        dtypes: Each parameter's type in the files, once decoded.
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
        self.files = _open(source, from_scratch=from_scratch)
        self.dtypes: dict[str, torch.dtype] = {}
        changes = source.continued.changes(model) if source.continued else {}
        self._new_rows = {n: changes[t] for n, t in model.state_dict(keep_vars=True).items() if t in changes}
        self.meta_tensors = self._meta_tensors_of_a_new_model() if from_scratch else self.files.meta_tensors
        self.conversion = WeightConversion(model, list(self.meta_tensors))
        self.groups = [(group, self._checked_names(group)) for group in self.conversion.groups]
        self.adapter = None
        if not from_scratch and source.adapter_files:
            self.adapter = EmbeddedAdapter(source.adapter_files, model, self.conversion.unused)
        self._check_coverage(compare_tied=not from_scratch)

    def read(self, group: TensorGroup) -> dict[str, Tensor]:
        """Read one group from the files, and return its tensors by their names in the model."""
        tensors = self.conversion.to_model(group, self.files.read)
        if self.adapter:
            tensors = {name: self.adapter.merged(name, tensor) for name, tensor in tensors.items()}
        tensors = {name: self._with_new_tokens(name, tensor) for name, tensor in tensors.items()}
        # A continued adapter brings its own values for whole modules and single tokens.
        for name in tensors.keys() & self._new_rows.keys():
            rows, values = self._new_rows[name]
            tensors[name] = tensors[name].float().index_copy(0, rows, values.float())
        return tensors

    def unread(self, group: TensorGroup) -> StackedInFiles | None:
        """Return a stand-in for a group's one tensor, if it is of experts that can be read in parts."""
        name, files = group.first_name, self.files
        is_plain = isinstance(files, TensorFiles) and not self.adapter and name not in self._new_rows
        if not (is_plain and StackedInFiles.suits(group) and len(self.shapes.get(name, ())) == 3):
            return None
        return StackedInFiles(self.shapes[name], group, self.conversion, files.read, self.meta_tensors)

    def stored_format(self, group: TensorGroup) -> WeightFormat | None:
        """Return the format in which a quantized checkpoint's group can stay in memory, if there is one."""
        files, keys = self.files, list(group.patterns)
        if not isinstance(files, QuantizedFiles) or self.adapter:
            return None
        if group.converter is None:
            return files.format(keys[0])
        shape, rows = tuple(self.shapes[group.first_name]), list(map(files.row_format, keys))
        if not (only_stacks(group) and all(own and own.shape[-1] == shape[-1] for own in rows)):
            return None
        formats = {replace(own, shape=shape) for own in rows if own}
        return formats.pop() if len(formats) == 1 else None

    def read_packed(self, group: TensorGroup, stored: WeightFormat) -> Tensor:
        """Read a group that has the `stored_format`, without decoding it."""
        files = self.files
        assert isinstance(files, QuantizedFiles)
        if group.converter is None:
            return stored.pack(files.parts(next(iter(group.patterns))))
        stacked = {p: self.conversion.to_model(group, partial(files.row_part, p)) for p in stored.layout()}
        return stored.pack({part: tensors[group.first_name] for part, tensors in stacked.items()})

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
                    f"{self._source.name} is quantized in a way that hp does not decode: {key} is "
                    f"{tensor.dtype}.\nUse the model that it was made from, or a dequantized copy."
                )
            self.dtypes[name] = tensor.dtype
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


def _open(source: ModelSource, *, from_scratch: bool) -> TensorFiles | QuantizedFiles:
    files, stated = TensorFiles([] if from_scratch else source.weight_files), source.config.dtype
    if from_scratch or not source.quantization:
        return files
    dtype = stated if isinstance(stated, torch.dtype) else torch.bfloat16
    return QuantizedFiles(files, source.quantization, source.name, dtype)
