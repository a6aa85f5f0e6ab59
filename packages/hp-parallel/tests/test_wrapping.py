import copy

import pytest
import torch
from torch import nn

from hp_parallel import is_expert_weight, is_forward_replaced, replace_forward, wrap_forward


class Own(nn.Module):
    word = "own"

    def forward(self, text):
        return f"{self.word}({text})"


def around(forward, word, text):
    return f"{word}({forward(text)})"


def instead(module, word, text):
    return f"{word} for {module.word}({text})"


def test_a_replacement_goes_inside_the_wrappers_whenever_it_comes():
    module = Own()
    module.register_forward_hook(lambda _, __, output: f"hook({output})")
    wrap_forward(module, around, "first")
    assert module("x") == "hook(first(own(x)))" and not is_forward_replaced(module)
    replace_forward(module, instead, "early")
    wrap_forward(module, around, "second")
    replace_forward(module, instead, "late")
    assert module("x") == "hook(second(first(late for own(x))))" and is_forward_replaced(module)

    other = copy.deepcopy(module)
    other.word = "copy"
    replace_forward(other, instead, "last")
    assert other("x") == "hook(second(first(last for copy(x))))" and "late for own" in module("x")
    assert Own()("x") == "own(x)" and not is_forward_replaced(Own())


def test_a_forward_that_someone_else_assigned_counts_as_a_replacement():
    module = Own()
    module.forward = str.upper
    wrap_forward(module, around, "first")
    assert module("x") == "first(X)" and is_forward_replaced(module)


@pytest.mark.parametrize(
    ("name", "ndim", "expected"),
    [
        ("model.layers.0.mlp.experts.gate_up_proj", 3, True),
        ("mlp.experts.down_proj", 3, True),
        ("mlp.experts.down_proj_bias", 2, False),
        ("mlp.experts.3.up_proj.weight", 2, False),
        ("linear_attn.conv1d.weight", 3, False),
        ("mlp.shared_expert.conv.weight", 3, False),
    ],
)
def test_only_stacked_matrices_are_expert_weights(name, ndim, expected):
    assert is_expert_weight(name, torch.empty([2] * ndim)) == expected
