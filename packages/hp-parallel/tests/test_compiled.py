"""The self-check of compiled blocks, against backends that fail in chosen ways."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from hp_mesh import Layout, MeshContext
from hp_parallel import ParallelConfig, compiled, derive_plan, distribute
from hp_testkit.ranks import run_ranks


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.up_proj, self.down_proj = nn.Linear(8, 24, bias=False), nn.Linear(24, 8, bias=False)
        self.activation = activation

    def forward(self, x):
        return x + self.down_proj(self.activation(self.up_proj(x)))


class Backend:
    """It runs graphs as they are, but spoils the forward or backward of those that call `operator`."""

    def __init__(self, spoil=None, operator="", backward=False):
        self.runs = 0

        def compiler(spoiled):
            def compile_graph(graph, _):
                change = spoil() if spoil and spoiled and operator in graph.code else lambda out: out

                def run(*inputs):
                    self.runs += 1
                    return [change(out) if torch.is_tensor(out) else out for out in graph(*inputs)]

                return make_boxed_func(run)

            return compile_graph

        self.compile = aot_autograd(fw_compiler=compiler(not backward), bw_compiler=compiler(backward))


def train(backend, dtype=torch.float32, **sizes):
    """Compare a step with the plain model's, and return the warnings and whether compiled code still runs."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    model, x = nn.Sequential(Block(torch.tanh), Block(torch.sigmoid)), torch.randn(5, 8, dtype=dtype)
    plain = copy.deepcopy(model).to(dtype)
    mesh = MeshContext(Layout.fit(dist.get_world_size() if sizes else 1, **sizes), torch.device("cpu"))
    config = ParallelConfig(compile_blocks=True, compute_dtype=dtype)
    with (
        pytest.MonkeyPatch.context() as patch,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        patch.setattr(compiled, "_BACKEND", backend.compile)
        weights = distribute(
            model, list(model), mesh, config, plan=derive_plan(model, list(model), mesh.layout)
        )
        weights.after_update()
        weights.before_micro_batch(last=True)
        model(x).sum().backward()
        weights.finish_gradients()
        runs = backend.runs
        torch.testing.assert_close(model(x), plain(x))
    (mesh.dp.size * plain(x).sum()).backward()
    expected = torch.cat([parameter.grad.flatten() for parameter in plain.parameters()]).float().norm()
    assert weights.gradient_norm()[0] == pytest.approx(expected.item(), rel=1e-5)
    return [str(one.message) for one in caught if "compiled blocks" in str(one.message)], backend.runs > runs


def test_right_blocks_stay_compiled():
    assert train(Backend()) == ([], True)


@pytest.mark.parametrize(
    ("operator", "backward", "shape", "dtype", "factor"),
    [
        pytest.param("sigmoid", False, (5, 8), torch.float32, 1.01, id="a later block"),
        pytest.param("tanh", True, (24, 8), torch.float32, 1.01, id="a weight's gradient"),
        pytest.param("tanh", True, (5, 8), torch.bfloat16, 1.07, id="bf16"),
    ],
)
def test_a_wrong_result_turns_compilation_off(operator, backward, shape, dtype, factor):
    backend = Backend(lambda: lambda out: out * factor if out.shape == shape else out, operator, backward)
    (said,), still_compiled = train(backend, dtype)
    assert "other results" in said and not still_compiled


def _with_a_failure_on_rank_1():
    def fail():
        raise RuntimeError("no compiler")

    spoil = fail if dist.get_rank() == 1 else None
    return [
        train(Backend(spoil), dp_shard=1),
        train(Backend(spoil, "sigmoid"), tp=2),
        train(Backend(spoil, "tanh", backward=True), tp=2),
    ]


def test_ranks_fall_back_together_when_one_cannot_compile():
    first, second = run_ranks(2, _with_a_failure_on_rank_1)
    assert first == second
    for (said,), still_compiled in first:
        assert "on rank 1" in said and not still_compiled
