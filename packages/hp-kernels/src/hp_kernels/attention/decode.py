"""Attention for a step of generation on a CPU by decode.cpp, whose structs `_attend` mirrors."""

from array import array
from pathlib import Path

import torch
from torch import Tensor

from hp_kernels.self_check import CPU_KERNELS_OFF, SelfCheck, random_tensors, require_built, require_close
from hp_mesh import Kernels

KERNELS = Kernels(Path(__file__).with_suffix(".cpp"))
_WIDEST, _LANES = 512, 16


def decode_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor | None:
    """Return attention outside autograd, or None where the kernel does not apply.

    `query` is [rows, heads, queries, width], with the queries that share each head of `key` and `value`
    [rows, heads, keys, width]. `bias` [rows, 1, 1, keys] is added to the scores, and hides a key by -inf.
    """
    # The C++ code trusts every address and size.
    for one in (query, key, value, bias):
        if type(one) is not Tensor or not one.is_cpu or one.dtype != query.dtype:
            return None
        if one.ndim != 4 or one.stride(3) != 1:
            return None
    rows, heads, keys, width = key.shape
    supported = (
        query.dtype in (torch.float32, torch.bfloat16)
        and query.shape == (rows, heads, query.shape[2], width)
        and value.shape[:3] == (rows, heads, keys)
        and bias.shape == (rows, 1, 1, keys)
        and max(width, value.shape[3]) <= _WIDEST
    )
    return _attend(query, key, value, bias, scale) if supported and CHECK.passes() else None


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
    shape, keys, call = query.shape[:3], key.shape[2], array("q")
    out = query.new_empty(*shape, value.shape[3])
    scores = query.new_empty(*shape, keys + -keys % _LANES, dtype=torch.float32)
    for one in (query, key, value, out, bias):
        call.extend((one.data_ptr(), *one.stride()[:3], one.shape[3]))
    call.extend((scores.data_ptr(), *shape, keys, scores.shape[3]))
    call.extend((query.dtype == torch.bfloat16, torch.get_num_threads()))
    KERNELS("decode", call.buffer_info()[0], float(scale))
    return out


def _trial() -> None:
    require_built(KERNELS)
    shapes = (2, 2, 7, 22), (2, 2, 37, 22), (2, 2, 37, 18), (2, 1, 1, 37)
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 5e-3)):
        query, key, value, bias = random_tensors(shapes, torch.device("cpu"), dtype)
        bias[0, ..., 20:] = -torch.inf
        expected = (query.float() @ key.float().mT * 0.3 + bias).softmax(-1) @ value.float()
        require_close("attention to a cache", [_attend(query, key, value, bias, 0.3)], [expected], tolerance)


CHECK = SelfCheck(CPU_KERNELS_OFF, _trial)
