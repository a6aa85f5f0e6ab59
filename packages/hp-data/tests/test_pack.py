"""Packing loses, doubles and shifts nothing, on any number of ranks."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hp_data import Packing, Sample, deal_records, pack
from hp_data.packing.dealing import deal_in_turn

lengths = st.lists(st.integers(2, 30), min_size=1, max_size=12)
packings = st.builds(
    Packing,
    max_tokens=st.none() | st.integers(2, 50),
    max_samples=st.none() | st.integers(1, 4),
    alone_above=st.none() | st.integers(2, 30),
    equal_counts=st.booleans(),
)


def made_up(sizes):
    """A token says where it stands: 100 x its record + its position."""
    return [
        Sample(100 * r + np.arange(n, dtype=np.int32), np.arange(n, dtype=np.float32) % 3, r, r % 2)
        for r, n in enumerate(sizes)
    ]


@given(lengths, packings, st.integers(1, 4))
def test_each_target_is_predicted_once_from_the_token_before_it(sizes, packing, ranks):
    found = []
    for batch in (b for rank in range(ranks) for b in pack(made_up(sizes), packing, rank=rank, ranks=ranks)):
        before, position = batch.input_ids[batch.loss_positions], batch.positions[batch.loss_positions]
        columns = (batch.records, position, before, batch.targets, batch.weights, batch.sources)
        found += [row for row in zip(*(column.tolist() for column in columns), strict=True) if row[4]]
    assert sorted(found) == [
        (r, at - 1, 100 * r + at - 1, 100 * r + at, at % 3, r % 2)
        for r, size in enumerate(sizes)
        for at in range(size)
        if at % 3
    ]


@given(lengths, packings, st.integers(1, 4))
def test_micro_batches_keep_their_limits(sizes, packing, ranks):
    per_rank = [pack(made_up(sizes), packing, rank=rank, ranks=ranks) for rank in range(ranks)]
    assert len(set(map(len, per_rank))) == 1 or not packing.equal_counts
    for batch in (batch for batches in per_rank for batch in batches):
        documents = [end - start for start, end in pairwise(batch.bounds.tolist())]
        assert batch.positions.tolist() == [at for size in documents for at in range(size)]
        if len(documents) > 1:
            assert sum(documents) <= (packing.max_tokens or np.inf)
            assert len(documents) <= (packing.max_samples or np.inf)
            assert max(documents) <= (packing.alone_above or np.inf)


def test_a_rank_without_samples_gets_padding_that_counts_for_nothing():
    (batch,) = pack(made_up([5]), Packing(equal_counts=True), rank=1, ranks=2)
    assert (set(batch.weights.tolist()), set(batch.records.tolist())) == ({0}, {-1})


def test_ranks_get_even_work():
    samples = made_up([20, 10, 5, 5])
    assert [len(pack(samples, Packing(), rank=rank, ranks=2)[0].input_ids) for rank in (0, 1)] == [20, 20]


def test_a_pipeline_gets_the_micro_batches_that_end_its_step_soonest():
    def sizes(lengths, **needs):
        packing = Packing(max_tokens=1024, min_count=2, equal_lengths=True, **needs)
        return [len(batch.input_ids) for batch in pack(made_up(lengths), packing)]

    assert sizes([200] * 8) == [800] * 2
    assert sizes([200] * 8, idle_batches=1) == [400] * 4  # 5 x 464, against 3 x 864 and 9 x 264
    assert sizes([800, *[200] * 4], idle_batches=1) == [800] * 2  # More would be padding.


@given(lengths, packings, st.integers(1, 3), st.integers(1, 4), st.integers(1, 6))
def test_padding_meets_an_engines_needs_and_is_never_learned(sizes, packing, ranks, stages, multiple):
    needs = {
        "min_count": stages,
        "count_multiple": stages,
        "length_multiple": multiple,
        "equal_lengths": True,
        "idle_batches": stages - 1,
        "batch_cost": 1,
    }
    per_rank = [
        pack(made_up(sizes), replace(packing, **needs), rank=rank, ranks=ranks) for rank in range(ranks)
    ]
    real = []
    for batches in per_rank:
        (length,) = {len(batch.input_ids) for batch in batches}
        assert len(batches) % stages == length % multiple == 0
        for batch in batches:
            documents = batch.bounds.diff().tolist()
            real += documents[: batch.documents]
            assert batch.documents <= (packing.max_samples or len(sizes))
            assert batch.documents < 2 or batch.bounds[batch.documents] <= (packing.max_tokens or length)
            assert max(documents[batch.documents :], default=0) <= min(sizes)
            assert not batch.weights[batch.loss_positions >= batch.bounds[batch.documents]].any()
    assert sorted(real) == sorted(sizes)


@given(st.lists(st.integers(0, 12), max_size=60), st.integers(1, 9))
def test_dealing_in_rounds_equals_dealing_one_at_a_time(costs, ranks):
    loads, expected = [0] * ranks, []
    for cost in costs:
        expected.append(loads.index(min(loads)))
        loads[expected[-1]] += cost
    assert deal_in_turn(np.array(costs, np.int64), ranks).tolist() == expected


def test_records_are_dealt_by_their_cost_with_attention_s_square():
    # The third record is the first one's tokens in four samples, which attend to less.
    tokens, samples = np.array([8192, 4096, 8192]), np.array([1, 1, 4])
    assert deal_records(tokens, samples, 2).tolist() == [0, 1, 1]
