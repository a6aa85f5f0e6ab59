"""A CPU's replay against torch itself, on other values than it was captured with."""

import pytest
import torch
import torch.nn.functional as F

from hp_kernels import FourBit, can_capture, capture, fused_rms_norm, quantized_matmul


def scattered(x, y):
    order = y[:, 0, 0].float().sort().indices
    out = torch.empty_like(x)
    out[order] = x
    return out


def routed(x, y):
    counts = x.flatten(0, 1)[:, 0].float().clamp(-1.9, 1.9).histc(3, -2, 2)
    return torch._grouped_mm(
        x[..., :32].contiguous().flatten(0, 1),
        y[:3, :4, :32].contiguous().repeat(1, 2, 1).mT,
        counts.cumsum(0, dtype=torch.int32),
    )


def changed_in_place(x, _):
    total = torch.tensor([1.0])
    total += x[0, 0, 0]
    return x.clone().mul_(total).transpose(0, 1).add_(1, alpha=3)


IN_KERNELS = {
    "arithmetic": lambda x, y: (
        x * y[0] - y[:, :1] / 3 + 2,
        -x.mT,
        x.float().sub(y, alpha=0.5),
        1 / (y * y + 1),
    ),
    "functions": lambda x, _: [
        f(x) for f in (torch.exp, torch.sigmoid, F.silu, torch.tanh, F.softplus, torch.cos, torch.sin, F.relu)
    ],
    "powers": lambda x, _: [
        x**2,
        (x * x).sqrt(),
        (x * x + 1).rsqrt(),
        F.gelu(x, approximate="tanh"),
        x.clamp(max=0.2),
    ],
    "small tanh": lambda x, _: [(x / 1e4).tanh() * 1e4],
    "copies": lambda x, y: (
        torch.cat([x[..., 20:], y[..., ::2]], -1),
        x.permute(2, 0, 1).contiguous(),
        x.float(),
        torch.zeros_like(x),
    ),
    "sums": lambda x, _: (
        x.sum(1),
        x.mean(-1, keepdim=True),
        x.mT.sum(-1),
        x[..., :3].sum(-1),
        x.sum(0, dtype=torch.float32),
    ),
    "softmax": lambda x, _: (x.softmax(-1), x.softmax(1)),
    "norms": lambda x, y: (F.layer_norm(x, [37], y[0, 0], y[0, 1]), fused_rms_norm(x, y[0, 0], 1e-5)),
    "matmuls": lambda x, y: (F.linear(x, y[0], y[0, 0, :5]), x[:, :1] @ y.mT, x[..., :1] @ y[:, :1]),
    "convolution": lambda x, y: [F.conv1d(x[..., :6], y[0, :, None, :4], y[1, :, 0], groups=5)],
    "whole numbers": lambda x, _: [
        (at := x.float().topk(3).indices) // 2 + torch.arange(3),
        (at - 9) // 4,
        at.int(),
        at * x[..., :3],
    ],
    "rows": lambda x, y: (
        F.embedding(at := y[0, :, :4].float().topk(2).indices, x[0].clone()),
        x[at.flatten()],
        scattered(x, y),
        x.index_select(0, at[0]),
    ),
    "sorting": lambda x, _: (*x.sort(stable=True), x.topk(4, largest=False).values),
    "experts": lambda x, y: [routed(x, y)],
    "in place": lambda x, y: [changed_in_place(x, y)],
}


def in_torch(x, y):
    return (
        x.erf() + 1,
        *(x * 2).max(-1),
        x.clone().masked_fill_(y > 0, 0) * 2,
        x[0] @ y[0].mT.contiguous(),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [*IN_KERNELS, "in torch"])
@torch.no_grad()
def test_a_replay_computes_what_torch_does(name, dtype):
    function, generator = IN_KERNELS.get(name, in_torch), torch.Generator().manual_seed(0)
    first, second = (
        [torch.randn(4, 5, 37, generator=generator).to(dtype) for _ in range(2)] for _ in range(2)
    )
    assert can_capture(torch.device("cpu"))
    function(*first)
    replay = capture(lambda: function(*first), first)
    assert bool(set(replay.in_torch) - {"aten.repeat.default"}) == (name == "in torch"), replay.in_torch
    assert replay.bind(second)
    for _ in range(2):
        torch.testing.assert_close(
            list(replay()),
            list(function(*second)),
            **{} if dtype.itemsize > 2 else {"atol": 1e-2, "rtol": 1.6e-2},
        )


def test_large_tensors_are_shared_among_threads():
    x = torch.zeros(3, 20_001)
    replay = capture(lambda: [(x + 1).mT.contiguous(), x.mean(0), x.mean(1)], [x])
    x.normal_()
    torch.testing.assert_close(replay(), [(x + 1).mT, x.mean(0), x.mean(1)])


@pytest.mark.parametrize(
    "step", [lambda x: x * x.sum().item(), lambda x: x[x > 0], lambda x: x * x.tolist()[0], torch.rand_like]
)
def test_a_step_that_depends_on_the_host_is_refused(step):
    x = torch.ones(3)
    with pytest.raises(NotImplementedError, match="on the host"):
        capture(lambda: [step(x)], [x])


def test_a_replay_refuses_other_shapes_and_indices_out_of_range():
    table, index = torch.ones(4, 3), torch.zeros(2, dtype=torch.int64)
    replay = capture(lambda: [table[index]], [table, index])
    assert not replay.bind([torch.ones(5, 3), index]) and replay.bind([table, index + 4])
    with pytest.raises(IndexError):
        replay()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("quantized_from", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("nested_block", [0, 256])
def test_a_replay_decodes_four_bit_weights_as_bitsandbytes_does(dtype, quantized_from, nested_block):
    stored = FourBit((131, 192), quantized_from, nested_block=nested_block)
    packed, x = stored.encode(torch.randn(stored.shape)), torch.zeros(192, 192, dtype=dtype)
    replay = capture(lambda: [quantized_matmul(x, packed, stored, transposed=True)], [x, packed])
    x.copy_(torch.eye(192))
    assert not replay.in_torch
    torch.testing.assert_close(replay()[0].T, stored.decode(packed, dtype), rtol=3e-7, atol=0)
