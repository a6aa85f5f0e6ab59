from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from hp_losses import chunked_cross_entropy, rank_average_scales


def inputs(rows, vocabulary=37, width=8):
    torch.manual_seed(rows)
    learned = [
        torch.randn(*shape, requires_grad=True)
        for shape in ((rows, width), (vocabulary, width), (vocabulary,))
    ]
    return *learned, torch.randint(vocabulary, (rows,)), torch.rand(rows)


@given(
    rows=st.integers(0, 20),
    chunk_rows=st.integers(1, 9),
    scale=st.sampled_from([1.0, 0.25]),
    softcap=st.sampled_from([None, 1.5]),
)
def test_loss_and_gradients_are_those_of_cross_entropy(rows, chunk_rows, scale, softcap):
    hidden, head, bias, targets, weights = inputs(rows)
    logits = F.linear(hidden, head, bias) * scale
    per_row = F.cross_entropy(
        softcap * (logits / softcap).tanh() if softcap else logits, targets, reduction="none"
    )
    found = chunked_cross_entropy(
        hidden, head, targets, weights, bias=bias, scale=scale, softcap=softcap, chunk_rows=chunk_rows
    )
    torch.testing.assert_close(found[:2], (per_row @ weights, per_row))
    gradients = (
        torch.autograd.grad(3 * total, (hidden, head, bias)) for total in (found.total, per_row @ weights)
    )
    torch.testing.assert_close(*gradients)


@contextmanager
def matmuls():
    """The shapes of their results. The profiler sees inside an operator."""
    seen = SimpleNamespace()
    with torch.profiler.profile(record_shapes=True) as profile:
        yield seen
    inputs = (event.input_shapes for event in profile.events() if event.name == "aten::mm")
    seen.shapes = [(left[0], right[1]) for left, right, *_ in inputs]


def test_only_a_chunk_of_logits_exists_and_a_frozen_head_costs_no_gradient():
    hidden, head, _, targets, weights = inputs(10)
    with matmuls() as seen:
        chunked_cross_entropy(hidden, head.detach(), targets, weights, chunk_rows=5).total.backward()
    assert seen.shapes == [(5, 37), (5, 8)] * 2
    with matmuls() as seen, torch.no_grad():
        chunked_cross_entropy(hidden, head, targets, weights)
    assert seen.shapes == [(10, 37)]


def test_bf16_inputs_give_an_fp32_loss():
    hidden, head, _, targets, weights = inputs(64)
    hidden, head = hidden.bfloat16(), head.bfloat16()
    expected = F.cross_entropy(F.linear(hidden, head).float(), targets, reduction="none") @ weights
    torch.testing.assert_close(
        chunked_cross_entropy(hidden, head, targets, weights, chunk_rows=7).total, expected
    )


def test_a_batch_dimension_is_refused():
    hidden, head, _, targets, weights = inputs(4)
    with pytest.raises(ValueError, match=r"hidden \[rows, width\]"):
        chunked_cross_entropy(hidden[None], head, targets, weights)


@pytest.mark.parametrize(
    ("ranks", "expected"), [(1, 25 / 8), (2, (7 / 4 + 18 / 4) / 2), (5, (1 + 2 + 4.5) / 3)]
)
def test_rank_average_scales_give_the_mean_of_slice_means(ranks, expected):
    weights, sums = torch.tensor([1.0, 3, 4]), torch.tensor([1.0, 6, 18])
    scales = rank_average_scales(weights, ranks).float()
    assert float(scales @ sums / (scales @ weights)) == pytest.approx(expected)


def test_a_long_tail_of_small_probabilities_is_not_lost():
    """A real head's rows share a large part, whose gradient cancels only if the probabilities sum to 1."""
    head = torch.stack([torch.full((50_000,), -17.0), torch.full((50_000,), 100.0)], 1)
    head[0, 0] = 0
    hidden = torch.tensor([[1.0, 0.0]], requires_grad=True)
    chunked_cross_entropy(hidden, head, torch.tensor([0]), torch.ones(1)).total.backward()
    exact = hidden.detach().double().requires_grad_()
    F.cross_entropy(exact @ head.double().T, torch.tensor([0])).backward()
    torch.testing.assert_close(hidden.grad, exact.grad.float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
def test_the_heads_gradient_can_go_straight_into_a_sum(dtype, tolerance):
    *learned, targets, weights = inputs(11)
    hidden, head, bias = (tensor.detach().to(dtype).requires_grad_() for tensor in learned)
    plain = F.cross_entropy(F.linear(hidden, head, bias).float(), targets, reduction="none") @ weights
    expected, total, calls = torch.autograd.grad(plain, (hidden, head, bias)), torch.ones(head.shape), []

    def loss():
        def linear(*tensors):
            calls.append(len(tensors[0]))
            return F.linear(*tensors)

        options = {"bias": bias, "chunk_rows": 5, "head_gradient": total, "linear": linear}
        return chunked_cross_entropy(hidden, head, targets, weights, **options).total

    with torch.no_grad():
        loss()
    loss().backward()
    assert (head.grad, calls) == (None, [4, 4, 3] * 2)
    found = (hidden.grad, (total - 1).to(dtype), bias.grad)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    with pytest.raises(RuntimeError, match="scale `weights` instead"):
        (2 * loss()).backward()
