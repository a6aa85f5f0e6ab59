"""The weights that a run starts from, and the way back to their names."""

import copy
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from hp_models.architecture.build import build_model
from hp_models.architecture.families import Family
from hp_models.architecture.random_init import random_weights
from hp_models.errors import ModelError, first_line
from hp_models.io.conversion import Group, Naming
from hp_models.io.rounding import to_bf16_on_average
from hp_models.io.source import ModelSource
from hp_models.io.tensor_files import TensorFiles

_EXACT_TYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class PretrainedLoader:
    """The source's weights for `model`, or random ones given `scratch_seed`.

    Making it checks that the files fill every parameter and that the export can be written.
    No more than one tensor, or one fused group, is ever held.
    """

    def __init__(
        self, source: ModelSource, model: PreTrainedModel, *, scratch_seed: int | None = None
    ) -> None:
        # A copy, since adapters and layouts change the model's modules and shapes.
        model = copy.deepcopy(model)
        self.source, self._model, self._seed = source, model, scratch_seed
        self.vocab_size = Family.of(model.config).vocab_size
        self._old_vocab_size = Family.of(source.config).vocab_size
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        self.names = list(self._shapes)
        first_names = {parameter: name for name, parameter in model.named_parameters()}
        # A tied parameter goes by the first of its names.
        self._names = {name: first_names[p] for name, p in model.named_parameters(remove_duplicate=False)}
        self._files = TensorFiles(source.weight_files if scratch_seed is None else [])
        self._outline = self._files.outline if scratch_seed is None else self._outline_of_a_new_model()
        self._naming = Naming(model, list(self._outline))
        self._groups = [(group, self._checked(group)) for group in self._naming.groups]
        self._check_coverage()

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._outline.values())

    @property
    def unused(self) -> list[str]:
        """The source's weight matrices that the model has no place for. The export keeps them."""
        return [key for key in self._naming.unused if key.endswith("weight")]

    def load(
        self,
        assign: Callable[[str, Tensor], None],
        *,
        skip: Collection[str] = (),
        buffers_of: torch.nn.Module,
    ) -> None:
        """Call `assign(name, whole tensor)` for each parameter not in `skip`, and fill a model's buffers."""
        buffers = dict(buffers_of.named_buffers(remove_duplicate=False))
        for name, tensor in self._values(skip):
            if name in self._shapes:
                assign(name, tensor)
            elif name in buffers:
                buffers[name].copy_(tensor)

    def value(self, name: str) -> Tensor:
        name = self._names[name]
        return dict(self._values(set(self.names) - {name}))[name]

    def as_in_source(
        self,
        trained: Collection[str],
        read: Callable[[str], Tensor],
        dtype: torch.dtype | None = None,
        change: Callable[[str, Tensor], Tensor] | None = None,
        computed_in: torch.dtype = torch.float32,
    ) -> Iterator[tuple[str, Tensor]]:
        """Each tensor of the source by its own name: `read(name)` if trained, else as it was or `change`d."""
        random = dict(self._values(trained)) if self._seed is not None else None
        for group, names in self._groups:
            if random is not None:
                start = {n: random[self._names[n]] for n in names if self._names.get(n) in random}
                start |= {
                    name: self._model.get_buffer(name).cpu() for name in names if name not in self._names
                }
            else:
                start = {} if all(self._names.get(name) in trained for name in names) else self._read(group)
            start = {n: change(n, value) for n, value in start.items()} if change else start
            values = {n: read(self._names[n]) if self._names.get(n) in trained else start[n] for n in names}
            # A run in bf16 computed with the nearest values, and trained its weights for that.
            nearest = computed_in == torch.bfloat16 and any(self._names.get(n) in trained for n in names)
            for key, tensor in self._naming.to_file(group, values).items():
                cast = tensor.to(dtype if dtype and names[0] in self._names else self._outline[key].dtype)
                back_to_bf16 = cast.dtype == self._outline[key].dtype == torch.bfloat16
                if back_to_bf16 and tensor.dtype == torch.float32 and not nearest:
                    # Tied tensors that the files hold twice must round alike.
                    cast = to_bf16_on_average(
                        tensor, self._names.get(names[0], key) if len(group.patterns) == 1 else key
                    )
                if cast.dtype == torch.float16 and cast.isinf().any() and not tensor.isinf().any():
                    raise ModelError(
                        f"{key} has values too large for fp16.\nSet checkpoint.export_dtype=bf16."
                    )
                yield key, cast
        for key in self._naming.unused:
            tensor = self._files.read(key)
            yield key, tensor.to(dtype) if dtype and key in self.unused else tensor

    def _values(self, skip: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        done = set(skip).intersection(self._shapes)
        if self._seed is not None:
            if done < set(self._shapes):
                twin = build_model(self._model.config, trust_remote_code=self.source.trust_remote_code)
                yield from (
                    (name, value) for name, value in random_weights(twin, self._seed) if name not in done
                )
            return
        for group, names in self._groups:
            if any(self._names.get(name, name) not in done for name in names):
                for name, tensor in self._read(group).items():
                    if (name := self._names.get(name, name)) not in done:
                        done.add(name)
                        yield name, tensor

    def _read(self, group: Group) -> dict[str, Tensor]:
        return {
            name: self._grown(name, t) for name, t in self._naming.to_model(group, self._files.read).items()
        }

    def _grown(self, name: str, tensor: Tensor) -> Tensor:
        """A new token starts as the mean of the old ones, which hardly moves the model's predictions."""
        wanted = self._shapes.get(self._names.get(name, ""), tensor.shape)
        if wanted == tensor.shape or (*wanted[:1], *tensor.shape[:1]) != (
            self.vocab_size,
            self._old_vocab_size,
        ):
            return tensor
        mean = tensor.mean(0, keepdim=True, dtype=torch.float32)
        return torch.cat([tensor.float(), mean.expand(self.vocab_size - len(tensor), *tensor.shape[1:])])

    def _checked(self, group: Group) -> list[str]:
        """The names that a group fills, found by converting it there and back on `meta`."""
        key = next(iter(group.patterns))
        try:
            outline = self._naming.to_model(group, self._outline.__getitem__)
        except (RuntimeError, ValueError, KeyError) as error:
            raise self._unfit(
                f"{key} and its like do not make up {group.first_name} ({first_line(error)})"
            ) from None
        for name, tensor in outline.items():
            if name in self._names:
                if tensor.dtype not in _EXACT_TYPES:
                    raise ModelError(
                        f"{self.source.name} is quantized: {key} is {tensor.dtype}.\nUse a dequantized copy."
                    )
                if self._grown(name, tensor).shape != (shape := self._shapes[self._names[name]]):
                    raise self._unfit(
                        f"{name} is {tuple(tensor.shape)} in the files, and {tuple(shape)} by the config"
                    )
        self._naming.to_file(group, outline)
        return list(outline)

    def _check_coverage(self) -> None:
        filled: dict[str, list[tuple[Group, str]]] = {name: [] for name in self._shapes}
        for group, names in self._groups:
            for name in names:
                if name in self._names:
                    filled[self._names[name]].append((group, name))
        for name, places in filled.items():
            if not places:
                raise self._unfit(
                    f"no file holds {name} ({sum(not p for p in filled.values())} parameters lack a value)"
                )
            if len(places) > 1 and self._seed is None:
                first, *others = (self._read(group)[alias] for group, alias in places)
                if not all(torch.equal(first, other) for other in others):
                    raise ModelError(
                        f"{self.source.name} ties {places[0][1]} to {places[1][1]}, and its files hold "
                        "two different "
                        "tensors.\nSet tie_word_embeddings to false in its config.json."
                    )

    def _outline_of_a_new_model(self) -> dict[str, Tensor]:
        """What `save_pretrained` would write."""
        stated = self.source.config.dtype
        dtype = stated if isinstance(stated, torch.dtype) else torch.float32
        state = {
            name: torch.empty(
                tensor.shape, device="meta", dtype=dtype if name in self._names else tensor.dtype
            )
            for name, tensor in self._model.state_dict().items()
            if self._names.get(name, name) == name
        }
        return dict(revert_weight_conversion(self._model, state))

    def _unfit(self, cause: str) -> ModelError:
        return ModelError(
            f"the weights of {self.source.name} do not fit its config: {cause}.\nCopy the model again."
        )
