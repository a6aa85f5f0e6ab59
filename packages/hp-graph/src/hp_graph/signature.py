"""What a graph is valid for: its inputs' kinds, shapes and Python values."""

import enum
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hp_graph._compat import pytree
from hp_graph.errors import CaptureError

Dims = Mapping[str, int | Sequence[int]]
PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device)


@dataclass(frozen=True)
class FlatInputs:
    """One call's inputs, split into the tensors that a graph takes and the static rest."""

    tensors: dict[str, Tensor]  # These go by path, and one that is given twice appears once.
    dynamic: dict[str, list[int]]
    static: dict[str, Hashable]  # This describes everything but the dynamic sizes.
    _leaves: list[Any]
    _spec: pytree.TreeSpec

    @classmethod
    def of(cls, inputs: Mapping[str, Any], dynamic: bool, chosen: Dims | None) -> "FlatInputs":
        """Flatten `inputs`. The `chosen` dimensions are dynamic, or without them all are if `dynamic`."""
        found, spec = pytree.tree_flatten_with_path(dict(sorted(inputs.items())))
        call = cls({}, {}, {"the inputs' structure": spec}, [leaf for _, leaf in found], spec)
        paths: dict[int, str] = {}
        for keys, leaf in found:
            path = ".".join(str(key).strip(".[]'") for key in keys)
            if isinstance(leaf, PLAIN):
                call.static[path] = repr(leaf)
            elif type(leaf) is not Tensor or (leaf.requires_grad and torch.is_grad_enabled()):
                raise CaptureError(
                    f"the input {path} is a {type(leaf).__name__} that a graph cannot take.\n"
                    "Give plain tensors that need no gradient, numbers and text, in lists and dicts."
                )
            elif paths.setdefault(id(leaf), path) != path:
                call.static[path] = f"the same as {paths[id(leaf)]}"
            else:
                asked = range(leaf.ndim if dynamic else 0) if chosen is None else _dims(chosen, path, leaf)
                # Operators treat 0 and 1 specially.
                dims = [dim for dim in asked if leaf.shape[dim] > 1]
                shape = tuple("any" if dim in dims else size for dim, size in enumerate(leaf.shape))
                call.tensors[path], call.dynamic[path] = leaf, dims
                call.static[path] = shape, leaf.dtype, leaf.device
        for path in (chosen or {}).keys() - call.static.keys():
            raise ValueError(
                f"dynamic_arg_dims names {path!r}, which is no input.\nThey are {', '.join(call.tensors)}."
            )
        return call

    @property
    def sizes(self) -> list[int]:
        """Return the sizes of the dynamic dimensions."""
        return [self.tensors[path].shape[dim] for path, dims in self.dynamic.items() for dim in dims]

    def with_tensors(self, others: Sequence[Tensor]) -> dict[str, Any]:
        """Return the inputs in their own structure, with `others` in place of the tensors."""
        swapped = dict(zip(map(id, self.tensors.values()), others, strict=True))
        inputs: dict[str, Any] = pytree.tree_unflatten(
            [swapped.get(id(x), x) for x in self._leaves], self._spec
        )
        return inputs


def _dims(chosen: Dims, path: str, tensor: Tensor) -> list[int]:
    given = chosen.get(path, ())
    dims = [given] if isinstance(given, int) else list(given)
    if not all(-tensor.ndim <= dim < tensor.ndim for dim in dims):
        raise ValueError(
            f"dynamic_arg_dims gives {path} the dimensions {dims}, and it has {tensor.ndim}.\nCorrect it."
        )
    return sorted({dim % tensor.ndim for dim in dims})
