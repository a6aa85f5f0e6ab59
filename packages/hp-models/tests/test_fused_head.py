"""The GPU's head, on a CPU: uncompiled for its arithmetic, and through Inductor's C++ in the slow run."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import hp_models  # noqa: F401  (gives hp-losses the kernel)
from hp_kernels import SelfCheck
from hp_kernels.cross_entropy import op as fused_head
from hp_losses import VocabShard, chunked_cross_entropy
from hp_mesh import traits_of
from hp_testkit.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("error:the fused head is off")
ALL_OPTIONS = {"scale": 0.5, "softcap": 4.0, "label_smoothing": 0.1, "z_loss": 0.01}


def fuse_on_cpu(patch, compiled=lambda function: function):
    patch.setattr(fused_head, "traits_of", lambda _: traits_of("cuda"))
    patch.setattr(fused_head, "_MIN_COLUMNS", 1)
    patch.setattr(fused_head, "_CHECK", SelfCheck(fused_head._CHECK._headline, fused_head._trial))
    if compiled:
        patch.setattr(fused_head, "_compiled", compiled)


def assert_like_cross_entropy(rows, columns=slice(0, 101), shard=None, **options):
    torch.manual_seed(rows)
    hidden, head = torch.randn(rows, 8), torch.randn(101, 8, requires_grad=True)
    targets, weights, cap = torch.randint(101, (rows,)), torch.rand(rows), options.get("softcap")
    logits = hidden @ head.T * options.get("scale", 1)
    logits = cap * (logits / cap).tanh() if cap else logits
    losses = F.cross_entropy(
        logits, targets, reduction="none", label_smoothing=options.get("label_smoothing", 0)
    )
    expected = (losses + options.get("z_loss", 0) * logits.logsumexp(-1).square()) @ weights
    found = chunked_cross_entropy(hidden, head[columns], targets, weights, shard=shard, **options)
    torch.testing.assert_close(found[:2], (expected, losses))
    torch.testing.assert_close(*(torch.autograd.grad(x, head)[0][columns] for x in (found.total, expected)))


@pytest.mark.parametrize("options", [{}, ALL_OPTIONS])
def test_the_fused_step_is_cross_entropy(monkeypatch, options):
    used = []
    fuse_on_cpu(monkeypatch, lambda function: used.append(function) or function)
    assert_like_cross_entropy(7, chunk_rows=3, **options)
    assert used.count(fused_head._write_gradient) == 3  # its check, and two chunks of several rows


def _with_a_shard():
    fuse_on_cpu(pytest.MonkeyPatch())
    columns = (slice(0, 60), slice(60, 101))[dist.get_rank()]
    assert_like_cross_entropy(15, columns, VocabShard(dist.group.WORLD, columns.start, 101), **ALL_OPTIONS)


def test_the_fused_step_takes_a_sharded_vocabulary():
    run_ranks(2, _with_a_shard)


def no_compiler(function):
    raise RuntimeError("no compiler")


def writes_nothing(function):
    return function if function is fused_head._statistics else lambda *_: None


@pytest.mark.parametrize(
    ("compiled", "why"), [(no_compiler, "no compiler"), (writes_nothing, "other results")]
)
def test_a_fused_step_that_fails_its_check_is_not_used(monkeypatch, compiled, why):
    fuse_on_cpu(monkeypatch, compiled)
    with pytest.warns(UserWarning, match=f"the fused head is off.*{why}"):
        assert_like_cross_entropy(9)


@pytest.mark.slow
def test_inductor_compiles_it_once_for_any_rows(monkeypatch):
    from torch._dynamo.utils import counters

    fuse_on_cpu(monkeypatch, None)
    # A GPU's logits have padded rows, as those of the self-check do.
    monkeypatch.setattr("hp_losses.chunked_head._UNALIGNED_IS_SLOW", ("cpu",))
    before = counters["stats"]["unique_graphs"]
    for rows in (15, 40, 3):
        assert_like_cross_entropy(rows, chunk_rows=16, **ALL_OPTIONS)
    assert counters["stats"]["unique_graphs"] - before == 2
