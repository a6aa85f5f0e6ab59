import pytest
import torch
from cpp import need_a_compiler, untried, with_lanes
from hypothesis import given
from hypothesis import strategies as st

from hp_kernels import FusedCrossEntropy
from hp_kernels.cross_entropy import softmax

HEAD = FusedCrossEntropy()


@pytest.fixture(scope="module", params=[4, 8, 16])
def lanes(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            softmax, "KERNELS", with_lanes(softmax.KERNELS, request.param, tmp_path_factory.mktemp("lanes"))
        )
        yield


@given(
    rows=st.sampled_from([0, 1, 9]),
    columns=st.sampled_from([1, 3, 16, 1024, 2051]),
    scale=st.sampled_from([1, 0.3, -2.0]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    threads=st.sampled_from([1, 3]),
)
def test_both_passes_follow_their_formula_in_fp64(lanes, rows, columns, scale, dtype, threads):
    torch.set_num_threads(threads)
    # They lie below the zeros that fill a short vector.
    logits = ((3 * torch.randn(rows, columns) - 20) / scale).to(dtype)
    scores, targets = logits.double() * scale, torch.randint(-1, columns, (rows,))
    powers, (a, b, c) = (scores - scores.amax(-1, True)).exp(), torch.rand(3, rows, 1)
    assert HEAD.is_supported(logits, scale, None)
    found = HEAD.statistics(logits, scale, None)
    torch.testing.assert_close(
        found, [x.float() for x in (scores.amax(-1), powers.sum(-1), scores.sum(-1))], rtol=5e-6, atol=0
    )
    HEAD.write_gradient(logits, targets, found[0], (a[:, 0], b[:, 0], c[:, 0]), scale, None)
    expected = a * powers - b * (torch.arange(columns) == targets[:, None]) - c
    torch.testing.assert_close(logits, expected.to(dtype))


def test_small_terms_after_a_large_one_are_kept(lanes):
    logits = torch.full((1, 250_000), -17.0)
    logits[0, :16] = 0
    total = HEAD.statistics(logits, 1, None)[1]
    assert total.item() == pytest.approx(logits.double().exp().sum().item(), rel=4e-6)


def test_a_masked_word_counts_for_nothing_and_a_nan_is_passed_on(lanes):
    total = HEAD.statistics(torch.tensor([[0, -torch.inf], [0, torch.nan], [0, torch.inf]]), 1, None)[1]
    assert total[0] == 1 and total[1:].isnan().all()


def test_what_the_kernel_cannot_read_is_left_to_torch():
    logits = torch.randn(4, 6)
    assert not HEAD.is_supported(logits, 1, 30.0)
    assert not any(HEAD.is_supported(x, 1, None) for x in (logits[:, :5], logits.half(), logits.to("meta")))


def test_a_wrong_kernel_is_found(monkeypatch):
    need_a_compiler()
    monkeypatch.setattr(softmax, "write_gradient", lambda *_: None)
    with pytest.warns(UserWarning, match="CPU kernels are off.*other results"):
        assert not untried(softmax.CHECK).passes()
