from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from hp_losses import (
    VocabShard,
    chunked_cross_entropy,
    cross_entropy,
    moe_balance_loss,
    multi_token_rows,
    multi_token_scales,
    nll_loss,
)
from hp_testkit.ranks import run_ranks


def shard_of(sizes):
    shard = VocabShard.of(sizes[dist.get_rank()], dist.group.WORLD)
    return shard, slice(shard.start, shard.start + sizes[dist.get_rank()])


def like_torch(sizes):
    shard, columns = shard_of(sizes)
    logits, target = (30 * torch.randn(2, 6, 11)).requires_grad_(), torch.randint(11, (2, 6))
    target[0, 0], target[1, 1] = -100, 3
    cases = product((None, torch.rand(11)), (-100, 3), ("none", "sum", "mean"), (0.0, 0.2, None))
    for weight, ignore_index, reduction, smoothing in cases:
        ours, theirs = (nll_loss, F.nll_loss) if smoothing is None else (cross_entropy, F.cross_entropy)
        options = {"weight": weight, "ignore_index": ignore_index, "reduction": reduction}
        options |= {"label_smoothing": smoothing} if smoothing else {}
        labels, mine = target.where(target >= 0, ignore_index), logits[..., columns]
        found, expected = (
            ours(mine, labels, shard, **options),
            theirs(logits.movedim(-1, 1), labels, **options),
        )
        slope = torch.rand_like(expected)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)
        gradients = (
            torch.autograd.grad(found, mine, slope)[0],
            torch.autograd.grad(expected, logits, slope)[0],
        )
        torch.testing.assert_close(gradients[0], gradients[1][..., columns], atol=1e-4, rtol=1e-4)
    with pytest.raises((IndexError, RuntimeError)):
        cross_entropy(mine, torch.full_like(target, 11), shard)


@pytest.mark.parametrize("sizes", [(4, 4, 3), (10, 0, 1)])
def test_vocab_parallel_losses_have_torchs_semantics(sizes):
    run_ranks(3, like_torch, sizes)


def fused_head(sizes):
    shard, rows = shard_of(sizes)
    hidden, head, bias, values = (
        torch.randn(*shape, requires_grad=True) for shape in ((9, 8), (11, 8), (11,), (9, 2))
    )
    targets, weights, ids = torch.randint(11, (9,)), torch.rand(9), torch.tensor([1, 10])
    logits = 4 * (F.linear(hidden, head, bias).index_add(1, ids, values) * 0.5 / 4).tanh()
    per_row = F.cross_entropy(logits, targets, reduction="none", label_smoothing=0.1)
    z_term = 0.05 * logits.logsumexp(-1).square() @ weights
    found = chunked_cross_entropy(
        *(hidden, head[rows], targets, weights),
        **{"bias": bias[rows], "added": (ids, values), "scale": 0.5, "softcap": 4.0, "chunk_rows": 4},
        **{"label_smoothing": 0.1, "z_loss": 0.05, "shard": shard if len(sizes) > 1 else None},
    )
    torch.testing.assert_close(tuple(found), (per_row @ weights + z_term, per_row, z_term))
    unfused = cross_entropy(
        logits[:, rows], targets, shard, reduction="none", label_smoothing=0.1, z_loss=0.05
    )
    torch.testing.assert_close(unfused @ weights, found.total)
    shares = torch.autograd.grad(found.total, (hidden, head, bias, values))
    for share in shares:
        dist.all_reduce(share)
    torch.testing.assert_close(
        shares, torch.autograd.grad(per_row @ weights + z_term, (hidden, head, bias, values))
    )


@pytest.mark.parametrize("sizes", [(11,), (7, 4)])
def test_the_chunked_head_takes_shards_smoothing_and_z_loss(sizes):
    run_ranks(len(sizes), fused_head, sizes)


def balance_of_cut_documents():
    scores, documents = torch.rand(2, 10, 4), torch.tensor([0] * 3 + [1] * 5 + [2] * 2)
    chosen, weights, expected = scores.topk(2).indices, torch.tensor([1.0, 2.0, 0.0]), 0
    for layer, document in product(range(2), range(3)):
        own = documents == document
        load = chosen[layer, own].flatten().bincount(minlength=4) * 4 / (2 * own.sum())
        expected += weights[document] * load @ F.normalize(scores[layer, own], p=1, dim=-1).mean(0)
    mine = torch.arange(10).chunk(2)[dist.get_rank()]
    found = moe_balance_loss(
        scores[:, mine], chosen[:, mine], documents[mine], weights, groups=[dist.group.WORLD]
    )
    dist.all_reduce(found)
    torch.testing.assert_close(found, expected)


def test_the_balance_loss_is_by_document_wherever_its_tokens_lie():
    run_ranks(2, balance_of_cut_documents)


def test_prediction_at_a_depth_stays_inside_its_document():
    positions, loss_positions = torch.tensor([0, 1, 2, 3, 0, 1, 2]), torch.tensor([1, 2, 4, 5])
    found = [[t.tolist() for t in multi_token_rows(positions, loss_positions, depth)] for depth in (1, 2)]
    assert found == [[[0, 1, 3], [0, 1, 4]], [[1], [0]]]
    weights = [torch.tensor([0, 0, 1, 0.5]), torch.tensor([0, 1, 1.0])]
    assert multi_token_scales(weights, 3) == pytest.approx([1 / (3 * 2.5), 1 / (3 * 0.5), 0])
