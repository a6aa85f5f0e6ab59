"""A tree of prefixes holds the same targets, after the same tokens, in fewer rows."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hp_data import Attachment, Packing, Sample, pack

# Two tokens make twins, prefixes and nested branches common.
texts = st.lists(st.lists(st.integers(1, 2), min_size=2, max_size=9), min_size=1, max_size=12)
packings = st.builds(
    Packing,
    max_tokens=st.none() | st.integers(2, 30),
    max_samples=st.none() | st.integers(1, 4),
    alone_above=st.none() | st.integers(2, 9),
    equal_counts=st.booleans(),
    min_count=st.integers(0, 3),
    length_multiple=st.integers(1, 3),
    equal_lengths=st.booleans(),
    min_shared=st.integers(1, 4),
)


def made_up(rows):
    return [
        Sample(np.array(ids, np.int32), np.arange(len(ids), dtype=np.float32) * (r + 1) % 3, r, r % 2)
        for r, ids in enumerate(rows)
    ]


def contexts(batch):
    """For each row, all of its document's tokens up to it."""
    found, document = [], ()
    for (start, end), shared in zip(pairwise(batch.bounds.tolist()), batch.shared.tolist(), strict=True):
        document = (*document[:shared], *batch.input_ids[start:end].tolist())
        found += [document[: at + 1] for at in range(shared, len(document))]
    return found


def computed(samples, packing, ranks=1):
    per_rank = (pack(samples, packing, rank=rank, ranks=ranks) for rank in range(ranks))
    return [[len(batch.input_ids) for batch in batches] for batches in per_rank]


@given(texts, packings, st.integers(1, 4))
def test_each_target_keeps_its_context_and_weight_within_the_limits(rows, packing, ranks):
    samples, found, expected = made_up(rows), Counter(), Counter()
    for sample in samples:
        for at in np.flatnonzero(sample.weights):
            expected[tuple(sample.input_ids[:at]), sample.input_ids[at], sample.source] += sample.weights[at]
    per_rank = [pack(samples, packing, rank=rank, ranks=ranks) for rank in range(ranks)]
    assert len(set(map(len, per_rank))) == 1 or not packing.equal_counts
    for batch in (batch for batches in per_rank for batch in batches):
        seen = contexts(batch)
        assert batch.positions.tolist() == [len(context) - 1 for context in seen]
        columns = (batch.loss_positions, batch.targets, batch.sources, batch.weights)
        for row, target, source, weight in zip(*(column.tolist() for column in columns), strict=True):
            found[seen[row], target, source] += weight
        if batch.documents > 1:
            assert batch.bounds[batch.documents] <= (packing.max_tokens or np.inf)
            assert batch.documents <= (packing.max_samples or np.inf)
            assert max(map(len, batch.samples)) <= (packing.alone_above or np.inf)
    assert +found == expected
    assert sorted(s.record for bs in per_rank for b in bs for s in b.samples) == list(range(len(rows)))


@given(texts)
def test_without_limits_nothing_is_computed_twice(rows):
    (batch,) = pack(made_up(rows), Packing(min_shared=1))
    assert len(batch.input_ids) == len({tuple(ids[: at + 1]) for ids in rows for at in range(len(ids))})
    targets = list(
        zip(batch.loss_positions.tolist(), batch.targets.tolist(), batch.sources.tolist(), strict=True)
    )
    assert len(set(targets)) == len(targets)


def families(count, members, prompt=100, answer=10):
    return made_up([[f] * prompt + [50 + m] * answer for m in range(members) for f in range(count)])


def test_relatives_stay_together_on_ranks_and_in_micro_batches():
    assert computed(families(2, 4), Packing(min_shared=16), ranks=2) == [[140], [140]]
    assert computed(families(3, 4), Packing(min_shared=16, max_tokens=270)) == [[140] * 3]


def test_one_family_is_spread_evenly():
    assert computed(families(1, 8), Packing(min_shared=16), ranks=4) == [[120]] * 4


def test_a_short_common_run_is_computed_again():
    rows = [[1] * 20 + [4] * 9, [1] * 20 + [2] * 5 + [3], [1] * 20 + [2] * 5 + [5]]
    assert pack(made_up(rows), Packing(min_shared=16))[0].shared.tolist() == [0, 20, 20]
    assert pack(made_up(rows), Packing(min_shared=1))[0].shared.tolist() == [0, 20, 25]


def test_prefixes_match_only_as_far_as_their_media_do():
    cat, dog = Attachment("image", 2, "cat"), Attachment("image", 2, "dog")
    samples = made_up([[1, 9, 9, 2, 9, 9, end] for end in (3, 4, 5)])
    samples = [
        replace(s, media=m) for s, m in zip(samples, [(cat, cat), (cat, dog), (dog, dog)], strict=True)
    ]
    (batch,) = pack(samples, Packing(min_shared=1, media_tokens={9}))
    assert batch.shared.tolist() == [0, 4, 1]
    assert batch.media == ((0, cat), (0, cat), (1, dog), (2, dog), (2, dog))
    with pytest.raises(ValueError, match="media_tokens"):
        pack(samples, Packing(min_shared=1))


@given(texts, packings, st.integers(1, 4), st.booleans())
def test_target_index_gives_each_sample_its_own_targets_back(rows, packing, ranks, sharing):
    samples, packing = made_up(rows), packing if sharing else replace(packing, min_shared=None)
    samples += [samples[0], replace(samples[-1])]
    batches = [batch for rank in range(ranks) for batch in pack(samples, packing, rank=rank, ranks=ranks)]
    assert sorted(id(sample) for batch in batches for sample in batch.samples) == sorted(map(id, samples))
    for batch in batches:
        own = [(s, at) for s in batch.samples for at in np.flatnonzero(s.weights)]
        index, seen = batch.target_index, contexts(batch)
        assert index.dtype == torch.int64
        assert [seen[row] for row in batch.loss_positions[index]] == [
            tuple(s.input_ids[:at]) for s, at in own
        ]
        assert batch.targets[index].tolist() == [s.input_ids[at] for s, at in own]
        assert batch.sources[index].tolist() == [s.source for s, _ in own]
        weights = torch.tensor([float(s.weights[at]) for s, at in own])
        assert torch.equal(torch.zeros_like(batch.weights).index_add(0, index, weights), batch.weights)
