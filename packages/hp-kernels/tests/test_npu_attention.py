"""Against a stand-in that follows torch_npu's documented conventions. It shows our side of the call only."""

import sys
from types import SimpleNamespace

import pytest
import torch

from hp_kernels.attention import reference
from hp_kernels.attention.backend import AttentionOptions, Saved
from hp_kernels.attention.ranges import AttentionRange


def scores_of(q, k, atten_mask, scale):
    scores = torch.einsum("bsnd,btnd->bnst", q, k.repeat_interleave(q.shape[2] // k.shape[2], 2)) * scale
    return (
        scores
        if atten_mask is None
        else scores.masked_fill(atten_mask[: q.shape[1], : k.shape[1]], -torch.inf)
    )


def mixed(p, v):
    return torch.einsum("bnst,btnd->bsnd", p, v.repeat_interleave(p.shape[1] // v.shape[2], 2))


def fused(q, k, v, head_num, input_layout, atten_mask, sparse_mode, scale=1.0):
    scores = scores_of(q, k, atten_mask, scale)
    most = scores.amax(-1, keepdim=True)
    total = (scores - most).exp().sum(-1, keepdim=True)
    return mixed(scores.softmax(-1), v), most.repeat(1, 1, 1, 8), total.repeat(1, 1, 1, 8), None


def fused_grad(q, k, v, dy, *, atten_mask, softmax_max, softmax_sum, attention_in, scale_value=1.0, **_):
    q, k, v = (tensor.requires_grad_() for tensor in (q, k, v))
    p = (scores_of(q, k, atten_mask, scale_value) - softmax_max[..., :1]).exp() / softmax_sum[..., :1]
    out = mixed(p, v) - p.sum(-1).transpose(1, 2)[..., None] * attention_in
    return torch.autograd.grad(out, (q, k, v), dy)


@pytest.mark.parametrize("causal", [0, 1])
def test_the_call_gives_plain_attention(causal, monkeypatch):
    stand_in = SimpleNamespace(npu_fusion_attention=fused, npu_fusion_attention_grad=fused_grad)
    monkeypatch.setitem(sys.modules, "torch_npu", stand_in)
    from hp_kernels.attention import npu

    q, grad_output, k, v = (torch.randn(9, heads, 8) for heads in (4, 4, 2, 2))
    case = AttentionRange(0, 9, 0, 9, causal, 0, 0), AttentionOptions(scale=0.3)
    out, lse = reference.forward(q, k, v, *case)
    torch.testing.assert_close(npu.forward(q, k, v, causal, 0.3), (out, lse))
    # As if the queries also saw other keys.
    given = (grad_output, Saved(q, k, v, 0.5 * out, lse + 0.4))
    torch.testing.assert_close(npu.backward(*given, causal, 0.3), reference.backward(*given, *case))
