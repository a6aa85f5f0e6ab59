import inspect
from functools import partial

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as family

from hp_kernels import convolution_step, delta_rule_step


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-2)])
@torch.no_grad()
def test_a_stateful_layers_step_equals_transformers_own(dtype, tolerance):
    def compare(step, own, arguments, state, **options):
        ours, calls = state.clone(), []
        own = inspect.unwrap(own)

        def counted(*args, **kwargs):
            calls.append(args[0].dtype)
            return own(*args, **kwargs)

        for _ in range(2):
            calls.clear()
            found, expected = (
                call(*arguments(one), **options)
                for call, one in ((partial(step, counted), ours), (own, state))
            )
            found, expected, state = (
                (found[0], *expected) if isinstance(found, tuple) else (found, expected, state)
            )
            torch.testing.assert_close([found, ours], [expected, state], atol=tolerance, rtol=tolerance)
        assert not calls

    torch.manual_seed(0)
    x, state, weight = (torch.randn(shape).to(dtype) for shape in [(3, 1100, 1), (3, 1100, 4), (1100, 4)])
    compare(convolution_step, family.causal_conv1d_update, lambda one: (x, one, weight, None, "silu"), state)
    inputs = [torch.randn(3, 1, *shape).to(dtype) for shape in [(4, 40), (4, 40), (4, 70)]]
    inputs += [-torch.rand(3, 1, 4), torch.rand(3, 1, 4).to(dtype)]
    state = torch.randn(3, 4, 40, 70)
    compare(
        delta_rule_step,
        family.torch_recurrent_gated_delta_rule,
        lambda one: (*inputs, one, True, True),
        state,
    )
