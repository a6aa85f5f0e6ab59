"""Loads the weights that a run starts from, one tensor at a time."""

from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hp_kernels import FourBit, WeightFormat
from hp_models.architecture.build import build_model, stays_in_fp32
from hp_models.architecture.random_init import random_weights
from hp_models.io.export_tensors import in_source_format
from hp_models.io.source import ModelSource
from hp_models.io.weight_index import WeightIndex


class PretrainedLoader:
    """Gives the source's weights for `model`, or with `scratch_seed` random ones.

    Making it checks that the files fill every parameter and that the export can be written. Loading never
    holds more than one tensor, or one group of tensors that transformers fuses.

    Every value is the decoded one: of a quantized checkpoint, and of the parameters named in `to_nf4`, which
    are quantized as they are read. `formats` has those that `load` can also give packed.
    """

    def __init__(
        self,
        source: ModelSource,
        model: PreTrainedModel,
        *,
        scratch_seed: int | None = None,
        to_nf4: Collection[str] = (),
    ) -> None:
        self.source, self._seed = source, scratch_seed
        index = self._index = WeightIndex(source, model, from_scratch=scratch_seed is not None)
        self.vocab_size = index.vocab_size
        self.names = list(index.shapes)
        self._nf4 = {name: FourBit(tuple(index.shapes[name]), index.dtypes[name]) for name in to_nf4}
        stored = {group.first_name: index.stored_format(group) for group, _ in index.groups}
        self.formats: dict[str, WeightFormat] = {name: own for name, own in stored.items() if own}
        self.formats |= self._nf4

    @property
    def nbytes(self) -> int:
        """The size of all tensors in the source's files."""
        return sum(tensor.nbytes for tensor in self._index.meta_tensors.values())

    @property
    def unused(self) -> list[str]:
        """The source's weight matrices that the model has no place for. The export keeps them."""
        return self._index.unused_weights

    @property
    def quantizes(self) -> bool:
        """Whether any weight is rounded to NF4 as it is read."""
        return bool(self._nf4)

    @property
    def merges_adapter(self) -> bool:
        """Whether the weights are the files' with the adapter beside them merged in."""
        return self._index.adapter is not None

    def load(
        self,
        assign: Callable[[str, Tensor], None],
        *,
        skip: Collection[str] = (),
        buffers_of: torch.nn.Module,
        packed: Collection[str] = (),
    ) -> None:
        """Call `assign(name, full tensor)` for each parameter not in `skip`, and fill a model's buffers.

        The parameters in `packed` are given as bytes, in their `formats`.
        """
        buffers, index = dict(buffers_of.named_buffers(remove_duplicate=False)), self._index
        as_stored = set(packed) - self._nf4.keys() - set(skip)
        for group in (group for group, _ in index.groups if group.first_name in as_stored):
            assign(group.first_name, index.read_packed(group, self.formats[group.first_name]))
        for name, tensor in self._values({*skip, *as_stored}):
            if name in packed:
                assign(name, self._nf4[name].encode(tensor))
            elif name in index.shapes:
                assign(name, self._rounded(name, tensor))
            elif name in buffers:
                buffers[name].copy_(tensor)

    def value(self, name: str) -> Tensor:
        """Return the initial value of one parameter or buffer."""
        index = self._index
        canonical = index.canonical.get(name, name)
        if self._seed is None:
            for group, names in index.groups:
                for alias in names:
                    if index.canonical.get(alias, alias) == canonical:
                        return self._rounded(canonical, index.read(group)[alias])
        if canonical in index.shapes:
            return self._rounded(canonical, dict(self._values(set(self.names) - {canonical}))[canonical])
        return index.model.get_buffer(name).cpu()

    def stays_in_fp32(self, name: str) -> bool:
        """Return whether transformers keeps a tensor of this name in fp32 under the model's dtype."""
        return stays_in_fp32(self._index.model, name)

    def as_in_source(
        self,
        trained: Collection[str],
        read: Callable[[str], Tensor],
        dtype: torch.dtype | None = None,
        change: Callable[[str, Tensor], Tensor] | None = None,
        dithered: Collection[str] = (),
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield every tensor of the source's files under its own key, with the trained values.

        A parameter in `trained` is `read(name)`. Any other is its initial value, or `change(name, value)`.
        `export_model` describes `dtype` and `dithered`.
        """
        random = None if self._seed is None else dict(self._values(skip=trained))

        def changed(name: str, value: Tensor) -> Tensor:
            value = self._rounded(name, value)
            return change(name, value) if change else value

        yield from in_source_format(self._index, random, trained, read, dtype, changed, dithered)

    def _rounded(self, name: str, value: Tensor) -> Tensor:
        stored = self._nf4.get(name)
        return stored.decode(stored.encode(value), stored.dtype) if stored else value

    def _values(self, skip: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield each parameter that is not in `skip`, once, and each buffer that the files hold."""
        index = self._index
        done = set(skip).intersection(index.shapes)
        if self._seed is not None:
            if done < set(index.shapes):
                model = build_model(index.model.config, trust_remote_code=self.source.trust_remote_code)
                yield from ((n, value) for n, value in random_weights(model, self._seed) if n not in done)
            return
        for group, names in index.groups:
            if any(index.canonical.get(name, name) not in done for name in names):
                for name, tensor in index.read(group).items():
                    if (name := index.canonical.get(name, name)) not in done:
                        done.add(name)
                        yield name, tensor
