"""Paged attention on a CPU by attention_cpu.cpp, whose struct `attend` mirrors."""

from pathlib import Path

import torch
from torch import Tensor

from hp_kernels.decoding.pages import Pages, PageTable, Scoring
from hp_mesh import Kernels

KERNELS = Kernels(Path(__file__).with_suffix(".cpp"))
_WIDEST = 512


def takes(dtype: torch.dtype, width: int) -> bool:
    return dtype in (torch.float32, torch.bfloat16) and width <= _WIDEST


def attend(
    query: Tensor, key: Tensor, value: Tensor, cache: Pages, table: PageTable, scoring: Scoring
) -> Tensor:
    new = [one if one.stride(2) == 1 else one.contiguous() for one in (query, key, value)]
    out = query.new_empty(*query.shape[:2], value.shape[2])
    sizes = (
        *(step for one in new for step in one.stride()[:2]),
        *(cache.keys.stride(0), cache.values.stride(0), *query.shape, *value.shape[1:]),
        *(scoring.window or 0, scoring.chunked, query.dtype == torch.bfloat16, torch.get_num_threads()),
    )
    sinks = None if scoring.sinks is None else scoring.sinks.float().contiguous()
    numbers = float(scoring.scale), float(scoring.softcap or 0)
    KERNELS("attend", sizes, *new, *cache, *table[:3], sinks, out, *numbers)
    return out
