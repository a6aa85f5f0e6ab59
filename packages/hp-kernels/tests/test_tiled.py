import pytest
import torch
from cpp import untried, with_lanes
from hypothesis import given
from hypothesis import strategies as st
from test_attention import assert_like_dense, dense, inputs

from hp_kernels import attend, document_ranges
from hp_kernels.attention import op, tiled


@pytest.fixture(scope="module", autouse=True, params=[4, 8, 16])
def lanes(request, tmp_path_factory):
    kernels = with_lanes(tiled.KERNELS, request.param, tmp_path_factory.mktemp("lanes"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiled, "KERNELS", kernels)
        patch.setattr(tiled, "_tables", tiled._tables.__wrapped__)
        assert untried(tiled.CHECK).passes()
        yield


@given(
    own=st.lists(st.integers(1, 90), min_size=1, max_size=3),
    common=st.integers(0, 70),
    heads=st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 7])),
    widths=st.tuples(st.sampled_from([1, 6, 16, 40, 130]), st.sampled_from([3, 16, 64]))
    | st.tuples(*[st.sampled_from([32, 64, 96, 160])] * 2),
    window=st.sampled_from([None, 1, 9, 70]),
    threads=st.sampled_from([1, 2, 5]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_any_shape_matches_dense_attention(own, common, heads, widths, window, threads, dtype):
    torch.set_num_threads(threads)
    bounds = torch.tensor([0, own[0] + common, *own[1:]]).cumsum(0)
    ranges = document_ranges(bounds, shared=torch.tensor([0, *[common] * len(own[1:])]))
    # Heads first, as a model has them, and with two tokens that no range names.
    shapes = ((heads[0] * heads[1], widths[0]), (heads[0], widths[0]), (heads[0], widths[1]))
    tensors = [
        torch.randn(h, bounds[-1] + 2, w).to(dtype).transpose(0, 1).requires_grad_() for h, w in shapes
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(op, "_schedule")
        tolerance = 2e-5 if dtype == torch.float32 else 4e-2
        assert_like_dense(tensors, ranges, tolerance, window=window, scale=widths[0] ** -0.5)


def _in_bf16(tokens):
    torch.manual_seed(0)
    return [torch.randn(tokens, heads, 64).bfloat16() for heads in (6, 2, 2, 6)]


def _with_gradients(function, query, key, value, grad_output):
    given = [tensor.clone().requires_grad_() for tensor in (query, key, value)]
    return (out := function(*given)), *torch.autograd.grad(out, given, grad_output)


def test_bf16_is_within_a_rounding_of_fp64():
    tensors, ranges = _in_bf16(301), document_ranges(torch.tensor([0, 131, 301]))
    found = _with_gradients(lambda *given: attend(*given, ranges), *tensors)
    exact = _with_gradients(lambda *given: dense(*given, ranges, scale=1 / 8), *(t.double() for t in tensors))
    assert all((a - b).norm() < 2**-8 * b.norm() for a, b in zip(found, exact, strict=True))


@pytest.mark.parametrize("length", [7, 8, 65])
def test_a_document_of_nan_does_not_reach_its_neighbours(length):
    tensors, ranges = _in_bf16(3 * length), document_ranges(torch.arange(4) * length)
    for tensor in tensors:
        tensor[length:-length] = torch.nan
    for found in _with_gradients(lambda *given: attend(*given, ranges), *tensors):
        assert (
            found.isnan().flatten(1).any(1).tolist() == [False] * length + [True] * length + [False] * length
        )


def test_bf16_hardly_depends_on_where_the_keys_are_cut():
    """A cached or shared prefix cuts them, and should not change what is sampled."""
    query, key, value, _ = _in_bf16(300)
    whole, cut = [[0, 300, 0, 300, 0, 0, 0]], [[0, 300, 0, 37, 0, 0, 0], [0, 300, 37, 300, 0, 0, 37]]
    a, b = (attend(query, key, value, torch.tensor(ranges)) for ranges in (whole, cut))
    assert (a != b).float().mean() < 0.01


def test_threads_give_the_same_bits_each_time():
    torch.set_num_threads(3)
    tensors, ranges = inputs(500)[:3], document_ranges(torch.tensor([0, 400, 500]))
    first, *later = (torch.autograd.grad(attend(*tensors, ranges).square().sum(), tensors) for _ in range(4))
    torch.testing.assert_close(later, [first] * 3, rtol=0, atol=0)


def test_a_wrong_kernel_is_found(monkeypatch):
    real = tiled.backward
    monkeypatch.setattr(tiled, "backward", lambda *arguments: [1.001 * part for part in real(*arguments)])
    with pytest.warns(UserWarning, match="CPU kernels are off.*attention gives other"):
        assert not untried(tiled.CHECK).passes()
