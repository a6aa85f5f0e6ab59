import pytest
import torch

from hp_kernels import fused_grouped_linear, set_gradient_sum

COUNTS = (19, 0, 1, 70, 0)


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_two_micro_batches_match_a_loop_over_experts(dtype, tolerance, transposed, summed):
    torch.manual_seed(0)
    shapes = (sum(COUNTS), 40), (5, 40, 24) if transposed else (5, 24, 40), (sum(COUNTS), 24)
    x, weights, grad_output = (torch.randn(shape).to(dtype).requires_grad_() for shape in shapes)
    total, firsts = torch.full(weights.shape, torch.nan), iter([True, False])
    if summed:
        set_gradient_sum(weights, lambda: total, lambda: (total, next(firsts)))
    for _ in range(2):
        out = fused_grouped_linear(x, weights, torch.tensor(COUNTS).cumsum(0), transposed=transposed)
        out.backward(grad_output)

    exact = [tensor.detach().double().requires_grad_() for tensor in (x, weights)]
    stack = exact[1] if transposed else exact[1].mT
    expected = torch.cat([rows @ matrix for rows, matrix in zip(exact[0].split(COUNTS), stack, strict=True)])
    gradients = torch.autograd.grad(expected, exact, 2 * grad_output.double())
    assert (weights.grad is None) == summed
    for a, b in zip((out, x.grad, total if summed else weights.grad), (expected, *gradients), strict=True):
        assert (a - b).norm() < tolerance * b.norm()
