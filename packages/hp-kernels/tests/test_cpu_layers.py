import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from cpp import need_a_compiler, untried, with_lanes
from hypothesis import given
from hypothesis import strategies as st

import hp_kernels
from hp_kernels.attention import tiled
from hp_kernels.cpu import matmul, tokenwise
from hp_mesh import Kernels


@pytest.fixture(scope="module", params=[4, 8, 16, "torch"])
def lanes(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "torch":
            patch.setattr(tokenwise, "_is_supported", lambda *_, **__: False)
        else:
            kernels = with_lanes(tokenwise.KERNELS, request.param, tmp_path_factory.mktemp("lanes"))
            patch.setattr(tokenwise, "KERNELS", kernels)
            assert untried(tokenwise.CHECK).passes()
        yield


def assert_alike(ours, theirs, tensors):
    """`theirs` runs in fp64."""
    narrow = [tensor.requires_grad_() for tensor in tensors]
    wide = [tensor.detach().double().requires_grad_() for tensor in tensors]
    found, expected = ours(*narrow), theirs(*wide)
    grad_output = torch.randn_like(found)
    pairs = zip(
        (found, *torch.autograd.grad(found, narrow, grad_output)),
        (expected, *torch.autograd.grad(expected, wide, grad_output.double())),
        strict=True,
    )
    for a, b in pairs:
        assert (a - b).norm() <= (2e-6 if a.dtype == torch.float32 else 2e-2) * (b.norm() + 1)


def usual_rope(q, k, cos, sin):
    halves = (x.chunk(2, -1) for x in (q, k))
    return [
        x * cos[:, None] + torch.cat([-b, a], -1) * sin[:, None]
        for x, (a, b) in zip((q, k), halves, strict=True)
    ]


@given(
    count=st.sampled_from([0, 1, 33, 300]),
    width=st.sampled_from([2, 6, 16, 70]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    threads=st.sampled_from([1, 3]),
)
def test_norms_gates_and_rope_are_torchs(lanes, count, width, dtype, threads):
    torch.set_num_threads(threads)
    x, up = ((3 * torch.randn(width, count)).to(dtype).T for _ in range(2))
    weight = torch.randn(width).to(dtype)
    assert_alike(
        lambda x, w: hp_kernels.fused_rms_norm(x, w, 0.1),
        lambda x, w: F.rms_norm(x, [width], w, 0.1),
        (x, weight),
    )
    for kind, plain in (("silu", F.silu), ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh"))):
        assert_alike(
            lambda x, up, kind=kind: hp_kernels.fused_gated_activation(x, up, kind),
            lambda x, up, f=plain: f(x) * up,
            (x, up),
        )
        assert_alike(lambda x, kind=kind: hp_kernels.fused_gated_activation(x, None, kind), plain, (x,))
    cos, sin = torch.randn(2, 1, count, width).to(dtype)
    assert_alike(
        lambda q, k: torch.cat(hp_kernels.fused_rope(usual_rope, q, k, cos, sin), 1),
        lambda q, k: torch.cat(usual_rope(q, k, cos.double(), sin.double()), 1),
        [torch.randn(1, heads, count, width).to(dtype) for heads in (3, 1)],
    )


def test_gates_take_huge_values_and_pass_a_nan_on(lanes):
    x = torch.tensor([-1e6, -100, 0, 100, 1e6, torch.nan])
    for kind in ("silu", "gelu_tanh"):
        torch.testing.assert_close(tokenwise.gated(x, None, kind), x.relu(), equal_nan=True)
        gradient = tokenwise.gated_backward(torch.ones(6), x, None, kind)[0]
        torch.testing.assert_close(gradient, torch.tensor([0, 0, 0.5, 1, 1, torch.nan]), equal_nan=True)


def test_an_input_changed_in_place_is_kept_and_not_made_again():
    def layer(norm, linear):
        return lambda x, w, matrix: linear(norm(x, w).mul_(2), matrix, None)

    assert_alike(
        layer(lambda x, w: hp_kernels.fused_rms_norm(x, w, 0.1), hp_kernels.fused_linear),
        layer(lambda x, w: F.rms_norm(x, [8], w, 0.1).clone(), F.linear),
        (torch.randn(5, 8), torch.randn(8), torch.randn(3, 8)),
    )


@pytest.mark.parametrize("kernel", ["_cpp_gated", "_cpp_rms_norm", "rope"])
def test_wrong_kernels_are_found(kernel, monkeypatch):
    need_a_compiler()
    real = getattr(tokenwise, kernel)
    monkeypatch.setattr(tokenwise, kernel, lambda *args, **kwargs: 1.001 * real(*args, **kwargs))
    with pytest.warns(UserWarning, match="CPU kernels are off.*other results"):
        assert not untried(tokenwise.CHECK).passes()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere there is nothing to mend")
@pytest.mark.parametrize("modules", [[tiled], [tiled, tokenwise, matmul]])
def test_a_missing_compiler_gives_one_warning(modules, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("HP_CACHE", str(tmp_path))
    with warnings.catch_warnings(record=True, action="default") as caught:
        for module in modules:
            monkeypatch.setattr(module, "KERNELS", Kernels(module.KERNELS._source))
            assert not untried(module.CHECK).passes()
    (warning,) = caught
    assert "CPU kernels are off, which is slower: there is no no-such-compiler" in str(warning.message)


@pytest.mark.filterwarnings("error:CPU kernels are off")
@given(
    sizes=st.tuples(
        st.sampled_from([1, 4, 35]), st.sampled_from([8, 392, 1544, 3200]), st.sampled_from([8, 40, 104])
    ),
    transposed=st.booleans(),
    start=st.sampled_from([None, "row", "whole"]),
)
def test_the_own_matmul_is_torchs_with_any_threads(sizes, transposed, start):
    need_a_compiler()
    assert matmul.KERNELS.fault is None
    if not matmul.CHECK.passes():
        pytest.skip("this CPU keeps torch's matmul")
    (m, k, n), found = sizes, []
    a, b = torch.randn(k, m).T, torch.randn(n, k + 8)[:, :k].T if transposed else torch.randn(k, n + 8)[:, :n]
    added = start and torch.randn((n,) if start == "row" else (m, n))
    for threads in (1, 3):
        torch.set_num_threads(threads)
        found.append(matmul._cpp_addmm(start and added.clone(), a, b))
    exact = a.double() @ b.double() + (added if start else 0)
    assert torch.equal(*found)
    assert (found[0] - exact).norm() <= 1e-6 * exact.norm()


@pytest.mark.parametrize(
    ("rows", "depth", "start"), [(1, 256, None), (7, 272, (301,)), (18, 256, (18, 301)), (5, 264, None)]
)
def test_a_few_tokens_times_a_large_weight_is_torchs_product(rows, depth, start):
    a, weight, added = torch.randn(rows, depth), torch.randn(301, depth), start and torch.randn(start)
    found = matmul.addmm(start and added.clone(), a, weight.T)
    torch.testing.assert_close(found, a @ weight.T + (added if start else 0), atol=1e-4, rtol=1e-5)
    assert found.is_contiguous()
