import pytest
import torch
import torch.nn.functional as F
from cpp import need_a_compiler, untried, with_lanes
from hypothesis import given
from hypothesis import strategies as st

from hp_kernels import decode_attention
from hp_kernels.attention import decode


@pytest.fixture(scope="module", params=[4, 8, 16])
def lanes(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            decode, "KERNELS", with_lanes(decode.KERNELS, request.param, tmp_path_factory.mktemp("lanes"))
        )
        yield


@given(
    queries=st.sampled_from([1, 2, 3, 4, 9]),
    keys=st.sampled_from([1, 16, 67]),
    widths=st.sampled_from([(2, 2), (24, 10), (64, 64), (512, 512)]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_it_is_torchs_attention_whatever_the_batch(lanes, queries, keys, widths, dtype):
    query, scale = torch.randn(3, queries, 2, widths[0]).to(dtype).transpose(1, 2), widths[0] ** -0.5
    key, value = (torch.randn(4, 2, keys + 5, width).to(dtype)[:3, :, :keys] for width in widths)
    length = (keys + 1) // 2
    bias = torch.randn(3, 1, 1, keys).to(dtype)
    bias[0, ..., length:] = -torch.inf
    expected = F.scaled_dot_product_attention(*(x.double() for x in (query, key, value, bias)), scale=scale)
    key[0, :, length:] = value[0, :, length:] = torch.nan
    found = decode_attention(query, key, value, bias, scale)
    torch.testing.assert_close(found, expected.to(dtype))
    alone = decode_attention(
        query[:1], key[:1, :, :length], value[:1, :, :length], bias[:1, ..., :length], scale
    )
    assert torch.equal(alone, found[:1])


def test_what_the_kernel_cannot_read_is_left_to_the_caller():
    x, bias, wide = torch.randn(2, 2, 4, 4), torch.zeros(2, 1, 1, 4), torch.randn(2, 2, 4, 513)
    for tensors in ((x, x.mT, x, bias), (x, x, x, bias[:1]), (x, x, x.bfloat16(), bias), (x, x, wide, bias)):
        assert decode_attention(*tensors, 1) is None


def test_a_wrong_kernel_is_found(monkeypatch):
    need_a_compiler()
    real = decode._attend
    monkeypatch.setattr(decode, "_attend", lambda *arguments: 1.001 * real(*arguments))
    with pytest.warns(UserWarning, match="CPU kernels are off.*other results"):
        assert not untried(decode.CHECK).passes()
