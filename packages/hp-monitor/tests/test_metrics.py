import io
import json
import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hp_monitor import Console, Consumed, JsonLines, Meter, StepSizes, TensorBoard


def write(sink, values):
    for step, value in values.items():
        sink.write(step, {"loss": value})
    sink.close()


def read(file):
    return [json.loads(line, parse_constant=pytest.fail) for line in file.read_text().splitlines()]


def test_non_finite_values_are_strings_in_strict_json(tmp_path):
    write(JsonLines(tmp_path / "m.jsonl"), {1: math.nan, 2: math.inf, 3: -math.inf, 4: 0.5})
    assert [line["loss"] for line in read(tmp_path / "m.jsonl")] == ["NaN", "Infinity", "-Infinity", 0.5]


@pytest.mark.parametrize("torn", ["", '{"step": 4, "lo'])
@pytest.mark.parametrize("first_step", [2, 4])
def test_after_a_resume_each_step_stands_once(torn, first_step, tmp_path):
    file = tmp_path / "m.jsonl"
    write(JsonLines(file), {1: 1, 2: 1, 3: 1})
    file.write_text(file.read_text() + torn)
    write(JsonLines(file, first_step=first_step), {first_step: 9})
    assert read(file) == [{"step": n, "loss": 9 if n == first_step else 1} for n in range(1, first_step + 1)]


def test_tensorboard_reads_back_what_was_written(tmp_path):
    write(TensorBoard(tmp_path), {1: 0.5, 2: 0.25})
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [(1, 0.5), (2, 0.25)]


def test_the_meter_goes_on_from_earlier_totals_and_leaves_pauses_out():
    meter = Meter(torch.device("cpu"), Consumed(10, 1000), clock=iter([0, 2, 50, 54]).__next__)
    assert meter.record(StepSizes(4, 100, 30))["performance/tokens_per_second"] == 50
    meter.restart_clock()
    metrics = meter.record(StepSizes(2, 100, 30))
    assert (metrics["performance/step_time"], metrics["training/avg_effective_len"]) == (4, 50)
    assert (metrics["data/consumed_samples"], metrics["data/consumed_tokens"]) == (16, 1200)


@pytest.mark.parametrize("style", ["line", "bar"])
def test_the_console_gives_loss_speed_and_time_left(style):
    stream = io.StringIO()
    console = Console(12, every=2, style=style, stream=stream)
    same = {
        "performance/step_time": 10,
        "data/step_tokens": 500,
        "training/grad_norm": 1,
        "training/lr": 1e-4,
    }
    for step, loss in ((1, 3.0), (2, 1.0)):
        console.write(step, same | {"training/total_loss": loss})
    console.close()
    for piece in ("step 2/12", "loss 2.0000", "50 tokens/s", "01:40 left"):
        assert piece in stream.getvalue()
    assert ("\r" in stream.getvalue()) == (style == "bar")
