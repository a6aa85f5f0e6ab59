"""The Triton kernels of paged attention: interpreted against plain torch, and compiled for real cards."""

import math
from itertools import accumulate, product
from typing import NamedTuple

import pytest
import torch

from hp_kernels import PAGE, Pages, PageTable, Scoring
from hp_testkit.cuda import CARDS, compiler, counting, needs_emulator, run_on

pytestmark = [needs_emulator, pytest.mark.cards]
TOLERANCES = {torch.float32: 2e-6, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


class Case(NamedTuple):
    lengths: tuple[int, ...]  # the tokens before each row's new one
    group: int = 2
    width: int = 16
    value_width: int = 16
    window: int | None = None
    chunked: bool = False
    softcap: float | None = None
    sinks: bool = False
    key_heads: int = 2
    page_distance: int | None = None  # in elements


CASES = [
    Case((0, 1, 15, 16, 300), group=3, width=24, value_width=40),
    Case((4200,), group=1, key_heads=1, sinks=True),  # Every split is in use, and longer than the least.
    Case((70,), group=19, width=5, value_width=3, key_heads=1),
    Case((40,), group=1, width=512, value_width=300),
    Case((3, 150, 290), window=141, softcap=1.5, sinks=True, key_heads=1),
    Case((0, 37), window=1, softcap=50.0, key_heads=1),
    Case((19, 20, 21, 79), window=20, chunked=True, key_heads=1),
]
FAR_APART = Case((20, 3), key_heads=1, page_distance=(1 << 30) + 16)


def plain_attention(query, keys, values, case, sinks):
    """One row in fp64, from `query` [heads, width] to all its `keys` [tokens, key heads, width]."""
    keys, values = (one.double().repeat_interleave(case.group, 1) for one in (keys, values))
    scores = torch.einsum("hd,thd->ht", query.double(), keys) / math.sqrt(case.width)
    if case.softcap:
        scores = case.softcap * torch.tanh(scores / case.softcap)
    if size := case.window:
        at, last = torch.arange(len(keys)), len(keys) - 1
        scores[:, at // size != last // size if case.chunked else last - at >= size] = -math.inf
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None]], 1)
    return torch.einsum("ht,thd->hd", scores.softmax(1)[:, : len(keys)], values)


