"""Runs a step on a CPU, and notes each kernel that it calls with the places of its tensors."""

import bisect
import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hp_kernels._compat import TorchDispatchMode, is_in_torch_dispatch_mode, tree_leaves, tree_map_only
from hp_kernels.replay.lowering import lower
from hp_mesh import Kernels

aten = torch.ops.aten
_HOST_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.data_ptr}
_UNREPEATABLE = (torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded)


class Place:
    """A tensor, by the memory that it views: a variable's, a constant's, or a temporary of the step."""

    def __init__(
        self, kind: Literal["variable", "constant", "temporary"], number: int, offset: int, like: Tensor
    ) -> None:
        self.kind, self.number, self.offset = kind, number, offset  # the last in bytes
        self.dtype, self.shape, self.strides = like.dtype, like.shape, like.stride()


class KernelCall(NamedTuple):
    address: int
    lead_team: int  # the address of that function in the kernel's library
    arguments: list[Any]


class TorchCall(NamedTuple):
    """An operator that no kernel of hp's takes. `results` has None for each that is an argument's memory."""

    operator: Any
    arguments: Any  # the positional ones and the keywords
    results: list[Place | None]


class Recording:
    """
    Attributes:
        sizes: The bytes of each temporary.
        constants: The other tensors that the step uses. They may change in place.
    """

    def __init__(self, step: Callable[[], Sequence[Tensor]], variables: Sequence[Tensor]) -> None:
        if is_in_torch_dispatch_mode():
            raise NotImplementedError("another dispatch mode is watching")
        self.calls, self.sizes = list[KernelCall | TorchCall](), list[int]()
        self.constants: list[Tensor] = []
        self._temporaries = weakref.WeakKeyDictionary[Any, int]()
        self._variables = sorted((one.data_ptr(), at, _extent(one)) for at, one in enumerate(variables))
        self._inside = False
        # In inference mode, composite operators would come whole.
        with torch.inference_mode(False), torch.no_grad():
            with _NoHostReads(self), _Operators(self), Kernels.redirected(self._run_kernel):
                results = step()
            self.results = [self._place(one) for one in results]

    def _place(self, tensor: Tensor) -> Place:
        if not tensor.is_cpu:
            raise NotImplementedError(f"a tensor is on {tensor.device}")
        if (number := self._temporaries.get(tensor.untyped_storage())) is not None:
            return Place("temporary", number, int(tensor.storage_offset()) * tensor.itemsize, tensor)
        address = tensor.data_ptr()
        if at := bisect.bisect(self._variables, (address + 1,)):
            start, number, extent = self._variables[at - 1]
            if address < start + extent:
                return Place("variable", number, address - start, tensor)
        self.constants.append(tensor)
        return Place("constant", len(self.constants) - 1, 0, tensor)

    def _temporary(self, tensor: Tensor) -> Tensor:
        self._temporaries[tensor.untyped_storage()] = len(self.sizes)
        self.sizes.append(tensor.untyped_storage().nbytes())
        return tensor

    def _new(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._temporary(torch.empty(shape, dtype=dtype, device="cpu"))

    @contextmanager
    def _own_work(self, recorder: Any = None) -> Iterator[None]:
        before, self._inside = self._inside, True
        try:
            with Kernels.redirected(recorder):
                yield
        finally:
            self._inside = before

    def _note_kernel(self, kernels: Kernels, name: str, arguments: tuple[Any, ...]) -> int:
        address, lead_team = (
            ctypes.cast(kernels.function(one), ctypes.c_void_p).value for one in (name, "lead_team")
        )
        assert address and lead_team
        places = [self._place(one) if isinstance(one, Tensor) else one for one in arguments]
        self.calls.append(KernelCall(address, lead_team, places))
        return 0

    def _run_kernel(self, kernels: Kernels, name: str, arguments: tuple[Any, ...]) -> int:
        with self._own_work():
            self._note_kernel(kernels, name, arguments)
            return kernels(name, *arguments)

    def run_operator(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if operator is aten.lift_fresh.default:  # The step may change it, and each replay must start anew.
            operator = aten.clone.default
        if operator.is_view:
            return operator(*args, **kwargs)
        given = [one for one in tree_leaves((args, kwargs)) if isinstance(one, Tensor)]
        _require_static(operator, given)
        with self._own_work():
            result = operator(*args, **kwargs)
        if torch.Tag.inplace_view in operator.tags:
            return result
        old = {one.untyped_storage() for one in given}
        found = [one for one in tree_leaves(result) if isinstance(one, Tensor)]
        new = [None if one.untyped_storage() in old else self._temporary(one) for one in found]
        with self._own_work(self._note_kernel):
            if not lower(operator, self._new, result, args, kwargs):
                places = [None if one is None else self._place(one) for one in new]
                arguments = tree_map_only(Tensor, self._place, (args, kwargs))
                self.calls.append(TorchCall(operator, arguments, places))
        return result

    def refuse_read(self, name: str) -> None:
        if not self._inside:
            raise NotImplementedError(f"it reads a tensor on the host, by {name}")


def _require_static(operator: Any, given: Sequence[Tensor]) -> None:
    if operator.overloadpacket is aten.index:
        varies = any(one.dtype == torch.bool for one in given[1:])
    else:
        varies = any(tag in operator.tags for tag in (torch.Tag.dynamic_output_shape, *_UNREPEATABLE))
    if varies:
        raise NotImplementedError(f"it reads a tensor on the host, or draws numbers, by {operator}")


def _extent(tensor: Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


class _Operators(TorchDispatchMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recording = recording

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recording.run_operator(func, args, kwargs or {})


class _NoHostReads(TorchFunctionMode):
    """These reads of a CPU's tensor call no operator."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HOST_READS:
            self._recording.refuse_read(func.__name__)
        return func(*args, **kwargs or {})
