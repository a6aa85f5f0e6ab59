"""The stateful operators against their recurrences, a token and a document at a time, in fp64."""

import random
import sys
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from hp_kernels import (
    SelfCheck,
    causal_conv,
    document_ranges,
    gated_delta_rule,
    gated_linear_attention,
    selective_scan,
)
from hp_kernels.recurrent import cuda, op
from hp_mesh import traits_of


def plain_conv(x, weight, bias, silu=True):
    out = F.conv1d(F.pad(x.T, (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=len(weight)).T
    return F.silu(out) if silu else out


def plain_attention(q, k, v, g, beta=None, *, normalize=False, state=None):
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    if normalize:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    state, out = v.new_zeros(v.shape[1], k.shape[2], v.shape[2]) if state is None else state, []
    for t in range(len(v)):
        state = state * g[t].exp().view(v.shape[1], -1, 1)
        written = v[t] if beta is None else beta[t, :, None] * (v[t] - (k[t, :, None] @ state)[:, 0])
        state = state + k[t, :, :, None] * written[:, None]
        out.append((q[t, :, None] @ state)[:, 0])
    return torch.stack(out) * (1 if beta is None else q.shape[2] ** -0.5), state


def plain_scan(x, dt, a, b, c):
    state, out = torch.zeros_like(a), []
    for t in range(len(x)):
        state = (dt[t, :, None] * a).exp() * state + (dt[t] * x[t])[:, None] * b[t]
        out.append(state @ c[t])
    return torch.stack(out)


def inputs_of(name, tokens):
    """Return the operator, its plain form, and its inputs. Those without the tokens are weights."""
    normal, uniform = torch.randn, torch.rand
    q, k, v = normal(tokens, 2, 8), normal(tokens, 2, 8) / 3, normal(tokens, 6, 5)
    # One head forgets at once, and the others slowly.
    g = -uniform(tokens, 6) * torch.tensor([0.01, 0.1, 0.1, 1, 1, 300])
    if name.startswith("conv"):
        silu = {"silu": name == "conv-silu"}
        return (
            partial(causal_conv, **silu),
            partial(plain_conv, **silu),
            [normal(tokens, 6), normal(6, 4), normal(6)],
        )
    if name == "mamba":
        inputs = [normal(tokens, 6), uniform(tokens, 6), -uniform(6, 4), normal(tokens, 4), normal(tokens, 4)]
        return selective_scan, plain_scan, inputs
    if name == "mamba2":
        return gated_linear_attention, lambda *given: plain_attention(*given)[0], [q, k, v, g]
    normalize = name != "delta-unscaled"
    inputs = [q, k, v, g[..., None] * uniform(tokens, 6, 8) if name == "kda" else g, uniform(tokens, 6)]
    plain = partial(plain_attention, normalize=normalize)
    return partial(gated_delta_rule, normalize=normalize), lambda *given: plain(*given)[0], inputs


def random_pack(seed):
    """Documents that share none, a little, or all of the one before, and may add only a token."""
    rng, paths, shared, bounds = random.Random(seed), [[]], [], [0]
    for own in rng.sample([1, 2, 3, 16, 40, 64, 70], 6):
        shared.append(rng.choice([0, min(2, len(paths[-1])), len(paths[-1]), rng.randint(0, len(paths[-1]))]))
        paths.append([*paths[-1][: shared[-1]], *range(bounds[-1], bounds[-1] + own)])
        bounds.append(bounds[-1] + own)
    return document_ranges(torch.tensor(bounds), shared=torch.tensor(shared)), paths[1:], shared


def assert_equals_plain(name, seed, dtype, tolerance):
    torch.manual_seed(seed)
    ranges, paths, shared = random_pack(seed)
    tokens = paths[-1][-1] + 1
    operator, plain, inputs = inputs_of(name, tokens)
    ours = [x.to(dtype).requires_grad_() for x in inputs]
    theirs = [x.detach().double().requires_grad_() for x in ours]
    documents = (plain(*(x[path] if len(x) == tokens else x for x in theirs)) for path in paths)
    expected = torch.cat([out[prefix:] for out, prefix in zip(documents, shared, strict=True)])
    found, weights = operator(*ours, ranges), torch.randn(expected.shape).to(dtype)
    assert found.dtype == dtype
    found = [found, *torch.autograd.grad(found, ours, weights)]
    expected = [expected, *torch.autograd.grad(expected, theirs, weights.double())]
    for index, (a, b) in enumerate(zip(found, expected, strict=True)):
        assert (a - b).norm() < tolerance * b.norm(), index


NAMES = ["conv", "conv-silu", "mamba", "mamba2", "delta", "delta-unscaled", "kda"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("seed", "dtype", "tolerance", "elements"),
    [(0, torch.float32, 5e-6, 1 << 20), (1, torch.float32, 5e-6, 1), (2, torch.bfloat16, 4e-3, 60_000)],
)
def test_an_operator_equals_its_recurrence_on_each_document(
    name, seed, dtype, tolerance, elements, monkeypatch
):
    monkeypatch.setattr(op, "_ELEMENTS_ON_CPU", elements)
    assert_equals_plain(name, seed, dtype, tolerance)


@pytest.mark.parametrize("name", NAMES)
def test_a_changed_token_changes_no_bit_of_other_documents(name):
    ranges = document_ranges(torch.tensor([0, 30, 45, 60]), shared=torch.tensor([0, 10, 0]))
    operator, _, inputs = inputs_of(name, 60)
    before = operator(*inputs, ranges)
    inputs[2 if "delta" in name or name in ("kda", "mamba2") else 0][[10, 29]] += 1
    changed = (operator(*inputs, ranges) != before).flatten(1).any(1)
    assert changed[10] and not changed[:10].any() and not changed[30:].any()


@pytest.mark.parametrize("options", [{"chunk": 4}, {"two_way": [(1, 3)]}])
def test_ranges_that_are_not_whole_causal_documents_are_refused(options):
    with pytest.raises(ValueError, match="causal ranges of whole documents"):
        causal_conv(
            torch.ones(9, 2), torch.ones(2, 3), None, document_ranges(torch.tensor([0, 9]), **options)
        )


def test_only_the_inputs_are_saved_for_the_backward():
    operator, _, inputs = inputs_of("delta", 300)
    saved, ranges = [], document_ranges(torch.tensor([0, 300]))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes) or x, lambda x: x):
        operator(*(x.requires_grad_() for x in inputs), ranges)
    assert sum(saved) == sum(x.nbytes for x in (*inputs, ranges))


