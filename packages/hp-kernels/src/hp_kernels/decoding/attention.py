"""Attention from one new token of each sequence to a paged cache: by the device's kernel, or by torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from hp_kernels.decoding import attention_cpu
from hp_kernels.decoding.pages import PAGE, Pages, PageTable, Scoring, attend_in_torch
from hp_kernels.self_check import SelfCheck, random_tensors, require_built, require_close
from hp_mesh import traits_of

Kernel = Callable[[Tensor, Tensor, Tensor, Pages, PageTable, Scoring], Tensor]
_WIDEST_ON_A_GPU = 512
_failed_on = set[torch.device]()


def paged_attention(
    query: Tensor, key: Tensor, value: Tensor, cache: Pages, table: PageTable, scoring: Scoring
) -> Tensor:
    """Store each row's new key and value, and return its attention, [rows, heads, value width].

    `query` is [rows, heads, width], and `key` and `value` [rows, key heads, width]. No two rows may write
    to one page, unless neither's result is used. With a kernel, no shape depends on the rows' lengths.
    """
    kernel = _kernel(query.device, query.dtype, max(key.shape[2], value.shape[2]))
    case = query.device, query.dtype, query.shape[1] // key.shape[1], key.shape[2], value.shape[2]
    if kernel and query.dtype == key.dtype == value.dtype:
        if CHECK.passes(*case):
            return kernel(query, key, value, cache, table, scoring)
        _failed_on.add(query.device)
    return attend_in_torch(query, key, value, cache, table, scoring)


def kernel_has_failed(device: torch.device) -> bool:
    """Return whether a call on this device has found its kernel missing or wrong, and has warned of it."""
    return device in _failed_on


def _kernel(device: torch.device, dtype: torch.dtype, width: int) -> Kernel | None:
    if traits_of(device).is_host and attention_cpu.takes(dtype, width):
        return attention_cpu.attend
    if traits_of(device).cuda_libraries and dtype.itemsize in (2, 4) and width <= _WIDEST_ON_A_GPU:
        return _attend_in_triton
    return None


def _attend_in_triton(
    query: Tensor, key: Tensor, value: Tensor, cache: Pages, table: PageTable, scoring: Scoring
) -> Tensor:
    """Only some builds of torch bring Triton. Without it, this fails the self-check."""
    from hp_kernels.decoding import attention_cuda

    return attention_cuda.attend(query, key, value, cache, table, scoring)


def _trial(device: torch.device, dtype: torch.dtype, group: int, width: int, value_width: int) -> None:
    if traits_of(device).is_host:
        require_built(attention_cpu.KERNELS)
    kernel, heads = _kernel(device, dtype, max(width, value_width)), 2
    assert kernel
    shapes = [(2, heads * group, width), (2, heads, width), (2, heads, value_width), (heads * group,)]
    shapes += [(5, heads, width, PAGE), (5, heads, PAGE, value_width)]
    query, key, value, sinks, *pages = random_tensors(shapes, device, dtype)
    # The first row is long enough for a GPU to split it.
    numbers = ([9 * PAGE + 3, 0], [0, 10], [3, 0, 2, 0, 3, 3, 2, 0, 2, 4, 1])
    positions, starts, used = (torch.tensor(some, dtype=torch.int32).to(device) for some in numbers)
    table = PageTable(positions, starts, used, 10)
    for scoring in (Scoring(width**-0.5), Scoring(width**-0.5, PAGE + 2, False, 1.5, sinks)):
        ours, theirs = (Pages(*(one.clone() for one in pages)) for _ in range(2))
        found = kernel(query, key, value, ours, table, scoring)
        expected = attend_in_torch(query, key, value, theirs, table, scoring)
        require_close("it", [found, *ours], [expected, *theirs], 1e-5 if dtype.itemsize > 2 else 1e-2)


CHECK = SelfCheck("the kernel for paged attention is off on {0}, which is slower", _trial)