def check(case, dtype):
    from hp_kernels.decoding.attention_cuda import attend

    heads, shapes = case.key_heads, [(case.width, PAGE), (PAGE, case.value_width)]
    counts = [length // PAGE + 1 for length in case.lengths]
    order, starts = torch.randperm(sum(counts)), [0, *accumulate(counts)][:-1]
    widths = case.width, case.value_width
    rows = [[torch.randn(length + 1, heads, width).to(dtype) for width in widths] for length in case.lengths]
    query = torch.randn(heads * case.group, len(rows), case.width).to(dtype).transpose(0, 1)
    sinks = (3 * torch.randn(heads * case.group)).to(dtype) if case.sinks else None

    def filled(with_new):
        keys, values = (torch.full((len(order), heads, *shape), math.nan, dtype=dtype) for shape in shapes)
        for start, (key, value) in zip(starts, rows, strict=True):
            at = torch.arange(len(key) if with_new else len(key) - 1)
            keys[order[start + at // PAGE], :, :, at % PAGE] = key[at]
            values[order[start + at // PAGE], :, at % PAGE] = value[at]
        return keys, values

    # As in the engine, keys and values take turns in one block. What is never touched takes no memory.
    before = filled(with_new=False)
    sizes = [one[0].numel() for one in before]
    distance = case.page_distance or sum(sizes) + 16
    block = torch.empty(distance * (len(order) - 1) + sum(sizes), dtype=dtype, device="cuda")
    cache = [
        block.as_strided(one.shape, (distance, *one.stride()[1:]), offset).copy_(one)
        for one, offset in zip(before, (0, sizes[0]), strict=True)
    ]
    new = [query, *(torch.stack([row[which][-1] for row in rows]) for which in (0, 1))]
    numbers = (torch.tensor(one, dtype=torch.int32).cuda() for one in (case.lengths, starts, order.tolist()))
    scoring = Scoring(
        case.width**-0.5, case.window, case.chunked, case.softcap, sinks.cuda() if case.sinks else None
    )
    given = *(one.cuda() for one in new), Pages(*cache), PageTable(*numbers, None), scoring
    with counting() as used:
        found = attend(*given)
    expected = torch.stack(
        [plain_attention(q, *row, case, sinks) for q, row in zip(query, rows, strict=True)]
    )
    close = {
        "rtol": TOLERANCES[dtype],
        "atol": TOLERANCES[dtype],
        "msg": lambda text: f"{case} {dtype}: {text}",
    }
    torch.testing.assert_close(found.cpu().double(), expected, **close)
    torch.testing.assert_close([one.cpu() for one in cache], filled(True), rtol=0, atol=0, equal_nan=True)
    return used


def check_all(dtypes):
    for case, dtype in [*product(CASES, dtypes), (FAR_APART, torch.float16)]:
        used = check(case, dtype)
        assert (dict(used.launches), dict(used.waits)) == ({"paged_attention": 2}, {})


@pytest.mark.parametrize(
    ("card", "dtypes"), [("T4", [torch.float16]), ("H100", list(TOLERANCES))], ids=["T4", "H100"]
)
def test_the_interpreted_kernels_equal_plain_attention(card, dtypes):
    run_on(card, check_all, dtypes, inductor=True)


def compile_for(dtype, shapes):
    """Return what each shape compiles. Other rows, strides, addresses and windows must compile nothing."""
    compiler.install(interpret=False)
    from hp_kernels.decoding import attention_cuda

    found = {}
    with compiler.compiling_launches(torch.ops.hp.paged_attention.default) as kernels:
        for width, group, capped in shapes:
            for rows, shift, window in [(16, 0, None), (1, 1, 1), (600, 3, 4096)]:
                shape, count = (rows, 2 * group + shift, width), len(kernels)
                query = torch.empty(math.prod(shape) + shift, dtype=dtype, device="cuda")[shift:].view(shape)
                keys = torch.empty(2, 2, width, PAGE, dtype=dtype, device="cuda")
                numbers = torch.empty(rows + shift, dtype=torch.int32, device="cuda")[shift:]
                scoring = Scoring(0.1, window, bool(shift), *((30.0, query[0, :, 0]) if capped else ()))
                cache, table = Pages(keys, keys.view(2, 2, PAGE, width)), PageTable(*[numbers] * 3, None)
                attention_cuda.attend(
                    query[:, : 2 * group], query[:, :2], query[:, :2], cache, table, scoring
                )
                assert len(kernels) == count + (0 if shift else 2)
            found[width, group] = [
                (compiler.measure(one.name, one), one.metadata.shared, one.asm["ptx"]) for one in kernels[-2:]
            ]
    return found


REAL = [(width, group, False) for width in (64, 128, 256) for group in (1, 2, 4, 8)]
RARE = [(128, 3, False), (128, 7, False), (96, 1, False), (64, 8, True), (256, 2, True), (512, 8, False)]


@pytest.mark.parametrize(
    ("card", "dtype", "shapes"),
    [
        ("T4", torch.float16, REAL + RARE),
        ("A100", torch.bfloat16, REAL + RARE),
        ("H100", torch.bfloat16, REAL + RARE),
        ("H100", torch.float32, [(64, 1, False), (128, 8, False), (256, 4, True), (512, 8, False)]),
    ],
    ids=["T4", "A100", "H100", "H100-fp32"],
)
def test_the_kernels_compile_once_and_spill_nothing(card, dtype, shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    tensor_cores = CARDS[card].has_bf16 and dtype != torch.float32
    # A 4090 takes the tiles of an A100, and a T4 those of fp32.
    most_shared = CARDS["4090" if tensor_cores else "T4"].shared_memory
    found = run_on(card, compile_for, dtype, shapes)
    for shape, kernels in found.items():
        print(shape, [kernel[:2] for kernel in kernels])
    for shape, kernels in found.items():
        assert all(not cubin.spilled and shared <= most_shared for cubin, shared, _ in kernels), shape
        assert ("mma" in kernels[0][2]) == tensor_cores, shape
