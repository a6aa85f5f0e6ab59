"""hp's Triton kernels for paged attention: run by the interpreter where it is on, or else by a stand-in."""

import importlib
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from hp_testkit.cuda import compiler
from hp_testkit.cuda.dispatch import replace_kernel


def install() -> None:
    if find_spec("hp_kernels") and find_spec("triton"):
        triton = importlib.import_module("hp_kernels.decoding.attention_cuda").triton
        compute = _interpreted if triton.knobs.runtime.interpret else _stand_in
        replace_kernel(torch.ops.hp.paged_attention.default, compute, launches=2)


def _interpreted(*given: Any) -> Any:
    with compiler.inside_an_operator():
        return torch.ops.hp.paged_attention(*given)


def _stand_in(query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, *rest: Any) -> Tensor:
    """Like the kernels, it reads the rows' lengths from memory each time that it runs."""
    layout = importlib.import_module("hp_kernels.decoding.pages")
    positions, starts, pages, _, _, sinks, scale, window, chunked, softcap, _ = rest
    table = layout.PageTable(positions, starts, pages, int(positions.max()) // layout.PAGE + 1)
    scoring = layout.Scoring(scale, window or None, chunked, softcap or None, sinks)
    out: Tensor = layout.attend_in_torch(query, key, value, layout.Pages(keys, values), table, scoring)
    return out.contiguous()