def fla_kernel(*tensors, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu, **options):
    """It does what flash-linear-attention documents."""
    assert tensors[0].dtype == torch.bfloat16 and tensors[0].shape[2] == tensors[2].shape[2]
    assert options.get("scale") == (1 if len(tensors) == 4 else None)
    spans = list(pairwise(cu_seqlens.tolist()))
    states = [None] * len(spans) if initial_state is None else initial_state
    normalize = options.get("use_qk_l2norm_in_kernel", False)
    results = [
        plain_attention(*(x[0, a:b].float() for x in tensors), normalize=normalize, state=state)
        for (a, b), state in zip(spans, states, strict=True)
    ]
    outputs, finals = zip(*results, strict=True)
    return torch.cat(outputs)[None].bfloat16(), torch.stack(finals) if output_final_state else None


@pytest.fixture
def cuda_here(monkeypatch):
    monkeypatch.setattr(cuda, "traits_of", lambda _: traits_of("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    for form in cuda.CHECKS:
        monkeypatch.setitem(cuda.CHECKS, form, SelfCheck("it is off", partial(cuda._trial, form)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["conv-silu", "mamba", "mamba2", "delta", "kda"])
def test_the_cuda_path_hands_states_on_with_stand_ins_for_its_kernels(name, cuda_here, monkeypatch):
    def conv(x, weight, bias, activation):
        return plain_conv(x[0].float(), weight.float(), bias.float(), activation)[None].to(x.dtype), None

    def scan(x, dt, a, b, c):
        x, dt, b, c = (t[0].T.float() for t in (x, dt, b, c))
        return plain_scan(x, dt, a, b, c).T[None].bfloat16()

    for module, names in {
        "fla.modules.causal_conv1d": {"causal_conv1d": conv},
        "fla.ops.simple_gla": {"chunk_simple_gla": fla_kernel},
        "fla.ops.gated_delta_rule": {"chunk_gated_delta_rule": fla_kernel},
        "fla.ops.kda": {"chunk_kda": fla_kernel},
        "mamba_ssm.ops.selective_scan_interface": {"selective_scan_fn": scan},
    }.items():
        monkeypatch.setitem(sys.modules, module, SimpleNamespace(**names))
    assert_equals_plain(name, 3, torch.bfloat16, 8e-3)


def test_a_missing_cuda_kernel_says_how_to_install_it(cuda_here, monkeypatch):
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", None)
    with pytest.warns(UserWarning, match="pip install fla-core"):
        assert_equals_plain("delta", 0, torch.bfloat16, 4e-3)
