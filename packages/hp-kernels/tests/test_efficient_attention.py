"""The backend for older GPUs, with a stand-in for the kernel under torch's own operators."""

import pytest
import torch
import torch.nn.functional as F
from cpp import untried

from hp_kernels import attend, document_ranges
from hp_kernels.attention import efficient, flash, op, varlen
from hp_kernels.attention.schedule import schedule

pytestmark = pytest.mark.filterwarnings("error:memory-efficient attention is off")


def scores(q, k, mask_type, scale):
    """The kernel's contract: [1, tokens, heads, width], equal heads, and a mask from the first query."""
    assert q.shape[2] == k.shape[2] and mask_type in (0, 1)
    hidden = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).triu(1) & bool(mask_type)
    return (torch.einsum("bqhd,bkhd->bhqk", q, k) * scale).masked_fill(hidden, -torch.inf)


@pytest.fixture
def launches(monkeypatch):
    seen = []

    def forward(q, k, v, *rest, scale):
        seen.append(rest[6])
        own = scores(q, k, rest[6], scale)
        lse = F.pad(own.logsumexp(-1), (0, -q.shape[1] % 32), value=torch.nan)
        return torch.einsum("bhqk,bkhd->bqhd", own.softmax(-1), v), lse, torch.empty(0), torch.empty(0), 0, 0

    def backward(grad_output, q, k, v, _, out, *rest, scale):
        lse, mask_type = rest[4], rest[8]
        assert lse.shape[2] % 32 == 0 and rest[2:4] == (q.shape[1], k.shape[1])
        p = (scores(q, k, mask_type, scale) - lse[..., : q.shape[1], None]).exp()
        baseline = (grad_output * out).sum(-1).transpose(1, 2)[..., None]
        d_scores = p * (torch.einsum("bqhd,bkhd->bhqk", grad_output, v) - baseline) * scale
        dk, dv = (torch.einsum("bhqk,bqhd->bkhd", a, b) for a, b in ((d_scores, q), (p, grad_output)))
        return torch.einsum("bhqk,bkhd->bqhd", d_scores, k), dk, dv, torch.empty(0)

    def switch():
        monkeypatch.setattr("hp_kernels.attention.tiled.is_supported", lambda *_: False)
        monkeypatch.setattr(efficient, "takes", lambda *_: True)
        monkeypatch.setattr(efficient, "CHECKS", {key: untried(one) for key, one in efficient.CHECKS.items()})
        # A CPU joins short ranges.
        monkeypatch.setattr(op, "schedule", lambda *given: schedule(*given[:-1], False))
        return seen

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_efficient_attention_forward", forward, "CPU")
        library.impl("_efficient_attention_backward", backward, "CPU")
        yield switch


def test_documents_with_a_shared_prefix_get_the_same_result(launches):
    ranges = document_ranges(torch.tensor([0, 40, 47, 80]), shared=torch.tensor([0, 9, 0]))
    *inputs, slope = (torch.randn(80, heads, 16, requires_grad=True) for heads in (4, 2, 2, 4))

    def results():
        out = attend(*inputs, ranges)
        return out, *torch.autograd.grad(out, inputs, slope)

    expected, seen = results(), launches()
    torch.testing.assert_close(results(), expected)
    assert len(seen) == 2 + len(ranges)  # The first two are the self-check's.


@pytest.mark.parametrize(
    ("capability", "head_dim", "taken"), [((7, 5), 64, True), ((8, 0), 256, False), ((9, 0), 512, True)]
)
def test_it_takes_older_gpus_and_wide_heads(monkeypatch, capability, head_dim, taken):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(efficient, "takes", efficient.takes.__wrapped__)
    case = torch.device("cuda"), torch.float16, head_dim
    assert [backend.takes(*case) for backend in (efficient, flash, varlen)] == [taken, not taken, not taken]
