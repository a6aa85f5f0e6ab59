"""CUDA's variable-length path without a GPU: on fake CUDA tensors, and with a stand-in for the kernel."""

from itertools import pairwise

import pytest
import torch
from cpp import untried
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from hp_kernels import attend, document_ranges
from hp_kernels.attention import schedule, varlen
from hp_kernels.attention.backend import AttentionOptions, Saved
from hp_kernels.attention.ranges import AttentionRange

pytestmark = pytest.mark.filterwarnings("error:variable-length flash attention is off")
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


class StandIn:
    """FlashAttention 2's contract: masks hang from the last query and key, and an empty row gives +inf."""

    def __init__(self):
        self.launches, self.window_error = 0, 0

    def scores(self, q, k, bounds, longest, causal, *, scale, window_size_left, window_size_right):
        assert all(b.dtype == torch.int32 and b.diff().min() > 0 for b in bounds)
        assert all(b.diff().max() <= most for b, most in zip(bounds, longest, strict=True))
        assert [int(b[-1]) for b in bounds] == [len(q), len(k)]
        left = window_size_left + self.window_error if window_size_left >= 0 else torch.inf
        right = 0 if causal else longest[1] if 0 <= window_size_left < longest[1] else torch.inf
        seen = torch.zeros(len(q), len(k), dtype=torch.bool)
        for (a, b), (c, d) in zip(*(pairwise(each.tolist()) for each in bounds), strict=True):
            back = torch.arange(a - b, 0)[:, None] - torch.arange(c - d, 0)
            seen[a:b, c:d] = (back <= left) & (back >= -right)
        return (torch.einsum("qhd,khd->hqk", q, self.spread(k, q)) * scale).masked_fill(~seen, -torch.inf)

    def spread(self, tensor, q):
        assert tensor.shape[2] == q.shape[2] and q.shape[2] % 8 == 0
        return tensor.repeat_interleave(q.shape[1] // tensor.shape[1], 1)

    def forward(self, q, k, v, *rest, **options):
        self.launches += 1
        scores = self.scores(q, k, rest[:2], rest[2:4], rest[5], **options)
        out = torch.einsum("hqk,khd->qhd", scores.softmax(-1).nan_to_num(), self.spread(v, q))
        return out, scores.logsumexp(-1).nan_to_num(neginf=torch.inf), *(torch.empty(0) for _ in range(3))

    def backward(self, grad_output, q, k, v, out, lse, *rest, **options):
        assert lse.is_contiguous()
        p = (self.scores(q, k, rest[:2], rest[2:4], rest[5], **options) - lse[..., None]).exp()
        d_p = torch.einsum("qhd,khd->hqk", grad_output, self.spread(v, q))
        d_scores = p * (d_p - (grad_output * out).sum(-1).T[..., None]) * options["scale"]
        dk, dv = (
            torch.einsum("hqk,qhd->khd", a, b).unflatten(1, (k.shape[1], -1)).sum(2)
            for a, b in ((d_scores, q), (p, grad_output))
        )
        return torch.einsum("hqk,khd->qhd", d_scores, self.spread(k, q)), dk, dv


@pytest.fixture
def kernel(monkeypatch):
    """Registered for the CPU under torch's own operators, whose schemas thus check each call."""
    stand_in = StandIn()
    monkeypatch.setattr("hp_kernels.attention.tiled.is_supported", lambda *_: False)
    monkeypatch.setattr(varlen, "takes", lambda *_: True)
    monkeypatch.setattr(varlen, "CHECKS", {key: untried(check) for key, check in varlen.CHECKS.items()})
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", stand_in.forward, "CPU")
        library.impl("_flash_attention_backward", stand_in.backward, "CPU")
        yield stand_in


def assert_like_one_softmax(ranges, queries, keys=None, *, window=None, sinks=False, value_width=8, width=8):
    shapes = (queries, 4, width), (keys or queries, 2, width), (keys or queries, 2, value_width), (4,)
    tensors = q, k, v, sink = [torch.randn(shape, requires_grad=True) for shape in shapes]
    seen = torch.zeros(len(q), len(k))
    for a, b, c, d, causal, query_at, key_at in ranges.tolist():
        back = (torch.arange(b - a) + query_at)[:, None] - (torch.arange(d - c) + key_at)
        seen[a:b, c:d] += ((back >= 0) | (not causal)) & (back < (window or 99))
    weights = (torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)).double() * 0.3).exp() * seen
    weights = weights / (weights.sum(-1, keepdim=True) + (sink.exp()[:, None, None] if sinks else 1e-100))
    expected = torch.einsum("hqk,khd->qhd", weights.float(), v.repeat_interleave(2, 1))
    # Unwritten memory is then NaN.
    torch.use_deterministic_algorithms(True)
    try:
        found = attend(q, k, v, ranges, scale=0.3, window=window, sinks=sink if sinks else None)
        grad_output = torch.randn_like(found)
        both = [
            (out, *torch.autograd.grad(out, tensors[: 3 + sinks], grad_output)) for out in (found, expected)
        ]
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(*both, atol=2e-5, rtol=2e-5)


