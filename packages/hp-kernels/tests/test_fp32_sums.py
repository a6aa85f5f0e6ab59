import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from hp_kernels import sum_gradients_in_fp32

TOKENS = 4096
IDS = torch.randint(4, (TOKENS,), generator=torch.Generator().manual_seed(0))
GRID = torch.linspace(-1, 1, 8192).view(1, 64, 64, 2).bfloat16()
# Each is a function and the shapes of its arguments.
OPERATORS = {
    "layer norm": (lambda x, w, b: F.layer_norm(x, (8,), w, b), (TOKENS, 8), (8,), (8,)),
    "group norm": (lambda x, w, b: F.group_norm(x, 2, w, b), (TOKENS, 8), (8,), (8,)),
    "embedding": (lambda w: F.embedding(IDS.view(2, -1).int(), w, padding_idx=1), (5, 8)),
    "embedding bag": (lambda w: F.embedding_bag(IDS[:, None], w), (4, 8)),
    "rows": (lambda w: w[IDS.view(2, -1) - 2], (4, 8)),
    "columns": (lambda w: w[:, IDS], (8, 4)),
    "elements": (lambda w: w[IDS, IDS.flip(0)], (4, 4)),
    "mask": (lambda w: w[IDS > 0], (TOKENS, 2)),
    "index_select": (lambda w: w.index_select(0, IDS), (4,)),
    "gather": (lambda w: w.gather(1, IDS.repeat(3, 1)), (3, 4)),
    "take": (lambda w: w.take(IDS), (4,)),
    "patches": (lambda x, w, b: F.conv2d(x, w, b, 4), (1024, 3, 8, 8), (8, 3, 4, 4), (8,)),
    "video patches": (F.conv3d, (TOKENS, 3, 2, 2, 2), (8, 3, 2, 2, 2), (8,)),
    "interpolation": (lambda w: F.interpolate(w, (96, 96), mode="bicubic"), (1, 4, 2, 2)),
    "pooling": (lambda w: F.adaptive_avg_pool2d(w, 96), (1, 4, 2, 2)),
    "sampling": (lambda w: F.grid_sample(w, GRID.to(w.dtype), align_corners=True), (1, 4, 2, 2)),
    "padding": (lambda w: F.pad(w, (0, TOKENS), mode="replicate"), (1, 4, 2)),
    "unfold": (lambda w: w.unfold(0, 512, 1), (1024,)),
    "attention": (F.scaled_dot_product_attention, (1, 1, 4 * TOKENS, 8), (1, 1, 16, 8), (1, 1, 16, 8)),
    "many uses": (lambda x, w: torch.stack([row * w for row in x.unbind()]), (512, 8), (8,)),
}


def arguments(shapes, dtype):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).bfloat16().to(dtype).requires_grad_() for shape in shapes]


def gradients(function, given, prepare=sum_gradients_in_fp32):
    prepare(out := function(*given))
    grad_output = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)) + 0.5
    return torch.autograd.grad(out, given, grad_output.bfloat16().to(out.dtype))


def assert_near_fp32(found, function, shapes):
    exact = gradients(function, arguments(shapes, torch.float32), lambda _: None)
    for ours, theirs in zip(found, exact, strict=True):
        assert ours.dtype == torch.bfloat16
        assert (ours - theirs).norm() < 0.005 * theirs.norm()


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("recomputed", [False, True])
def test_a_bf16_gradient_is_rounded_once(name, recomputed):
    function, *shapes = OPERATORS[name]
    run = (lambda *given: checkpoint(function, *given, use_reentrant=False)) if recomputed else function
    assert_near_fp32(gradients(run, arguments(shapes, torch.bfloat16)), function, shapes)


@pytest.mark.parametrize("name", ["layer norm", "embedding", "rows", "many uses"])
def test_fp32_keeps_its_bits(name):
    function, *shapes = OPERATORS[name]
    given = arguments(shapes, torch.float32)
    plain = gradients(function, given, lambda _: None)
    torch.testing.assert_close(gradients(function, given), plain, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["layer norm", "embedding", "rows"])
def test_a_traced_backward_has_the_fp32_sums(name):
    function, *shapes = OPERATORS[name]
    given = arguments(shapes, torch.bfloat16)

    def step(grad_output, *given):
        sum_gradients_in_fp32(out := function(*given))
        return torch.autograd.grad(out, given, grad_output)

    grad_output = torch.randn(function(*given).shape).bfloat16()
    graph = make_fx(step)(grad_output, *given)
    torch.testing.assert_close(graph(grad_output, *given), step(grad_output, *given), rtol=0, atol=0)


def test_a_recomputation_that_such_a_node_sets_off_is_not_changed():
    seen = []

    def block(x):
        seen.append(torch.zeros_like(x[:4, 0]).index_add(0, IDS, x[:, 0]))
        return F.layer_norm(x, (8,))

    gradients(lambda x: checkpoint(block, x, use_reentrant=False), arguments([(TOKENS, 8)], torch.bfloat16))
    assert torch.equal(*seen)


def test_an_error_in_the_backward_leaves_no_mode_behind():
    (x,) = arguments([(4, 8)], torch.bfloat16)
    sum_gradients_in_fp32(out := F.layer_norm(copy := x.clone(), (8,)))
    copy.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        out.sum().backward()
    assert not torch._C._len_torch_dispatch_stack()
