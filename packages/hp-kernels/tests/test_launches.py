"""Attention's launches on emulated cards, against one dense softmax."""

import sys
import warnings
from importlib.machinery import ModuleSpec
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import attention as torch_attention

from hp_kernels import attend, check_attention, document_ranges
from hp_kernels.attention import schedule
from hp_testkit.cuda import CARDS, attention, counting, needs_emulator, run_on
from hp_testkit.cuda.dispatch import replace_kernel

FLASH, EFFICIENT = "_flash_attention_forward", "_efficient_attention_forward"
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# A prefix, under it two branches, and under the first two more; then a document alone.
TREE = torch.tensor(
    [
        *(
            [a, b, a, b, 1, at, at]
            for a, b, at in [(0, 6, 0), (6, 9, 6), (9, 11, 9), (11, 16, 9), (16, 20, 6)]
        ),
        [6, 20, 0, 6, 0, 6, 0],
        [9, 16, 6, 9, 0, 9, 6],
        [20, 24, 20, 24, 1, 0, 0],
    ]
)
# The queries of the first of two context-parallel ranks, over the keys of both.
CONTEXT_SHARD = torch.tensor(
    [
        [0, 3, 0, 3, 1, 0, 0],
        [0, 3, 0, 0, 0, 0, 0],
        [3, 4, 3, 9, 0, 3, 3],
        [3, 4, 0, 3, 0, 3, 0],
        [4, 8, 11, 15, 1, 11, 11],
        [4, 8, 9, 11, 0, 11, 9],
        [4, 8, 0, 9, 0, 11, 0],
        [8, 10, 16, 18, 1, 0, 0],
        [10, 12, 22, 24, 1, 6, 6],
        [10, 12, 16, 22, 0, 6, 0],
    ]
)


def assert_like_one_softmax(ranges, queries, keys=None, *, window=None, sinks=False, widths=(8, 8), on=()):
    """`on` is a device and a type."""
    keys, like = keys or queries, torch.ones(1).to(*on)
    shapes = (queries, 4, widths[0]), (keys, 2, widths[0]), (keys, 2, widths[1]), (4,)
    tensors = q, k, v, sink = [torch.randn(shape).to(like.dtype).float().requires_grad_() for shape in shapes]
    seen, scale = torch.zeros(queries, keys), widths[0] ** -0.5
    for a, b, c, d, causal, query_at, key_at in ranges.tolist():
        back = (torch.arange(b - a) + query_at)[:, None] - (torch.arange(d - c) + key_at)
        seen[a:b, c:d] += ((back >= 0) | (not causal)) & (back < (window or keys + 99))
    weights = (torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)).double() * scale).exp() * seen
    weights = weights / (weights.sum(-1, keepdim=True) + (sink.exp()[:, None, None] if sinks else 1e-100))
    expected = torch.einsum("hqk,khd->qhd", weights.float(), v.repeat_interleave(2, 1))
    slope, own = torch.randn_like(expected), [one.to(like) for one in tensors]
    # Unwritten memory is then NaN.
    torch.use_deterministic_algorithms(True)
    try:
        found = attend(*own[:3], ranges, window=window, sinks=own[3] if sinks else None).float().cpu()
        both = [(out, *torch.autograd.grad(out, tensors[: 3 + sinks], slope)) for out in (found, expected)]
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(*both, atol=TOLERANCES[like.dtype], rtol=TOLERANCES[like.dtype])


runs = st.tuples(st.integers(0, 16), st.integers(0, 16)).map(sorted)
any_ranges = st.lists(
    st.builds(lambda q, k, *rest: [*q, *k, *rest], runs, runs, st.integers(0, 1), *[st.integers(0, 9)] * 2),
    min_size=1,
    max_size=6,
)


def check_any_ranges(*on):
    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(any_ranges, st.sampled_from([None, 1, 4]), st.booleans())
    def check(rows, window, sinks):
        assert_like_one_softmax(torch.tensor(rows), 16, window=window, sinks=sinks, on=on)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*which is slower")
        check()


def test_any_ranges_give_one_softmax_on_a_cpu():
    check_any_ranges("cpu")


@needs_emulator
@pytest.mark.parametrize(("card", "dtype"), [("T4", torch.float32), ("H100", torch.float16)])
def test_any_ranges_give_one_softmax_on_a_card(card, dtype):
    run_on(card, check_any_ranges, "cuda", dtype)


def kernels_of_real_shapes(dtype, widths):
    whole = document_ranges(torch.tensor([0, 15, 16, 24]), two_way=[(3, 9), (18, 22)])

    def check(*windows):
        for window, case in product(windows, ((TREE, 24), (whole, 24), (CONTEXT_SHARD, 12, 24))):
            assert_like_one_softmax(*case, window=window, widths=widths, on=("cuda", dtype))

    check(None, 2)  # The self-checks multiply.
    with counting() as used:
        check(None, 7)
    return used.launches.keys() & {FLASH, EFFICIENT, "bmm", "baddbmm"}