def test_heads_of_any_width_are_padded_for_the_kernel(kernel):
    assert_like_one_softmax(TREE, 24, width=12, value_width=12)
    assert kernel.launches


runs = st.tuples(st.integers(0, 16), st.integers(0, 16)).map(sorted)
any_ranges = st.lists(
    st.builds(lambda q, k, *rest: [*q, *k, *rest], runs, runs, st.integers(0, 1), *[st.integers(0, 9)] * 2),
    min_size=1,
    max_size=6,
)


@pytest.mark.parametrize("launched", [True, False])
@given(rows=any_ranges, window=st.sampled_from([None, 1, 4]), sinks=st.booleans())
def test_any_ranges_give_one_softmax(launched, request, rows, window, sinks):
    if launched:
        request.getfixturevalue("kernel")
    assert_like_one_softmax(torch.tensor(rows), 16, window=window, sinks=sinks)


@pytest.mark.parametrize("window", [None, 2, 7])
def test_trees_images_and_cut_documents_need_no_other_kernel(kernel, window, monkeypatch):
    monkeypatch.setattr(
        "hp_kernels.attention.reference.is_plain", lambda *_: pytest.fail("a range went alone")
    )
    bounds = torch.tensor([0, 15, 16, 24])
    whole = document_ranges(bounds, two_way=[(3, 9), (18, 22)])
    assert_like_one_softmax(TREE, 24, window=window, value_width=4)
    assert_like_one_softmax(whole, 24, window=window)
    assert_like_one_softmax(CONTEXT_SHARD, 12, 24, window=window)


@pytest.mark.parametrize(
    ("ranges", "window", "launches"),
    [
        (document_ranges(torch.arange(0, 25, 3)), None, 1),
        (document_ranges(torch.arange(0, 25, 6)), 4, 1),
        (TREE, None, 3),
    ],
)
def test_launches_follow_the_nesting_and_are_worked_out_once(kernel, ranges, window, launches):
    q = torch.randn(24, 2, 8)
    attend(q, q, q, ranges, window=window)
    kernel.launches, misses = 0, schedule.schedule.cache_info().misses
    attend(q, q, q, ranges.clone(), window=window)
    assert (kernel.launches, schedule.schedule.cache_info().misses) == (launches, misses)


def test_a_kernel_with_another_idea_of_windows_is_not_used_for_them(kernel):
    kernel.window_error = 1
    assert_like_one_softmax(TREE, 24)
    with pytest.warns(UserWarning, match="off on cpu for sliding windows.*other results"):
        assert_like_one_softmax(TREE, 24, window=3)


def test_the_calls_suit_torchs_cuda_operators_and_read_nothing_back():
    """A fake tensor has no values, so a read would raise."""
    spans = [AttentionRange(*row) for row in TREE.tolist()]
    launches, _ = varlen.arrange(spans, 24, 5, torch.device("cpu"))
    with FakeTensorMode():
        for launch in launches:
            bounds = tuple(torch.empty(b.shape, dtype=b.dtype, device="cuda") for b in launch.cu_seqlens)
            q, k = (
                torch.empty(
                    sum(s[end] - s[end - 1] for s in launch.spans),
                    heads,
                    64,
                    device="cuda",
                    dtype=torch.bfloat16,
                )
                for end, heads in ((1, 4), (3, 2))
            )
            case = launch._replace(cu_seqlens=bounds), AttentionOptions(0.1, 5)
            out, lse = varlen.forward(q, k, k, *case)
            found = (out, lse, *varlen.backward(out, Saved(q, k, k, out, lse), *case))
            assert [t.shape for t in found] == [q.shape, q.shape[:2], q.shape, k.shape, k.shape]
            assert all(t.is_cuda for t in found)
