"""What the emulated cards show, on a real one (`nox -s gpu`): every method and decoding, against a CPU."""

import pytest
import torch

import test_card_decoding as decoding
import test_card_fused_layers as fused
import test_card_paged_attention as paged
import test_card_replay as replay
from card_jobs import KINDS, LORA, Kind, assert_close_runs, job, lacks_only_extras, on_cpu, train_job
from hp_testkit import oracle, vision
from hp_testkit.tiny import HYBRIDS
from test_card_waits import tower_job, verified
from test_gpu import GPU

pytestmark = GPU


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch._dynamo.reset()


def assert_equals_the_cpu(app, config, precisions):
    expected = on_cpu(app, config)
    for precision in precisions:
        run = config["output_dir"].with_name(precision)
        said = train_job(app, config | {"output_dir": run, "training.precision": precision}, expected.answers)
        assert_close_runs(run, expected, precision)
        assert lacks_only_extras(said), said


@pytest.mark.parametrize("kind", KINDS)
def test_a_method_equals_the_cpu(kind, config, models, tmp_path):
    assert_equals_the_cpu(*job(kind, config, models, tmp_path), ("fp32", "bf16"))


@pytest.mark.parametrize("kind", ["sft", "moe-qlora"])
def test_fp16_equals_the_cpu(kind, config, models, tmp_path):
    """Experts then take hp's grouped matmul, on any card."""
    assert_equals_the_cpu(*job(kind, config, models, tmp_path), ("fp16",))


@pytest.mark.parametrize("kind", replay.KINDS)
def test_short_steps_are_replayed_and_equal_the_cpus(kind, config, models, tmp_path):
    app, config = replay.short_job(replay.KINDS[kind], config, models, tmp_path)
    assert replay.train_and_count(app, config)[:2] == ([], replay.REPLAYED)
    assert_close_runs(config["output_dir"], on_cpu(app, config), "bf16")


def test_a_replayed_step_draws_the_plain_ones_dropout(config, models, tmp_path, monkeypatch):
    app, config = replay.short_job(Kind(LORA | {"lora.dropout": 0.5}), config, models, tmp_path)
    assert replay.train_and_count(app, config)[:2] == ([], replay.REPLAYED)
    monkeypatch.setattr("hp_trainer.trainer.replay._PATIENCE", 99)
    assert replay.train_and_count(app, config | {"output_dir": tmp_path / "plain"})[:2] == ([], [])
    found, plain = (oracle.read_run(run).weights for run in (config["output_dir"], tmp_path / "plain"))
    torch.testing.assert_close(found, plain, rtol=0, atol=1e-5)


@pytest.mark.parametrize("fault", replay.FAULTS)
def test_training_goes_on_after_a_failed_capture(fault, config, models, tmp_path):
    app, config = replay.short_job(replay.KINDS["lora"], config, models, tmp_path)
    (line,), steps = fault(app, config)
    assert line.startswith("CUDA graphs are off") and not steps
    assert_close_runs(config["output_dir"], on_cpu(app, config), "bf16")


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrid_equals_the_cpu(family, config, models, tmp_path):
    assert_equals_the_cpu(*job(Kind({}, family), config, models, tmp_path), ("fp32",))


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_a_tower_equals_plain_transformers(family, config, models, tmp_path):
    assert verified(*tower_job(family, config, models, tmp_path), ("fp32",)) == [0]


@pytest.mark.parametrize("dtype", paged.TOLERANCES, ids=str)
def test_paged_attention_equals_plain_attention(dtype):
    for case in (*paged.CASES, paged.FAR_APART):
        paged.check(case, dtype)


def test_fused_layers_equal_plain_torch():
    fused.check_against_fp64()


@pytest.mark.parametrize("kind", ["sft", "windows", "hybrid", "moe", "lora", "qlora", "offload"])
def test_replayed_steps_give_the_cpus_answers(kind, config, models, tmp_path):
    config = decoding.trainer_config(kind, config, models, tmp_path)
    found = decoding.answers_of_a_trainer(config | {"training.precision": "fp32"})
    decoding.assert_same_answers(found, decoding.on_a_cpu(config))


@pytest.mark.parametrize("hook", [decoding.reads_on_the_host, decoding.differs_in_a_capture])
def test_a_step_that_cannot_be_replayed_falls_back(hook):
    found, (_,), _ = decoding.falling_back(hook, with_triton=True)
    decoding.assert_same_answers(found, decoding.greedy("cpu", "qwen3_5_text", None, [(3, 9), (20, 2, 5)])[0])
    assert torch.rand(2, device="cuda").isfinite().all()