@needs_emulator
@pytest.mark.parametrize(
    ("card", "dtype", "widths", "kernel"),
    [
        ("T4", torch.float16, (12, 4), EFFICIENT),
        ("T4", torch.bfloat16, (8, 8), EFFICIENT),
        ("4090", torch.bfloat16, (208, 208), FLASH),
        ("A100", torch.float32, (8, 16), EFFICIENT),
        ("H100", torch.bfloat16, (12, 4), FLASH),
        ("H100", torch.bfloat16, (264, 264), EFFICIENT),
    ],
)
def test_trees_images_and_cut_documents_need_one_kernel(card, dtype, widths, kernel):
    assert run_on(card, kernels_of_real_shapes, dtype, widths) == {kernel}


def launches_by_documents():
    q, found = torch.randn(1024, 2, 8, device="cuda", dtype=torch.float16, requires_grad=True), {}
    for window, shared in ((None, 0), (5, 0), (None, 9), (5, 9)):
        for documents in (4, 32):
            prefixes = torch.tensor([0, shared] * (documents // 2))
            ranges = document_ranges(torch.arange(0, 1025, 1024 // documents), shared=prefixes)
            attend(q, q, q, ranges, window=window)
            misses = schedule.schedule.cache_info().misses
            with counting() as used:
                torch.autograd.grad(out := attend(q, q, q, ranges.clone(), window=window), q, out)
            assert (used.waits, used.uploaded, schedule.schedule.cache_info().misses) == ({}, 0, misses)
            found.setdefault((window, shared), []).append(used.launches)
    return found


@needs_emulator
@pytest.mark.parametrize("card", CARDS)
def test_launches_do_not_grow_with_the_documents_and_are_worked_out_once(card):
    for (window, shared), (few, many) in run_on(card, launches_by_documents).items():
        assert few == many
        assert few[EFFICIENT if card == "T4" else FLASH] == 1 + bool(shared), (window, shared)


def peak_beside_a_long_document():
    q = torch.randn(2400, 1, 64, device="cuda", dtype=torch.float16, requires_grad=True)
    out = attend(q, q, q, document_ranges(torch.tensor([*range(0, 1201, 4), 2400])))
    with counting() as used:
        torch.autograd.grad(out, q, out)
    return used.peak / q.nbytes


@needs_emulator
def test_short_documents_are_not_all_padded_to_a_long_one():
    assert run_on("T4", peak_beside_a_long_document) < 30  # It would be 300.


def misplace_windows(q, k, v, *rest, window_size_left=-1, **more):
    return attention.flash_forward(
        q, k, v, *rest, window_size_left=window_size_left + (window_size_left >= 0), **more
    )


def kernels_and_warnings():
    with warnings.catch_warnings(record=True, action="always") as caught:
        case = torch.device("cuda", 0), torch.float16
        check_attention(*case, group_size=2, head_dim=8, value_dim=8, windowed=True)
    kernels = []
    for window in (None, 3):
        with counting() as used:
            assert_like_one_softmax(TREE, 24, window=window, on=case)
        kernels += used.launches.keys() & {FLASH, EFFICIENT}
    return kernels, [str(one.message) for one in caught]


def with_another_idea_of_windows():
    replace_kernel(torch.ops.aten._flash_attention_forward.default, misplace_windows)
    return kernels_and_warnings()


@needs_emulator
def test_a_kernel_with_another_idea_of_windows_is_not_used_for_them():
    kernels, (said,) = run_on("A100", with_another_idea_of_windows)
    assert kernels == [FLASH, EFFICIENT]
    assert "off on cuda:0 for sliding windows" in said and "other results" in said


def with_flash_attention_3(forward):
    def use(compute):
        replace_kernel(torch.ops.aten._flash_attention_forward.default, compute)
        return SimpleNamespace(remove=lambda: use(attention.flash_forward))

    sys.modules["flash_attn_interface"] = SimpleNamespace(__spec__=ModuleSpec("flash_attn_interface", None))
    torch_attention.register_flash_attention_impl("FA3", register_fn=lambda: use(forward))
    kernels, said = kernels_and_warnings()
    assert kernels == [FLASH, FLASH]
    return torch_attention.current_flash_attention_impl(), len(said)


@needs_emulator
@pytest.mark.parametrize(
    ("card", "forward", "chosen", "warned"),
    [
        ("H100", attention.flash_forward, "FA3", 0),
        ("H100", misplace_windows, None, 1),
        ("A100", None, None, 0),
    ],
)
def test_a_newer_flash_attention_is_used_where_it_is_right(card, forward, chosen, warned):
    assert run_on(card, with_flash_attention_3, forward) == (chosen, warned)
