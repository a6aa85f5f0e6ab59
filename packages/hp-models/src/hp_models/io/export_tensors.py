"""Converts trained tensors back to the keys, layout and dtypes of the source's files."""

from collections.abc import Callable, Collection, Iterator, Mapping

import torch
from torch import Tensor

from hp_models.architecture.build import stays_in_fp32
from hp_models.architecture.random_init import seed_of
from hp_models.errors import ModelError
from hp_models.io.quantized_files import QuantizedFiles
from hp_models.io.weight_index import WeightIndex

_BF16_STEP = 1 << 16  # bf16 is the upper half of fp32.


def in_source_format(
    index: WeightIndex,
    random: Mapping[str, Tensor] | None,
    trained: Collection[str],
    read: Callable[[str], Tensor],
    dtype: torch.dtype | None,
    change: Callable[[str, Tensor], Tensor],
    computed_in: torch.dtype,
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
        # A run in bf16 computed with the nearest bf16 values, and trained its weights for those.
        in_fp32 = stays_in_fp32(index.model, names[0])
        to_nearest = computed_in == torch.bfloat16 and len(frozen) < len(names) and not in_fp32
        # A decoded weight that no adapter changes has no small update to keep.
        decoded = isinstance(files := index.files, QuantizedFiles) and any(map(files.format, group.patterns))
        to_nearest |= decoded and all(values[name] is initial.get(name) for name in names)
        asked = torch.float32 if dtype and in_fp32 else dtype
        for key, tensor in index.conversion.to_file(group, values).items():
            source_dtype = index.meta_tensors[key].dtype
            cast = tensor.to(asked if asked and names[0] in canonical else source_dtype)
            back_to_bf16 = tensor.dtype == torch.float32 and cast.dtype == source_dtype == torch.bfloat16
            if back_to_bf16 and not to_nearest:
                # Tied tensors that the files hold twice must round alike.
                seed_name = canonical.get(names[0], key) if len(group.patterns) == 1 else key
                cast = stochastic_round_to_bf16(tensor, seed_name)
            if cast.dtype == torch.float16 and cast.isinf().any() and not tensor.isinf().any():
                raise ModelError(f"{key} has values too large for fp16.\nSet checkpoint.export_dtype=bf16.")
            yield key, cast
    unused_weights = set(index.unused_weights)
    for key in index.conversion.unused:
        tensor = index.files.read(key)
        yield key, tensor.to(dtype) if dtype and key in unused_weights else tensor


def stochastic_round_to_bf16(tensor: Tensor, name: str) -> Tensor:
    """Round fp32 to bf16 without bias, seeded by `name`. A value that bf16 can hold stays as it is.

    Rounding to the nearest value would undo every update of less than half of bf16's spacing.
    """
    generator = torch.Generator().manual_seed(seed_of(0, name))
    noise = torch.randint(_BF16_STEP, tensor.shape, dtype=torch.int32, generator=generator).to(tensor.device)
    return noise.add_(tensor.view(torch.int32)).bitwise_and_(-_BF16_STEP).view(torch.float32).bfloat16()
