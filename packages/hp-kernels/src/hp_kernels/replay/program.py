"""A recorded step as a table of kernels and addresses, which operators.cpp runs from top to bottom."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hp_kernels._compat import tree_leaves, tree_map_only
from hp_kernels.replay.operators import KERNELS
from hp_kernels.replay.recorder import KernelCall, Place, Recording, TorchCall

# A row of the table has a kernel's two addresses, its whole numbers and addresses, and its doubles.
_WHOLE, _DOUBLES, _ALIGNMENT = 12, 3, 64


class _Arena:
    """The temporaries' memory, which programs share, since only one runs at a time."""

    def __init__(self) -> None:
        self.memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    def of(self, size: int) -> Tensor:
        if len(self.memory) < size:
            self.memory = self.memory.new_empty(size)
        return self.memory


class Program:
    """
    Attributes:
        in_torch: The operators that no kernel of hp's takes, and that Python calls between the kernels.
    """

    def __init__(
        self, step: Callable[[], Sequence[Tensor]], variables: Sequence[Tensor], beside: "Program | None"
    ) -> None:
        recording = Recording(step, variables)
        self._calls, self._constants, self._result_places = (
            recording.calls,
            recording.constants,
            recording.results,
        )
        self.in_torch = [str(call.operator) for call in self._calls if isinstance(call, TorchCall)]
        self._offsets, self._size = _plan_memory(recording)
        self._arena: _Arena = beside._arena if beside else _Arena()
        self._layouts, self._threads = _layouts(variables), torch.get_num_threads()
        self._arrays: list[np.ndarray] = []
        kernels = [call for call in self._calls if isinstance(call, KernelCall)]
        rows = np.array([self._row(call) for call in kernels], np.int64)
        # Each entry is its second number plus the address of the memory that its first names.
        self._memories, self._added = rows.reshape(-1, 2 + _WHOLE + _DOUBLES, 2).transpose(2, 0, 1)
        self.unbind()
        self.bind(variables)

    def __call__(self) -> Sequence[Tensor]:
        if self._memory is not self._arena.of(self._size):
            self.bind(self._variables)
        for part in self._parts:
            if part():
                raise IndexError("an index is out of range in a replayed step")
        return self._results

    def bind(self, variables: Sequence[Tensor]) -> bool:
        if (_layouts(variables), torch.get_num_threads()) != (self._layouts, self._threads):
            return False
        self._variables, self._memory = variables, self._arena.of(self._size)
        bases = np.array([0, *(one.data_ptr() for one in (self._memory, *variables))], np.int64)
        table = torch.from_numpy(np.ascontiguousarray(bases[self._memories] + self._added))
        self._parts, done = list[Callable[[], object]](), 0
        for kind, calls in groupby(self._calls, type):
            if kind is KernelCall:
                count = len(list(calls))
                self._parts.append(partial(KERNELS, "run", table[done : done + count], count, self._threads))
                done += count
            else:
                self._parts += [self._bound(call) for call in calls if isinstance(call, TorchCall)]
        self._results = [self._tensor(place) for place in self._result_places]
        return True

    def unbind(self) -> None:
        self._variables, self._parts, self._results = (), [], []
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._arena.memory = self._memory.clone()

    def _row(self, call: KernelCall) -> list[tuple[int, int]]:
        whole = [self._entry(one) for one in call.arguments if not isinstance(one, float)]
        doubles = [(0, int(np.float64(x).view(np.int64))) for x in call.arguments if isinstance(x, float)]
        if len(whole) > _WHOLE or len(doubles) > _DOUBLES:
            raise NotImplementedError("a kernel has too many arguments")
        whole += [(0, 0)] * (_WHOLE - len(whole))
        return [
            (0, call.address),
            (0, call.lead_team),
            *whole,
            *doubles,
            *[(0, 0)] * (_DOUBLES - len(doubles)),
        ]

    def _entry(self, argument: Place | tuple[int, ...] | int | None) -> tuple[int, int]:
        if isinstance(argument, tuple):
            self._arrays.append(np.array(argument, np.int64))
            return 0, self._arrays[-1].ctypes.data
        if not isinstance(argument, Place):
            return 0, argument or 0
        if argument.kind == "constant":
            return 0, self._constants[argument.number].data_ptr()
        if argument.kind == "variable":
            return 2 + argument.number, argument.offset
        return 1, self._offsets[argument.number] + argument.offset

    def _tensor(self, place: Place) -> Tensor:
        if place.kind == "constant":
            return self._constants[place.number]
        memory, offset = self._entry(place)
        base = (self._memory, *self._variables)[memory - 1]
        start = (int(base.storage_offset()) * base.itemsize + offset) // place.dtype.itemsize
        empty = torch.empty(0, dtype=place.dtype, device="cpu")
        return empty.set_(base.untyped_storage(), start, place.shape, place.strides)

    def _bound(self, call: TorchCall) -> Callable[[], None]:
        (args, kwargs), results = tree_map_only(Place, self._tensor, (call.arguments, call.results))
        return partial(_call_torch, partial(call.operator, *args, **kwargs), results)


def _call_torch(operator: Callable[[], Any], results: Sequence[Tensor | None]) -> None:
    found = operator()
    tensors = [found] if isinstance(found, Tensor) else [x for x in found or () if isinstance(x, Tensor)]
    for result, tensor in zip(results, tensors, strict=True):
        if result is not None:
            result.copy_(tensor)


def _layouts(variables: Sequence[Tensor]) -> list[object]:
    """Return what other variables must share with these. Tied ones are told by their first's number."""
    firsts: dict[int, int] = {}
    return [
        (one.dtype, one.shape, one.stride(), firsts.setdefault(one.data_ptr(), at) if one.numel() else at)
        for at, one in enumerate(variables)
    ]


def _plan_memory(recording: Recording) -> tuple[dict[int, int], int]:
    """Return each temporary's offset, and the bytes of all. One takes the place of the last that died."""
    uses = [
        {one.number for one in tree_leaves(call) if isinstance(one, Place) and one.kind == "temporary"}
        for call in (*recording.calls, recording.results)
    ]
    last_use = {number: at for at, numbers in enumerate(uses) for number in numbers}
    sizes = [size + -size % _ALIGNMENT for size in recording.sizes]
    offsets, free, end = dict[int, int](), defaultdict[int, list[int]](list), 0
    for at, numbers in enumerate(uses):
        for number in (one for one in numbers if one not in offsets):
            if free[sizes[number]]:
                offsets[number] = free[sizes[number]].pop()
            else:
                offsets[number], end = end, end + sizes[number]
        for number in numbers:
            if last_use[number] == at:
                free[sizes[number]].append(offsets[number])
    return offsets, end
