"""Says each of torch's common operators in hp's kernels, given the result that torch has allocated.

A rule takes that result and the operator's own arguments. It raises `_Unsuited`, before its first kernel,
for a case that it leaves to torch.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hp_kernels.cpu import few_rows
from hp_kernels.quantized.formats import FORMATS, FourBit
from hp_kernels.replay.operators import FLOATS, KERNELS, ON_WHOLE_NUMBERS, TYPES, apply, move_rows, reduce

New = Callable[[Sequence[int], torch.dtype], Tensor]  # It allocates a temporary of the step.
_EXACT = 2**53  # A number reaches a kernel as a double.


class _Unsuited(Exception):
    pass


def lower(operator: Any, new: New, result: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Call the kernels that do what this call of an operator did, or return False if there are none."""
    name = operator.overloadpacket.__name__
    name = name if operator.namespace == "aten" else f"{operator.namespace}::{name}"
    if not (rule := _RULES.get(name) or _RULES.get(name.removesuffix("_"))) or "out" in kwargs:
        return False
    try:
        rule(new, result, *args, **kwargs)
    except _Unsuited:
        return False
    return True


def _require(holds: object) -> None:
    if not holds:
        raise _Unsuited


def _require_types(function: str, out: Tensor, *operands: object) -> None:
    _require(out.dtype in TYPES)
    is_whole = out.dtype not in FLOATS
    _require(not is_whole or function in ON_WHOLE_NUMBERS)
    for one in operands:
        if isinstance(one, Tensor):
            _require(one.dtype in TYPES and not (is_whole and one.dtype in FLOATS))
        else:
            _require(isinstance(one, int) and abs(one) < _EXACT if is_whole else isinstance(one, int | float))


def _pointwise(function: str, _: New, out: Tensor, a: Any, b: Any = 0, alpha: float = 1, **rest: Any) -> None:
    _require(not any(rest.values()))
    _require_types(function, out, a, b, alpha)
    apply(function, out, a, b, alpha)


def _copy(new: New, out: Tensor, source: Any, *_: Any, **__: Any) -> None:
    # A cache copies a state that a kernel has updated in place onto itself.
    if not (isinstance(source, Tensor) and source.dtype == out.dtype and source.is_set_to(out)):
        _pointwise("copy", new, out, source)


