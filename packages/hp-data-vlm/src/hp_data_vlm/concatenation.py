"""Concatenates the tensors of several images, videos or samples into one set of model arguments."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


def concatenate_inputs(parts: Sequence[Mapping[str, Tensor]], *, one_sample: bool) -> dict[str, Tensor]:
    """Concatenate the parts key by key.

    Most families list media along dimension 0. SmolVLM has [samples, tiles, ...], so the media of
    `one_sample` go along dimension 1.
    """
    tiled = any("pixel_attention_mask" in part and "spatial_shapes" not in part for part in parts)
    keys = dict.fromkeys(key for part in parts for key in part)
    return {
        key: padded_cat([part[key] for part in parts if key in part], int(tiled and one_sample))
        for key in keys
    }


def padded_cat(tensors: Sequence[Tensor], dim: int, value: float = 0) -> Tensor:
    """Concatenate along `dim`, after padding every other dimension to the largest size."""
    most = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    padded = []
    for tensor in tensors:
        missing = [0 if d == dim else most[d] - size for d, size in enumerate(tensor.shape)]
        padded.append(
            torch.nn.functional.pad(tensor, [n for count in missing[::-1] for n in (0, count)], value=value)
        )
    return torch.cat(padded, dim)
