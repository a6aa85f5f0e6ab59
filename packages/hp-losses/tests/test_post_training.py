import math

import pytest
import torch
import torch.nn.functional as F

from hp_losses import (
    Teacher,
    chunked_cross_entropy,
    dpo_loss,
    group_advantages,
    ipo_loss,
    kto_loss,
    orpo_loss,
    policy_loss,
    simpo_loss,
)


def test_the_preference_losses_have_their_values():
    high, low, softplus = torch.tensor([-1.0]), torch.tensor([-3.0]), lambda x: math.log1p(math.exp(x))
    odds = [math.log(p / (1 - p)) for p in (math.exp(-1), math.exp(-3))]
    kto = kto_loss(torch.tensor([3.0, 3]), torch.tensor([True, False]), baseline=1, beta=0.5, bad_weight=2)
    found = [
        dpo_loss(high, low, beta=0.5, label_smoothing=0.1),
        ipo_loss(high, low, beta=0.1),
        simpo_loss(high, low, beta=2, margin=0.5),
        orpo_loss(high, low, beta=0.5),
        kto,
    ]
    expected = [
        0.9 * softplus(-1) + 0.1 * softplus(1),
        9,
        softplus(-3.5),
        1 + 0.5 * softplus(odds[1] - odds[0]),
    ]
    assert torch.cat(found).tolist() == pytest.approx([*expected, 1 / (1 + math.e), 2 / (1 + 1 / math.e)])


def test_orpo_stays_finite_for_answers_that_are_certain():
    logprobs = torch.zeros(2, 1, requires_grad=True)
    orpo_loss(*logprobs, beta=0.1).backward()
    assert logprobs.grad.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("beta", "temperature", "sft_weight"), [(0, 1, 0), (1, 2, 0), (0.3, 0.7, 0.5), (0, 1, 1)]
)
@pytest.mark.parametrize(("own", "taught"), [(37, 37), (41, 37), (37, 41)])
def test_distillation_in_chunks_is_the_formula_on_whole_logits(
    own, taught, beta, temperature, sft_weight, dtype
):
    shapes = [(11, 8), (own, 8), (own,), (11, 6), (taught, 6), (taught,)]
    hidden, head, bias, *theirs = (torch.randn(shape).to(dtype).requires_grad_() for shape in shapes)
    targets, weights = torch.randint(own, (11,)), torch.rand(11)
    keys = {"beta": beta, "temperature": temperature, "sft_weight": sft_weight}
    named = dict(zip(("hidden", "head_weight", "bias"), theirs, strict=True))
    teacher = Teacher(**named, scale=0.8, softcap=4, **keys)
    found = chunked_cross_entropy(
        hidden, head, targets, weights, bias=bias, scale=0.5, softcap=3, chunk_rows=4, teacher=teacher
    )

    logits = 3 * (0.5 * F.linear(hidden, head, bias).double() / 3).tanh()
    scores = (logits, 4 * (0.8 * F.linear(*theirs).double() / 4).tanh())
    s, t = (torch.distributions.Categorical(logits=rows[:, :37] / temperature) for rows in scores)
    m, kl = (
        torch.distributions.Categorical(beta * t.probs + (1 - beta) * s.probs),
        torch.distributions.kl_divergence,
    )
    divergence = temperature**2 * {0: kl(t, s), 1: kl(s, t)}.get(
        beta, beta * kl(t, m) + (1 - beta) * kl(s, m)
    )
    cross_entropy = F.cross_entropy(logits, targets, reduction="none")
    total = (divergence + sft_weight * cross_entropy) @ weights.double()
    limit = 1e-5 if dtype == torch.float32 else 2e-2
    pairs = [
        (found.total, total),
        (found.per_row, cross_entropy),
        (found.z_term, divergence @ weights.double()),
    ]
    pairs += zip(
        *(torch.autograd.grad(loss, (hidden, head, bias)) for loss in (found.total, total)), strict=True
    )
    for ours, expected in pairs:
        assert (ours.double() - expected.double()).norm() < limit * expected.double().norm()


def test_equal_rewards_have_no_advantage_though_their_mean_rounds():
    rewards = torch.tensor([[0.1, 0.1, 0.1], [0, 1, 2]], dtype=torch.float64)
    assert rewards[0].mean() != 0.1
    assert group_advantages(rewards).tolist() == [[0, 0, 0], [-1 / 1.0001, 0, 1 / 1.0001]]


@pytest.mark.parametrize(("advantage", "gradient"), [(2, [-1, -2, 0]), (-2, [0, 2, 3])])
def test_a_ratio_that_has_moved_far_enough_gets_no_gradient(advantage, gradient):
    logprobs = torch.tensor([0.5, 1, 1.5]).log().requires_grad_()
    policy_loss(logprobs, torch.zeros(3), advantage, epsilon=0.2, epsilon_high=0.3).sum().backward()
    assert logprobs.grad.tolist() == pytest.approx(gradient)
