"""Order, mixing by weight, and evaluation data."""

import numpy as np
import pytest
from loading import load, pairs, write
from styles import styled

from hp_data import DataConfig, DataError, Report, Source, load_dataset


@pytest.fixture
def mixed(tmp_path):
    """Records 0 to 29 are `big`, and 30 to 39 `small`."""
    files = [write(tmp_path / f"{name}.jsonl", pairs(n, name)) for name, n in (("big", 30), ("small", 10))]

    def dataset(weights=(None, None), eval_sources=(), **settings):
        sources = list(map(Source, files, weights))
        return load_dataset(sources, styled("chatml"), DataConfig(**settings), eval_sources=eval_sources)

    return dataset


def epoch(dataset, number):
    size = dataset.order.epoch_size
    return dataset.order.take(number * size, size).tolist()


def test_each_epoch_is_its_own_seeded_permutation(mixed):
    first, second = epoch(mixed(), 0), epoch(mixed(), 1)
    assert sorted(first) == sorted(second) == epoch(mixed(shuffle=False), 1) == list(range(40))
    assert first == epoch(mixed(), 0)
    assert len({tuple(order) for order in (first, second, epoch(mixed(seed=1), 0), range(40))}) == 4


def test_a_cursor_gives_the_same_records_whatever_was_taken_before(mixed):
    whole, order = epoch(mixed((1, 1)), 2), mixed((1, 1)).order
    order.take(0, 3)
    assert order.take(2 * 40 + 7, 5).tolist() == whole[7:12]
    assert order.take(2 * 40 + 38, 5).tolist() == whole[38:]


def test_weights_are_shares_of_every_stretch(mixed):
    dataset = mixed((1, 3))
    assert (np.array(epoch(dataset, 0)).reshape(10, 4) >= 30).sum(1).tolist() == [3] * 10
    assert [sample.source for sample in dataset.corpus.samples([29, 30])] == [0, 1]
    assert dataset.corpus.names == ["big", "small"]


def test_a_source_that_is_drawn_in_part_goes_on_where_it_left_off(mixed):
    drawn = [record for number in range(3) for record in epoch(mixed((1, 3)), number)]
    assert np.bincount(drawn).tolist() == [1] * 30 + [9] * 10


def test_a_tiny_weight_still_draws_a_record(mixed):
    assert mixed((1e-9, None)).order.draws == [1, 39]


@pytest.mark.parametrize("weight", [0, -1, float("nan"), float("inf")])
def test_a_weight_that_is_no_share_is_refused(weight, mixed):
    with pytest.raises(DataError, match="weights above 0"):
        mixed((weight, 1))


def test_eval_fraction_holds_out_a_share_of_each_source(mixed):
    dataset = mixed(eval_fraction=0.2)
    assert np.bincount(dataset.eval_records >= 30).tolist() == [6, 2]
    assert sorted(epoch(dataset, 0) + dataset.eval_records.tolist()) == list(range(40))
    assert dataset.eval_records.tolist() != mixed(eval_fraction=0.2, seed=1).eval_records.tolist()


def test_copies_of_a_record_are_held_out_together():
    assert Report(load(pairs(10) * 2, eval_fraction=0.4), styled("chatml")).as_json()["eval_overlap"] == 0


def test_holding_out_everything_is_refused():
    with pytest.raises(DataError, match="leaves nothing to train on in data, which has 1 record."):
        load(pairs(1), eval_fraction=0.1)


def test_evaluation_records_that_are_trained_on_are_reported(mixed, tmp_path):
    file = write(tmp_path / "eval.csv", pairs(3, "new") + pairs(2, "small"))
    assert Report(mixed(eval_sources=file), styled("chatml")).warnings() == [
        f"2 evaluation records are also trained on (first: {file}, line 5)"
    ]
    with pytest.raises(DataError, match="both set"):
        mixed(eval_sources=file, eval_fraction=0.1)
