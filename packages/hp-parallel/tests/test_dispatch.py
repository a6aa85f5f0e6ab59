"""The exchange of tokens under expert parallelism."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from hp_mesh import Axis
from hp_parallel.expert_parallel.dispatch import _dispatch_tokens
from hp_testkit.ranks import run_ranks

EXPERTS, WIDTH = 6, 8


def experts(matrices, tokens, chosen, weights):
    return (torch.einsum("ni,nkio->nko", tokens, matrices[chosen]) * weights[..., None]).sum(1)


def inputs(rank, dtype):
    draw, count = torch.Generator().manual_seed(rank), (9, 5)[rank]
    chosen = torch.rand(count, EXPERTS, generator=draw).topk(4).indices
    chosen[0] = torch.tensor([0, 1, 2, 3])
    tokens, weights = (torch.rand(count, n, generator=draw).to(dtype).requires_grad_() for n in (WIDTH, 4))
    return tokens, chosen, weights


def on_a_rank(dtype):
    rank, sent, plain = dist.get_rank(), [], dist.all_to_all_single
    matrices = torch.rand(EXPERTS, WIDTH, WIDTH, generator=torch.Generator().manual_seed(9)).to(dtype)
    ours, theirs = inputs(rank, dtype), inputs(rank, dtype)

    def counting(received, rows, *rest):
        sent.extend([len(rows)] if rows.shape[1:] == (WIDTH,) else [])
        return plain(received, rows, *rest)

    with patch.object(dist, "all_to_all_single", counting):
        own = matrices[3 * rank : 3 * rank + 3]
        found = _dispatch_tokens(
            lambda *given: experts(own, *given), 3, Axis(2, rank, dist.group.WORLD), *ours
        )
        found.square().sum().backward()
    (expected := experts(matrices, *theirs)).square().sum().backward()
    torch.testing.assert_close(
        (found, ours[0].grad, ours[2].grad), (expected, theirs[0].grad, theirs[2].grad)
    )
    return sent[0]


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_a_token_goes_to_each_rank_once_and_gets_its_experts_sum(dtype):
    assert run_ranks(2, on_a_rank, dtype) == [2 * 9, 2 * 5]
