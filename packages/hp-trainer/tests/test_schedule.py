import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import get_scheduler

from hp_trainer.config.reading import validate
from hp_trainer.data.schedule import Schedule


def config(training, **scheduler):
    least = {"model": {"name_or_path": "m"}, "data": {"source": "d"}, "optimizer": {"lr": 1}}
    return validate(least | {"training": training, "lr_scheduler": scheduler})


def rates(steps, **scheduler):
    return [step.lr_factor for step in Schedule(config({"train_iters": steps}, **scheduler), 100)]


@pytest.mark.parametrize(
    ("length", "records"),
    [
        ({}, [4, 4, 2]),
        ({"epochs": 1.5}, [4, 4, 2, 4, 1]),
        ({"train_samples": 13}, [4, 4, 2, 3]),
        ({"train_iters": 4}, [4, 4, 2, 4]),
        ({"epochs": 2, "stop_at_step": 2}, [4, 4]),
    ],
)
def test_no_record_is_dropped_at_an_epochs_end(length, records):
    assert [step.records for step in Schedule(config({"global_batch_size": 4} | length), 10)] == records


@given(size=st.integers(1, 20), batch=st.integers(1, 9), samples=st.integers(1, 60), data=st.data())
def test_a_resumed_schedule_is_the_rest_of_the_whole(size, batch, samples, data):
    settings = config({"global_batch_size": batch, "train_samples": samples})
    whole = list(Schedule(settings, size))
    assert sum(step.records for step in whole) == samples
    step = data.draw(st.sampled_from(whole))
    assert list(Schedule(settings, size, step.number, step.cursor + step.records)) == whole[step.number :]


@pytest.mark.parametrize("name", ["cosine", "linear", "constant"])
def test_decay_is_that_of_transformers(name):
    scheduler = get_scheduler(name, torch.optim.SGD([torch.zeros(1)], lr=1), 0, 7)
    assert rates(7, name=name) == pytest.approx([scheduler.lr_lambdas[0](done) for done in range(7)])


def test_warm_up_never_starts_at_zero_and_wsd_holds_before_it_decays():
    found = rates(10, name="wsd", warmup_ratio=0.2, decay_ratio=0.4, min_lr=0.2)
    assert found == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4])


def test_the_schedule_may_be_shorter_than_the_run():
    settings = config({"train_iters": 4, "lr_scheduler_iters": 2}, name="linear", min_lr=0.5)
    assert [step.lr_factor for step in Schedule(settings, 100)] == [1, 0.75, 0.5, 0.5]
