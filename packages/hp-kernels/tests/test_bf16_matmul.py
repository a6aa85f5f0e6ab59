"""The bf16 matmul against fp64, for each way in which its operands may lie."""

import pytest
import torch
from cpp import need_a_compiler
from hypothesis import example, given
from hypothesis import strategies as st

from hp_kernels import add_product
from hp_kernels.cpu import bf16_matmul, matmul


@pytest.fixture(autouse=True, scope="module")
def _built():
    need_a_compiler()
    assert bf16_matmul.KERNELS.fault is None


def matrix(rows, columns, turned):
    """A view among NaNs, which a read outside it would bring in."""
    around = torch.full((columns + 2, rows + 3) if turned else (rows + 2, columns + 3), torch.nan).bfloat16()
    view = around[1:-1, 1:-2].normal_()
    return view.T if turned else view


sizes = st.sampled_from([1, 2, 5, 6, 16, 47, 49, 64, 65, 130])
depths = st.sampled_from([1, 2, 15, 16, 33, 2047, 2048, 2049, 4200])


@given(sizes, sizes, depths, st.sampled_from([1, 16, 2040]), *[st.booleans()] * 3, st.integers(1, 3))
def test_two_products_and_a_bias_are_summed(
    rows, columns, depth, second, a_turned, b_turned, biased, threads
):
    torch.set_num_threads(threads)
    large, small = ((matrix(rows, d, a_turned), matrix(d, columns, b_turned)) for d in (depth, second))
    bias = torch.randn(columns).bfloat16() if biased else None
    expected = sum(a.double() @ b.double() for a, b in (large, small)) + (bias if biased else 0)
    found = matmul.sum_of_two(bias, *small, *large)
    torch.testing.assert_close(found.double(), expected, rtol=2**-7, atol=2**-6 * second**0.5)
    torch.set_num_threads(1)
    if bf16_matmul.CHECK.passes():
        assert torch.equal(found, matmul.sum_of_two(bias, *small, *large))


@given(sizes, sizes, depths, *[st.booleans()] * 3)
@example(6200, 17, 5, True, False, True)
def test_a_gradient_reaches_its_fp32_sum(rows, columns, depth, a_turned, b_turned, overwrite):
    a, b = matrix(rows, depth, a_turned), matrix(depth, columns, b_turned)
    total = torch.full((rows, columns), torch.nan if overwrite else 3.0)
    add_product(total, a, b, overwrite=overwrite)
    # Only torch's matmul rounds the product to bf16 first.
    tolerance = 1e-5 if bf16_matmul.CHECK.passes() else 2**-8
    expected = a.double() @ b.double() + (0 if overwrite else 3)
    torch.testing.assert_close(total.double(), expected, rtol=tolerance, atol=tolerance * 4 * depth**0.5)
