"""Modules that hold a weight packed, as the frozen parameter `NAME_packed`, in place of `NAME`."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from hp_kernels import WeightFormat, dequantize

PACKED_SUFFIX = "_packed"


def hold_packed(module: Any, key: str, stored: WeightFormat) -> None:
    """Replace the parameter `key` with bytes on `meta`. Code that still reads it gets the decoded weight."""
    module.hp_formats = formats_of(module) | {key: stored}
    module.hp_decoded_dtype = getattr(module, key).dtype
    delattr(module, key)
    empty = torch.empty(stored.nbytes, dtype=torch.uint8, device="meta")
    module.register_parameter(key + PACKED_SUFFIX, nn.Parameter(empty, requires_grad=False))
    module.__class__ = _decoding_class(module.__class__, key)


def formats_of(module: nn.Module) -> dict[str, WeightFormat]:
    """Return the format of each weight that the module itself holds packed."""
    formats: dict[str, WeightFormat] = vars(module).get("hp_formats", {})
    return formats


def packed_weight(module: nn.Module, key: str) -> Tensor:
    """Return the bytes of one of those weights."""
    packed: Tensor = getattr(module, key + PACKED_SUFFIX)
    return packed


class _Decoded:
    """An attribute that decodes a weight each time. Unlike a property, an instance's own value hides it."""

    def __init__(self, key: str) -> None:
        self._key = key

    def __get__(self, module: Any, _: type | None = None) -> Any:
        if module is None:
            return self
        stored = module.hp_formats[self._key]
        return dequantize(packed_weight(module, self._key), stored, module.hp_decoded_dtype)


@cache
def _decoding_class(base: type[nn.Module], key: str) -> type[nn.Module]:
    """Return a subclass, as torch's parametrizations do, so that the model's own class stays as it is."""
    return type(base.__name__, (base,), {key: _Decoded(key)})