def _contiguous(new: New, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if tensor.is_contiguous() and dtype in (None, tensor.dtype):
        return tensor
    return apply("copy", new(tensor.shape, dtype or tensor.dtype), tensor)


def _floor_divide(new: New, out: Tensor, a: Tensor, b: Any) -> None:
    _require(isinstance(b, int) and b > 0 and out.dtype not in FLOATS)
    _pointwise("floor_divide", new, out, a, b)


def _pow(new: New, out: Tensor, a: Any, exponent: Any) -> None:
    _require(isinstance(a, Tensor) and not isinstance(exponent, Tensor) and exponent in (2, 0.5, -0.5))
    _pointwise({2: "mul", 0.5: "sqrt", -0.5: "rsqrt"}[exponent], new, out, a, a)


def _clamp(new: New, out: Tensor, a: Tensor, min: Any = None, max: Any = None) -> None:
    _require(not isinstance(max, Tensor))
    _pointwise("clamp", new, out, a, -math.inf if min is None else min, math.inf if max is None else max)


def _gelu(new: New, out: Tensor, a: Tensor, approximate: str = "none") -> None:
    _require(approximate == "tanh")
    _pointwise("gelu_tanh", new, out, a)


def _softplus(new: New, out: Tensor, a: Tensor, beta: float = 1, threshold: float = 20) -> None:
    _require((beta, threshold) == (1, 20))
    _pointwise("softplus", new, out, a)


def _arange(_: New, out: Tensor, *__: Any, **___: Any) -> None:
    _require(out.dtype in TYPES)
    apply("copy", out, out.clone())


def _cat(_: New, out: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> None:
    _require_types("copy", out, *tensors)
    given = [one for one in tensors if one.numel()]
    _require(given)
    for part, one in zip(out.split([one.shape[dim] for one in given], dim), given, strict=True):
        apply("copy", part, one)


def _sum(
    is_mean: bool, _: New, out: Tensor, a: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> None:
    _require(dim and len(dim) == 1 and a.ndim and a.numel() and out.dtype in FLOATS)
    _require(a.dtype == out.dtype or (a.dtype, out.dtype) == (torch.bfloat16, torch.float32))
    reduce("sum", out.squeeze(dim[0]) if keepdim else out, a, dim[0], 1 / a.shape[dim[0]] if is_mean else 1)


def _softmax(new: New, out: Tensor, a: Tensor, dim: int, _: bool) -> None:
    _require(a.dtype in FLOATS and a.ndim and a.numel())
    each, powers = new(a.select(dim, 0).shape, torch.float32), new(a.shape, torch.float32)
    apply("exp", powers, apply("add", powers, a, reduce("amax", each, a, dim).unsqueeze(dim), -1))
    apply("div", out, powers, reduce("sum", each, powers, dim).unsqueeze(dim))


def _layer_norm(
    new: New, results: Sequence[Tensor], a: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> None:
    _require(a.dtype in FLOATS and len(shape) == 1 and a.numel())
    out, kept_mean, kept_scale = results
    mean, scale = new(kept_mean.shape, torch.float32), new(kept_mean.shape, torch.float32)
    reduce("sum", mean[..., 0], a, -1, 1 / shape[0])
    x = apply("add", new(a.shape, torch.float32), a, mean, -1)
    reduce("sum", scale[..., 0], x, -1, 1 / shape[0], x)
    apply("mul", x, x, apply("rsqrt", scale, apply("add", scale, scale, eps)))
    apply("add", out, apply("mul", x, x, 1 if weight is None else weight), 0 if bias is None else bias)
    apply("copy", kept_mean, mean)
    apply("copy", kept_scale, scale)


def _convolution(new: New, out: Tensor, x: Tensor, weight: Tensor, bias: Any, *options: Any) -> None:
    """Convolve each channel by itself, as stateful layers do over their last few tokens."""
    stride, padding, dilation, transposed, _, groups = options
    _require(x.ndim == 3 and x.dtype in FLOATS and groups == x.shape[1] == len(weight) and not transposed)
    _require([*stride, *padding, *dilation] == [1, 0, 1])
    sums = out if bias is None else new(out.shape, torch.float32)
    reduce("sum", sums, x.unfold(2, weight.shape[2], 1), 3, b=weight)
    if bias is not None:
        apply("add", out, sums, bias[:, None])


def _addmm(new: New, out: Tensor, start: Tensor | None, a: Tensor, b: Tensor, **factors: float) -> None:
    _require(few_rows.takes(a, b) and set(factors.values()) <= {1} and out.is_contiguous())
    _require(start is None or (start.is_contiguous() and start.shape in (out.shape, out.shape[1:])))
    few_rows.multiply(out, start, _contiguous(new, a), b)


def _bmm(_: New, out: Tensor, a: Tensor, b: Tensor) -> None:
    """Multiply where each number is used once, so that no matmul would be faster."""
    _require(a.dtype in FLOATS and a.numel() and b.numel() and 1 in (*a.shape[1:], b.shape[2]))
    reduce("sum", out, a[..., None].expand(*a.shape, b.shape[2]), 2, b=b[:, None])


def _grouped_mm(
    new: New, out: Tensor, a: Tensor, b: Tensor, offs: Any = None, *rest: Any, **more: Any
) -> None:
    _require((a.ndim, b.ndim) == (2, 3) and all(one is None for one in (*rest, *more.values())))
    _require(few_rows.takes(a, b) and offs.dtype == torch.int32 and out.is_contiguous())
    few_rows.multiply_groups(out, _contiguous(new, a), b, _contiguous(new, offs))


def _quantized_matmul(new: New, out: Tensor, x: Tensor, packed: Tensor, key: str, transposed: bool) -> None:
    stored = FORMATS[key]
    if not (transposed and isinstance(stored, FourBit) and few_rows.takes_packed(x, stored)):
        raise _Unsuited
    few_rows.multiply_packed(out, _contiguous(new, x), packed, stored)


def _rows(new: New, out: Tensor, source: Tensor, indices: Sequence[Any], *, scatters: bool = False) -> None:
    _require(len(indices) == 1 and indices[0].dtype in (torch.int64, torch.int32))
    _require(out.is_contiguous() and source.is_contiguous() and out.dtype == source.dtype)
    move_rows(out, source, _contiguous(new, indices[0], torch.int64), scatters=scatters)


def _index_select(new: New, out: Tensor, source: Tensor, dim: int, index: Tensor) -> None:
    _require(dim == 0 and source.ndim)
    _rows(new, out, source, [index])


def _index_put(
    new: New, out: Tensor, table: Tensor, indices: Any, values: Tensor, adds: bool = False
) -> None:
    _require(out is table and not adds and indices[0] is not None)
    _require(values.shape == (*indices[0].shape, *out.shape[1:]))
    _rows(new, out, values, indices, scatters=True)


def _order(new: New, results: Sequence[Tensor], a: Tensor, dim: int, descending: bool) -> None:
    values, places = results
    _require(a.numel() and a.ndim and dim % a.ndim == a.ndim - 1 and a.dtype in TYPES)
    _require(values.is_contiguous() and places.is_contiguous())
    sizes = a.shape[:-1].numel(), a.shape[-1], values.shape[-1]
    KERNELS(
        "order", _contiguous(new, a), TYPES.index(a.dtype), places, values, *sizes, descending, a.itemsize
    )


def _topk(new: New, results: Any, a: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any) -> None:
    _order(new, results, a, dim, largest)


def _sort(new: New, results: Any, a: Tensor, dim: int = -1, descending: bool = False, **_: Any) -> None:
    _order(new, results, a, dim, descending)


def _histc(new: New, out: Tensor, a: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> None:
    _require(a.dtype == torch.float32 and low < high)
    KERNELS("histogram", _contiguous(new, a), out, a.numel(), bins, float(low), float(high))


def _cumsum(new: New, out: Tensor, a: Tensor, _: int, dtype: Any = None) -> None:
    _require(a.ndim == 1 and a.dtype in TYPES and out.dtype in (torch.int64, torch.int32))
    KERNELS("running_sum", _contiguous(new, a), TYPES.index(a.dtype), out, TYPES.index(out.dtype), len(a))


def _filled(number: float | None, at: int = 0) -> Callable[..., None]:
    return lambda new, out, *args, **_: _copy(new, out, args[at] if number is None else number)


_RULES: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("empty", "empty_like", "new_empty", "_unsafe_view"), lambda *_, **__: None),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), _filled(0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), _filled(1)),
    **dict.fromkeys(("full", "full_like", "fill"), _filled(None, 1)),
    **dict.fromkeys(("clone", "_to_copy"), _copy),
    **{
        name: partial(_pointwise, name)
        for name in ("add", "mul", "div", "exp", "sigmoid", "silu", "tanh", "rsqrt", "sqrt", "cos", "sin")
    },
    "copy": lambda new, out, _, source, *__: _copy(new, out, source),
    "sub": lambda new, out, a, b, alpha=1: _pointwise("add", new, out, a, b, -alpha),
    "neg": lambda new, out, a: _pointwise("mul", new, out, a, -1),
    "reciprocal": lambda new, out, a: _pointwise("div", new, out, 1, a),
    "relu": lambda new, out, a: _clamp(new, out, a, 0),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "floor_divide": _floor_divide,
    "pow": _pow,
    "gelu": _gelu,
    "softplus": _softplus,
    "arange": _arange,
    "cat": _cat,
    "sum": partial(_sum, False),
    "mean": partial(_sum, True),
    "_softmax": _softmax,
    "native_layer_norm": _layer_norm,
    "convolution": _convolution,
    "mm": lambda new, out, a, b: _addmm(new, out, None, a, b),
    "addmm": _addmm,
    "bmm": _bmm,
    "_grouped_mm": _grouped_mm,
    "hp::quantized_matmul": _quantized_matmul,
    "embedding": lambda new, out, weight, ids, *_: _rows(new, out, weight, [ids]),
    "index": _rows,
    "index_select": _index_select,
    "index_put": _index_put,
    "topk": _topk,
    "sort": _sort,
    "histc": _histc,
    "cumsum": _cumsum,
}
