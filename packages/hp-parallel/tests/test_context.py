import torch
from hypothesis import given
from hypothesis import strategies as st

from hp_mesh import Axis
from hp_parallel import ContextCut, attend, document_ranges


def cuts(lengths, ranks):
    bounds = torch.tensor([0, *lengths, ranks - sum(lengths) % ranks]).cumsum(0)
    return bounds, [ContextCut(bounds, Axis(ranks, rank)) for rank in range(ranks)]


@given(
    lengths=st.lists(st.integers(1, 25), min_size=1, max_size=5),
    ranks=st.integers(1, 5),
    chunk=st.sampled_from([None, 4]),
    window=st.sampled_from([None, 3]),
)
def test_the_ranks_parts_make_up_the_whole_attention(lengths, ranks, chunk, window):
    bounds, parts = cuts(lengths, ranks)
    query, key, value = torch.randn(3, bounds[-1], 3, 8)
    ranges = document_ranges(bounds, chunk=chunk)
    whole, everything = attend(query, key, value, ranges, window=window), torch.arange(bounds[-1])
    assert torch.equal(torch.cat([cut.tokens for cut in parts]).sort().values, everything)
    for cut in parts:
        assert len(cut.tokens) == bounds[-1] // ranks
        found = attend(query[cut.tokens], key, value, cut.ranges(ranges), window=window)
        torch.testing.assert_close(found, whole[cut.tokens])
        held, rows = cut.rows(everything)
        assert torch.equal(cut.tokens[rows], held)


def test_attention_work_is_balanced():
    bounds, parts = cuts([1001, 37, 412], 4)
    keys_seen = torch.cat([torch.arange(1, length + 1) for length in bounds.diff()])
    work = [keys_seen[cut.tokens].sum() for cut in parts]
    assert max(work) < 1.01 * min(work)
