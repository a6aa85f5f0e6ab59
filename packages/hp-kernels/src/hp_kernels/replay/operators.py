"""Calls operators.cpp, whose enums and struct this mirrors: torch's small operators, on any strides."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from hp_kernels.self_check import CPU_KERNELS_OFF, SelfCheck, require_built
from hp_mesh import Kernels

KERNELS = Kernels(Path(__file__).with_suffix(".cpp"))
FLOATS = (torch.float32, torch.bfloat16)
TYPES = (*FLOATS, torch.int64, torch.int32, torch.bool)
ON_WHOLE_NUMBERS = ("copy", "add", "mul", "floor_divide")
_FUNCTIONS = (
    *ON_WHOLE_NUMBERS,
    *(
        "div",
        "clamp",
        "exp",
        "sigmoid",
        "silu",
        "tanh",
        "gelu_tanh",
        "rsqrt",
        "sqrt",
        "softplus",
        "cos",
        "sin",
    ),
    *("sum", "amax"),
)


def apply(function: str, out: Tensor, a: Tensor | float, b: Tensor | float = 0, factor: float = 1) -> Tensor:
    """Write a function of `a` and `b`, which broadcast, to `out`.

    `add` multiplies `b` by `factor`, and `clamp` keeps `a` between `b` and `factor`.
    """
    given = [one.expand(out.shape) if isinstance(one, Tensor) else None for one in (a, b)]
    numbers = [0.0 if isinstance(one, Tensor) else float(one) for one in (a, b)]
    if out.numel():
        KERNELS("apply", _walk(function, [out, *given]), out, *given, *numbers, float(factor))
    return out


def reduce(
    function: str, out: Tensor, a: Tensor, dim: int, factor: float = 1, b: Tensor | None = None
) -> Tensor:
    """Write `factor` times the `sum` or `amax` of `a`, or of `a * b`, along `dim` to `out`."""
    b = None if b is None else b.expand(a.shape)
    walk = _walk(function, [out, a.select(dim, 0), None if b is None else b.select(dim, 0)])
    steps = a.stride(dim), 0 if b is None else b.stride(dim)
    KERNELS("reduce", walk, out, a, b, a.shape[dim], *steps, float(factor))
    return out


def move_rows(out: Tensor, source: Tensor, index: Tensor, *, scatters: bool = False) -> None:
    """Do `out = source[index]`, or `out[index] = source`. All are contiguous, and `index` is int64."""
    table = out if scatters else source
    size = table.shape[1:].numel() * table.itemsize
    KERNELS("move_rows", out, source, index, index.numel(), len(table), size, scatters)


def _walk(function: str, tensors: Sequence[Tensor | None]) -> tuple[int, ...]:
    """Describe the loops over tensors of one shape, innermost first, with as few as their strides allow."""
    out = tensors[0]
    assert out is not None
    strides = [(0,) * out.ndim if one is None else one.stride() for one in tensors]
    loops: list[list[int]] = []
    for size, *steps in sorted(zip(out.shape, *strides, strict=True), key=lambda loop: loop[1]):
        if loops and steps == [loops[-1][0] * step for step in loops[-1][1:]]:
            loops[-1][0] *= size
        elif size > 1:
            loops.append([size, *steps])
    # A short loop would leave most of each vector empty.
    if loops and loops[0][0] < 8:
        loops.insert(0, loops.pop(max(range(len(loops)), key=lambda at: loops[at][0])))
    types = [0 if one is None else TYPES.index(one.dtype) for one in tensors]
    head = _FUNCTIONS.index(function), torch.get_num_threads(), *types, max(len(loops), 1)
    return *head, *(number for loop in loops or [[1, 0, 0, 0]] for number in loop)


CHECK = SelfCheck(CPU_KERNELS_OFF, lambda: require_built(KERNELS))
