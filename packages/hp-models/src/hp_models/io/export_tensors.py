"""Converts trained tensors back to the keys, layout and dtypes of the source's files."""

from collections.abc import Callable, Collection, Iterator, Mapping

import torch
from torch import Tensor

from hp_base import seed_of
from hp_models.architecture.build import stays_in_fp32
from hp_models.errors import ModelError
from hp_models.io.dither import dither
from hp_models.io.quantized_files import QuantizedFiles
from hp_models.io.weight_index import WeightIndex

_SPACING = {torch.bfloat16: 1 << 16, torch.float16: 1 << 13}  # in fp32's bits


def in_source_format(
    index: WeightIndex,
    random: Mapping[str, Tensor] | None,
    trained: Collection[str],
    read: Callable[[str], Tensor],
    dtype: torch.dtype | None,
    change: Callable[[str, Tensor], Tensor],
    dithered: Collection[str],
) -> Iterator[tuple[str, Tensor]]:
    """Implement `PretrainedLoader.as_in_source`. `random` has the frozen weights of a run from scratch."""
    canonical = index.canonical
    for group, names in index.groups:
        frozen = [name for name in names if canonical.get(name) not in trained]
        if random is None:
            initial = index.read(group) if frozen else {}
        else:
            initial = {
                n: random[canonical[n]] if n in canonical else index.model.get_buffer(n).cpu() for n in frozen
            }
        values = {name: change(name, initial[name]) for name in frozen}
        values = {name: values[name] if name in frozen else read(canonical[name]) for name in names}
        # Dithered weights round to those that the run computed with.
        to_nearest = bool(moved := [name for name in names if canonical.get(name) in dithered])
        # A decoded weight that no adapter changes has no small update to keep.
        decoded = isinstance(files := index.files, QuantizedFiles) and any(map(files.format, group.patterns))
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
            if rounds_back and cast.dtype in _SPACING and not to_nearest:
                # Tied tensors that the files hold twice must round alike.
                seed_name = canonical.get(names[0], key) if len(group.patterns) == 1 else key
                cast = stochastic_round(tensor, cast.dtype, seed_name)
            if cast.dtype == torch.float16 and cast.isinf().any() and not tensor.isinf().any():
                raise ModelError(f"{key} has values too large for fp16.\nSet checkpoint.export_dtype=bf16.")
            yield key, cast
    unused_weights = set(index.unused_weights)
    for key in index.conversion.unused:
        tensor = index.files.read(key)
        yield key, tensor.to(dtype) if dtype and key in unused_weights else tensor


def stochastic_round(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Round fp32 to bf16 or fp16 without bias, seeded by `name`. A value that fits stays as it is.

    Rounding to the nearest value would undo every update of less than half of the type's spacing.
    """
    generator, spacing = torch.Generator().manual_seed(seed_of(0, name)), _SPACING[dtype]
    noise = torch.randint(spacing, tensor.shape, dtype=torch.int32, generator=generator).to(tensor.device)
    return noise.add_(tensor.view(torch.int32)).bitwise_and_(-spacing).view(torch.float32).to(dtype)
