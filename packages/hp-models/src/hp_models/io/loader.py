"""Loads a run's initial weights one tensor at a time, and gives trained ones back in the files' format."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hp_kernels import FourBit, WeightFormat
from hp_models.architecture.build import build_model, stays_in_fp32
from hp_models.architecture.modules import SCORE_WEIGHT, name_of
from hp_models.architecture.random_init import random_weights
from hp_models.errors import ModelError
from hp_models.io.dither import SPACING, dither, stochastic_round
from hp_models.io.nf4_cache import NF4Cache
from hp_models.io.quantized_files import QuantizedFiles
from hp_models.io.source import ModelSource
from hp_models.io.weight_index import WeightIndex


class PretrainedLoader:
    """Gives the source's weights for `model`, or with `scratch_seed` random ones.

    Making it checks that the files fill every parameter and that the export can be written. Loading never
    holds more than one tensor, or one group of tensors that transformers fuses.

    Every value is the decoded one: of a quantized checkpoint, and of the parameters named in `to_nf4`, which
    are quantized on `device` the first time that they are read. `formats` has those that `load` can also
    give packed.

    Attributes:
        nbytes: The size of all tensors in the source's files.
        unused: The source's weight matrices that the model has no place for. The export keeps them.
        quantizes: Whether any weight is rounded to NF4 as it is read.
        merges_adapter: Whether the weights are the files' with the adapter beside them merged in.
    """

    def __init__(
        self,
        source: ModelSource,
        model: PreTrainedModel,
        *,
        scratch_seed: int | None = None,
        to_nf4: Collection[str] = (),
        device: torch.device | None = None,
    ) -> None:
        self.source, self._seed, self._device = source, scratch_seed, device
        index = self._index = WeightIndex(source, model, from_scratch=scratch_seed is not None)
        self.vocab_size = index.vocab_size
        self.names = list(index.shapes)
        self._nf4 = {name: FourBit(tuple(index.shapes[name]), index.dtypes[name]) for name in to_nf4}
        self._cache = NF4Cache(source, self._nf4) if to_nf4 and scratch_seed is None else None
        stored = {group.first_name: index.stored_format(group) for group, _ in index.groups}
        self.formats: dict[str, WeightFormat] = {name: own for name, own in stored.items() if own}
        self.formats |= self._nf4
        self.nbytes = sum(tensor.nbytes for tensor in index.meta_tensors.values())
        self.unused = [
            key for key in index.conversion.unused if key.endswith("weight") and key != SCORE_WEIGHT
        ]
        self.quantizes, self.merges_adapter = bool(self._nf4), index.adapter is not None

    def load(
        self,
        assign: Callable[[str, Tensor], None],
        *,
        skip: Collection[str] = (),
        buffers_of: torch.nn.Module,
        packed: Collection[str] = (),
        lazily: bool = False,
    ) -> None:
        """Call `assign(name, full tensor)` for each parameter not in `skip`, and fill a model's buffers.

        The parameters in `packed` are given as bytes, in their `formats`. If `assign` only takes slices,
        `lazily` lets it read no more of a stack of experts than those.
        """
        buffers, index = dict(buffers_of.named_buffers(remove_duplicate=False)), self._index
        as_stored = set(packed) - self._nf4.keys() - set(skip)
        for group in (group for group, _ in index.groups if group.first_name in as_stored):
            assign(group.first_name, index.read_packed(group, self.formats[group.first_name]))
        done = {*skip, *as_stored}
        for group, _ in index.groups if lazily and self._seed is None else ():
            name = group.first_name
            stack: Any = None if name in done or name in packed or name in self._nf4 else index.unread(group)
            if stack:
                assign(name, stack)
                done.add(name)
        for name, tensor in self._values(done):
            if name in packed:
                assign(name, self._packed(name, tensor))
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

    def unused_value(self, key: str) -> Tensor:
        """Return a tensor of the files that the model has no place for."""
        if key not in self._index.conversion.unused:
            raise ModelError(f"the files of {self.source.name} lack {key}.\nCopy the model again.")
        return self._index.files.read(key)

    def head_keys(self) -> dict[str, str | None]:
        """Return the keys of the vocabulary's head. One that alone holds the embedding has its name."""
        model, index = self._index.model, self._index
        head = name_of(model, model.get_output_embeddings()) + "."
        others = {name for _, names in index.groups for name in names if not name.startswith(head)}
        return {
            key: None if first.startswith(head) or first in others else first
            for group, names in index.groups
            for first in [index.canonical.get(names[0], "")]
            for key in group.patterns
            if names[0].startswith(head)
        }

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
        index, canonical = self._index, self._index.canonical
        random = None if self._seed is None else dict(self._values(skip=trained))
        for group, names in index.groups:
            frozen = [name for name in names if canonical.get(name) not in trained]
            if random is None:
                initial = index.read(group) if frozen else {}
            else:
                buffer = index.model.get_buffer
                initial = {n: random[canonical[n]] if n in canonical else buffer(n).cpu() for n in frozen}
            values = {name: self._rounded(name, initial[name]) for name in frozen}
            if change:
                values = {name: change(name, value) for name, value in values.items()}
            values = {name: values[name] if name in frozen else read(canonical[name]) for name in names}
            # Dithered weights round to those that the run computed with.
            to_nearest = bool(moved := [name for name in names if canonical.get(name) in dithered])
            # A decoded weight that no adapter changes has no small update to keep.
            files = index.files
            decoded = isinstance(files, QuantizedFiles) and any(map(files.format, group.patterns))
            to_nearest |= decoded and all(values[name] is initial.get(name) for name in names)
            asked = torch.float32 if dtype and stays_in_fp32(index.model, names[0]) else dtype
            tensors = index.conversion.to_file(group, values)
            dtypes = {
                k: asked if asked and names[0] in canonical else index.meta_tensors[k].dtype for k in tensors
            }
            if moved and set(dtypes.values()) != {torch.bfloat16}:
                start, to_nearest = initial or index.read(group), False
                values |= {n: values[n] - (dither(canonical[n], start[n]) - start[n]) for n in moved}
                tensors = index.conversion.to_file(group, values)
            for key, tensor in tensors.items():
                cast = tensor.to(dtypes[key])
                rounds_back = tensor.dtype == torch.float32 and cast.dtype == index.meta_tensors[key].dtype
                if rounds_back and cast.dtype in SPACING and not to_nearest:
                    # Tied tensors that the files hold twice must round alike.
                    seed_name = canonical.get(names[0], key) if len(group.patterns) == 1 else key
                    cast = stochastic_round(tensor, cast.dtype, seed_name)
                if cast.dtype == torch.float16 and cast.isinf().any() and not tensor.isinf().any():
                    raise ModelError(
                        f"{key} has values too large for fp16.\nSet checkpoint.export_dtype=bf16."
                    )
                yield key, cast
        unused_weights = set(self.unused)
        for key in index.conversion.unused:
            tensor = index.files.read(key)
            yield key, tensor.to(dtype) if dtype and key in unused_weights else tensor

    def _rounded(self, name: str, value: Tensor) -> Tensor:
        stored = self._nf4.get(name)
        return stored.decode(self._packed(name, value), stored.dtype) if stored else value

    def _packed(self, name: str, value: Tensor) -> Tensor:
        """A value is mapped from its file, and so is not read if the cache has it."""
        if self._cache and (kept := self._cache.read(name)) is not None:
            return kept
        packed = self._nf4[name].encode(value, self._device)
        if self._cache:
            self._cache.write(name, packed)
        return packed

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
