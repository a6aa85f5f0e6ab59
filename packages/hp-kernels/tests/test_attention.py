import pytest
import torch
from cpp import untried
from hypothesis import given
from hypothesis import strategies as st

from hp_kernels import attend, document_ranges
from hp_kernels.attention import flash, tiled

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


@pytest.fixture(autouse=True, params=["tiled", "in parts"])
def kernel(request, monkeypatch):
    if request.param != "tiled":
        monkeypatch.setattr(tiled, "is_supported", lambda *_: False)
    return request.param


def inputs(queries, keys=None, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    shapes = ((queries, 4, 16), (keys or queries, 2, 16), (keys or queries, 2, 16), (4,))
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def dense(query, key, value, ranges, *, scale=0.25, window=None, softcap=None, sinks=None):
    """One softmax under a full mask, in fp64."""
    seen = torch.zeros(len(query), len(key), dtype=torch.bool)
    for q_start, q_end, k_start, k_end, causal, q_position, k_position in ranges.tolist():
        back = (torch.arange(q_end - q_start) + q_position)[:, None] - (
            torch.arange(k_end - k_start) + k_position
        )
        seen[q_start:q_end, k_start:k_end] = ((back >= 0) | (not causal)) & (back < (window or 10**9))
    key, value = (
        tensor.double().repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value)
    )
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    weights = scores.exp() * seen.to(query.device)
    total = weights.sum(-1, keepdim=True) + (1e-100 if sinks is None else sinks.double().exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, value).to(query.dtype)


def assert_like_dense(tensors, ranges, tolerance=2e-5, *, sinks=False, **options):
    outs = [f(*tensors[:3], ranges, sinks=tensors[3] if sinks else None, **options) for f in (attend, dense)]
    grad_output = torch.randn_like(outs[0])
    found, expected = ((out, *torch.autograd.grad(out, tensors[: 3 + sinks], grad_output)) for out in outs)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("size", [3e3, 3e6, 3e9])
@pytest.mark.parametrize("options", [{}, {"window": 70}, {"sinks": torch.ones(2)}], ids=str)
def test_huge_scores_leave_the_gradients_accurate(size, options):
    """Each key comes twice, so the softmax has ties, which a log-sum-exp of this size cannot tell."""
    torch.manual_seed(0)
    query, key, value, grad_output = torch.randn(4, 100, 2, 16)
    query, key = query * size, key[::2].repeat_interleave(2, 0)
    back = torch.arange(100)[:, None] - torch.arange(100)
    scores = torch.einsum("qhd,khd->hqk", query.double(), key.double()) / 4
    scores = scores.masked_fill((back < 0) | (back >= options.get("window", 100)), -torch.inf)
    sink = torch.full((2, 100, 1), 1.0 if "sinks" in options else -torch.inf)
    expected = torch.einsum("hqk,qhd->khd", torch.cat([scores, sink], -1).softmax(-1), grad_output.double())

    given = [tensor.requires_grad_() for tensor in (query, key, value)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flash, "takes", lambda *_: False)  # torch's own kernel fails at such ties
        out = attend(*given, document_ranges(torch.tensor([0, 100])), **options)
        found = torch.autograd.grad(out, given, grad_output)
    assert all(gradient.isfinite().all() for gradient in found)
    assert (found[2] - expected[:-1]).norm() < 1e-4 * expected.norm()


options = st.fixed_dictionaries(
    {
        "scale": st.sampled_from([0.25, 0.6]),
        "window": st.sampled_from([None, 1, 5]),
        "softcap": st.sampled_from([None, 1.0]),
        "sinks": st.booleans(),
    }
)


@given(
    lengths=st.lists(st.integers(1, 12), min_size=1, max_size=4),
    chunk=st.sampled_from([None, 4]),
    options=options,
)
def test_documents_match_dense_attention(lengths, chunk, options):
    bounds = torch.tensor([0, *lengths]).cumsum(0)
    assert_like_dense(inputs(sum(lengths)), document_ranges(bounds, chunk=chunk), **options)


