"""fp16 with loss scaling."""

import pytest
import torch
from safetensors.torch import load_file

from adapted import step_on
from hp_mesh import Device
from hp_testkit import oracle
from hp_testkit.ranks import run_ranks
from hp_trainer import Trainer, TrainingError
from hp_trainer.config.reading import validate
from hp_trainer.trainer import loss_scale
from hp_trainer.trainer.model.builder import precision_on
from quantized import save_like
from runs import assert_same_bits, nested, sizes, train

slow = pytest.mark.slow
FP16 = {"training.precision": "fp16"}
TERMS = {"loss.z_loss": 0.01, "loss.moe_balance_weight": 0.1, "model.mtp_depth": 1}


def assert_near(found, expected, tolerance=0.02):
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() < tolerance * gradient.norm(), name


@pytest.mark.parametrize(
    ("family", "ranks", "keys"),
    [
        ("llama", 1, {}),
        pytest.param("mixtral", 2, TERMS, marks=slow),
        pytest.param("qwen3_5_text", 1, {"lora.rank": 4, "model.quantization": "nf4"}, marks=slow),
        pytest.param("gpt_oss", 1, {}, marks=slow),
        *(pytest.param("llama", 2, sizes(**{axis: 2}), marks=slow) for axis in ("tp", "cp", "pp")),
    ],
)
def test_losses_and_gradients_are_those_of_fp32(config, chats, models, tmp_path, family, ranks, keys):
    config |= keys | {"model.name_or_path": models(family)}
    updates = int("lora.rank" in keys)
    found, expected = (step_on(ranks, config | own, chats, tmp_path / "out", updates) for own in (FP16, {}))
    assert found[0] == pytest.approx(expected[0], rel=1e-3)
    assert_near(found[1], expected[1], 0.02 if family == "llama" else 0.1)


def two_calls(config, chats, factor):
    """Only the second call's gradient, and only on the rank that has its one sample, is large."""
    trainer = Trainer(nested({k: v for k, v in config.items() if k not in ("output_dir", "data.source")}))
    samples = trainer.encode([{"messages": chat} for chat in chats])
    trainer.forward_backward(
        samples[1:], lambda own, _: factor / 100 * torch.cat(own).mean(), temperature=0.5
    )
    scales = [trainer.module.counters.loss_scale]
    trainer.forward_backward(samples[:1], lambda own, _: factor * own[0].mean())
    parameters = trainer.module.parameters
    gradients = {name: parameters.gather(name, gradient=True) for name in parameters.shapes}
    return gradients, [*scales, trainer.module.counters.loss_scale], trainer.optimizer_step().grad_norm


def test_an_overflow_repeats_the_whole_step_on_all_ranks(config, chats):
    expected, _, norm = two_calls(config, chats, 100)
    first, second = run_ranks(2, two_calls, config | FP16, chats, 100)
    assert first[1] == second[1]
    assert first[1][1] < first[1][0]
    assert first[2] == pytest.approx(norm, rel=0.01)
    assert_near(first[0], expected)


def test_the_scale_keeps_small_gradients(config, chats, monkeypatch):
    expected, *_ = two_calls(config, chats, 1e-5)
    assert_near(two_calls(config | FP16, chats, 1e-5)[0], expected)
    monkeypatch.setattr(loss_scale, "_FIRST", 1.0)
    with pytest.raises(AssertionError):
        assert_near(two_calls(config | FP16, chats, 1e-5)[0], expected)


def test_the_scale_grows_and_resumes_and_stays_out_of_the_monitor(config, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loss_scale, "_FIRST", 2.0**23)
    monkeypatch.setattr(loss_scale, "_UPDATES_TO_DOUBLE", 1)
    config |= FP16 | {"monitor.check_for_nan_in_loss_and_grad": True}
    watched = {"monitor.monitor_on": True, "monitor.device_local_norm_format": "log"}
    train(config | watched | {"output_dir": tmp_path / "whole"})
    steps = [line for line in oracle.read_metrics(tmp_path / "whole") if line["step"]]
    assert steps[0]["training/loss_scale"] < 2**23
    local = [
        float(line.split()[-1])
        for line in capsys.readouterr().out.splitlines()
        if "device_local_norm" in line
    ]
    assert local == pytest.approx([line["training/grad_norm"] for line in steps], rel=1e-4)
    train(config | {"training.stop_at_step": 1})
    train(config)
    assert_same_bits(config["output_dir"], tmp_path / "whole")


def test_a_model_that_overflows_throughout_is_told_to_use_fp32(config, tmp_path):
    tensors = load_file(config["model.name_or_path"] / "model.safetensors")
    for name in ("up_proj", "gate_proj"):
        tensors[f"model.layers.0.mlp.{name}.weight"] *= 1e3
    config |= {"model.name_or_path": save_like(config["model.name_or_path"], tmp_path / "large", tensors)}
    train(config | {"output_dir": tmp_path / "fp32"})
    with pytest.raises(
        TrainingError, match=r"overflow fp16 at any loss scale needs training\.precision=fp32"
    ):
        train(config | FP16)


@pytest.mark.parametrize(
    ("kind", "has_bf16", "expected"),
    [("cuda", False, "fp16"), ("cuda", True, "bf16"), ("cpu", False, "fp32")],
)
def test_auto_is_fp16_on_a_gpu_without_bf16(kind, has_bf16, expected):
    config = validate({"model": {"name_or_path": "m"}, "data": {"source": "d"}})
    assert precision_on(Device(torch.device(kind), kind, has_bf16, None, None), config) == expected
