"""What a graph is valid for: its inputs' kinds, shapes and Python values."""

import enum
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from hp_graph.errors import CaptureError

Dims = Mapping[str, int | Sequence[int]]
PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device)


@dataclass(frozen=True)
class Call:
    """One call's inputs, taken apart."""

    tensors: dict[str, Tensor]  # by path; one that is given twice stands once
    dynamic: dict[str, list[int]]
    facts: dict[str, Hashable]  # all but the dynamic sizes
    _leaves: list[Any]
    _spec: pytree.TreeSpec

    @classmethod
    def of(cls, inputs: Mapping[str, Any], dynamic: bool, chosen: Dims | None) -> "Call":
        found, spec = pytree.tree_flatten_with_path(dict(sorted(inputs.items())))
        call, paths = (
            cls({}, {}, {"the inputs' structure": spec}, [leaf for _, leaf in found], spec),
            dict[int, str](),
        )
        for keys, leaf in found:
            path = ".".join(str(key).strip(".[]'") for key in keys)
            if isinstance(leaf, PLAIN):
                call.facts[path] = repr(leaf)
            elif type(leaf) is not Tensor or (leaf.requires_grad and torch.is_grad_enabled()):
                raise CaptureError(
                    f"the input {path} is a {type(leaf).__name__} that a graph cannot take.\n"
                    "Give plain tensors that need no gradient, numbers and text, in lists and dicts."
                )
            elif paths.setdefault(id(leaf), path) != path:
                call.facts[path] = f"the same as {paths[id(leaf)]}"
            else:
                asked = range(leaf.ndim * dynamic) if chosen is None else _dims(chosen, path, leaf)
                # Operators treat 0 and 1 specially.
                dims = [dim for dim in asked if leaf.shape[dim] > 1]
                shape = tuple("any" if dim in dims else size for dim, size in enumerate(leaf.shape))
                call.tensors[path], call.dynamic[path], call.facts[path] = (
                    leaf,
                    dims,
                    (shape, leaf.dtype, leaf.device),
                )
        for path in (chosen or {}).keys() - call.facts.keys():
            raise ValueError(
                f"dynamic_arg_dims names {path!r}, which is no input.\nThey are {', '.join(call.tensors)}."
            )
        return call

    @property
    def sizes(self) -> list[int]:
        return [self.tensors[path].shape[dim] for path, dims in self.dynamic.items() for dim in dims]

    def with_tensors(self, others: Sequence[Tensor]) -> dict[str, Any]:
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