@given(options=options)
def test_a_query_takes_one_softmax_over_all_its_ranges(options):
    prefix_then_own = [[0, 6, 0, 5, 0, 5, 0], [0, 6, 5, 11, 1, 5, 5]]
    later_part_of_a_document = [[6, 9, 11, 20, 1, 6, 0]]
    assert_like_dense(inputs(10, 20), torch.tensor(prefix_then_own + later_part_of_a_document), **options)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-5), (torch.bfloat16, 4e-2)])
@pytest.mark.filterwarnings("error:flash attention is off")
def test_long_documents_match_on_each_device(device, window, dtype, tolerance):
    ranges = document_ranges(torch.tensor([0, 600, 650]))
    assert_like_dense(inputs(650, device=device, dtype=dtype), ranges, tolerance, window=window)


@pytest.mark.parametrize("window", [None, 150])
def test_branches_of_a_long_prefix_match_dense_attention(window):
    bounds, shared = torch.tensor([0, 310, 320, 335, 340, 349, 360]), torch.tensor([0, 140, 140, 145, 130, 0])
    assert_like_dense(inputs(360), document_ranges(bounds, shared=shared), window=window)


def test_packed_documents_cannot_see_each_other():
    query, key, value, _ = inputs(9)
    attend(query, key, value, document_ranges(torch.tensor([0, 4, 9])))[4:].sum().backward()
    assert not key.grad[:4].any()
    assert not value.grad[:4].any()
    assert value.grad[4:].all()


def test_dropout_uses_one_mask_in_forward_and_backward():
    query, key, value, _ = inputs(40)
    ranges = document_ranges(torch.tensor([0, 40]))
    out = attend(query, key, value, ranges, dropout=0.5)
    grad_output = torch.randn_like(out)
    # The output is linear in the values.
    torch.testing.assert_close(
        (torch.autograd.grad(out, value, grad_output)[0] * value).sum(),
        (out * grad_output).sum(),
        rtol=1e-4,
        atol=1e-4,
    )
    kept = attend(query, key, torch.ones_like(value), ranges, dropout=0.5).detach()
    assert kept.mean().item() == pytest.approx(1, abs=0.1)
    assert kept.std() > 0.1


def test_a_wrong_flash_kernel_is_found_and_not_used(monkeypatch):
    real = flash.forward
    monkeypatch.setattr(tiled, "is_supported", lambda *_: False)
    monkeypatch.setattr(flash, "forward", lambda *arguments: [1.01 * part for part in real(*arguments)])
    monkeypatch.setitem(flash.CHECKS, True, untried(flash.CHECKS[True]))
    with pytest.warns(UserWarning, match="flash attention is off on cpu.*other results"):
        assert_like_dense(inputs(9), document_ranges(torch.tensor([0, 9])))


def test_the_op_can_be_captured():
    query, key, value, sinks = inputs(9)
    arguments = (
        query,
        key,
        value,
        sinks,
        document_ranges(torch.tensor([0, 4, 9])),
        None,
        0.25,
        None,
        None,
        0.0,
    )
    assert set(torch.library.opcheck(torch.ops.hp.attention.default, arguments).values()) == {"SUCCESS"}


def test_a_range_outside_the_tensors_is_refused():
    with pytest.raises(ValueError, match="does not lie within 9 queries"):
        attend(*inputs(9)[:3], document_ranges(torch.tensor([0, 10])))


def test_tensors_that_do_not_fit_each_other_are_refused():
    query, key, value, _ = inputs(9)
    for unfit in ((query[:, :3], key, value), (query, key[..., :8], value), (query, key, value[:5])):
        with pytest.raises(ValueError, match="expected .tokens, heads, width."):
            attend(*unfit, document_ranges(torch.tensor([0, 4])))


def test_a_nan_stays_in_its_document():
    query, key, value, _ = inputs(30)
    with torch.no_grad():
        key[11], value[10], value[16], query[10] = torch.nan, torch.nan, torch.nan, torch.nan
    out = attend(query, key, value, document_ranges(torch.tensor([0, 10, 17, 30])))
    for tensor in (out, *torch.autograd.grad(out.sum(), (query, key, value))):
        assert tensor[10:17].isnan().any()
        assert tensor[:10].isfinite().all() and tensor[17:].isfinite().all()
