import torch
import torch.distributed as dist

from hp_parallel.data_parallel import gloo
from hp_testkit.ranks import run_ranks

RANKS, EACH = 3, 5


def of_rank(rank):
    return torch.arange(RANKS * EACH, dtype=torch.float32) * 10**rank


def exchanged():
    group, rank = dist.group.WORLD, dist.get_rank()
    whole, part = of_rank(rank), torch.empty(EACH)
    gloo.AllGather()(output_tensor=whole, input_tensor=whole.chunk(RANKS)[rank], group=group)
    gloo.ReduceScatter()(output_tensor=part, input_tensor=of_rank(rank), group=group)
    return whole.tolist(), part.tolist()


def test_three_ranks_gather_each_part_and_get_their_part_of_the_sum():
    gathered = torch.cat([of_rank(rank).chunk(RANKS)[rank] for rank in range(RANKS)]).tolist()
    sums = sum(map(of_rank, range(RANKS))).chunk(RANKS)
    assert run_ranks(RANKS, exchanged) == [(gathered, part.tolist()) for part in sums]
