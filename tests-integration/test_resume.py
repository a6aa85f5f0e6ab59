import json
import shutil

import pytest
import torch
import yaml

from hp_testkit import oracle
from hp_trainer import InputError, StepEnded
from runs import arguments, assert_matches_plain_loop, command, snapshot, train


def crash_after_step_3(event):
    if isinstance(event, StepEnded) and event.step == 3:
        raise OSError("the machine went away")


def lasting(run):
    """Metrics that do not depend on the clock or the process."""
    return [
        {key: value for key, value in line.items() if not key.startswith(("performance/", "memory/"))}
        for line in oracle.read_metrics(run)
    ]


def assert_identical(run, other):
    assert lasting(run) == lasting(other)
    assert (run / "model/model.safetensors").read_bytes() == (other / "model/model.safetensors").read_bytes()


@pytest.mark.parametrize(("ranks", "precision"), [(1, "fp32"), (1, "bf16"), (2, "fp32")])
def test_a_resume_is_bit_for_bit_and_runs_no_step_again(ranks, precision, models, config, tmp_path):
    config |= {
        "model.name_or_path": models("gpt2", resid_pdrop=0.1, attn_pdrop=0.1),
        "data.shuffle": True,
        "data.eval_fraction": 0.2,
        "training.epochs": 2,
        "training.precision": precision,
        "lr_scheduler.name": "cosine",
        "lr_scheduler.warmup_steps": 2,
    }
    run = config["output_dir"]
    train(config | {"output_dir": tmp_path / "whole"}, ranks)
    assert train(config | {"training.stop_at_step": 1}, ranks).status == "stopped"
    assert not (run / "model").exists()
    before = (run / "metrics.jsonl").read_text()
    assert train(config, ranks).status == "finished"
    assert (run / "metrics.jsonl").read_text().startswith(before)
    assert_identical(run, tmp_path / "whole")


@pytest.mark.parametrize(("first", "then"), [(2, 3), (2, 1), (1, 2)])
def test_a_run_resumes_on_another_number_of_ranks(first, then, config, chats):
    train(config | {"training.stop_at_step": 1}, first)
    before = (config["output_dir"] / "metrics.jsonl").read_text()
    train(config | {"training.micro_batch_tokens": 64}, then)
    assert (config["output_dir"] / "metrics.jsonl").read_text().startswith(before)
    assert_matches_plain_loop(config, chats)


def test_after_a_crash_each_step_stands_once(config, tmp_path):
    config |= {"training.epochs": 2, "checkpoint.every_steps": 2}
    train(config | {"output_dir": tmp_path / "whole"})
    with pytest.raises(OSError, match="went away"):
        train(config | {"training.callbacks": ["test_resume:crash_after_step_3"]})
    half_written = config["output_dir"] / "checkpoints/.step_000004.draft"
    half_written.mkdir()
    train(config)
    assert_identical(config["output_dir"], tmp_path / "whole")
    assert sorted(path.name for path in half_written.parent.iterdir()) == ["step_000004", "step_000006"]


def test_a_finished_run_says_so_and_changes_nothing(config, capsys):
    train(config)
    before = snapshot(config["output_dir"])
    assert command("train", *arguments(config)) == 0
    assert "already finished" in capsys.readouterr().out
    assert snapshot(config["output_dir"]) == before


def test_a_finished_run_can_be_made_longer(config, tmp_path):
    train(config | {"output_dir": tmp_path / "whole", "training.epochs": 2})
    train(config)
    train(config | {"training.epochs": 2})
    assert_identical(config["output_dir"], tmp_path / "whole")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("optimizer.lr", 0.5),
        ("training.global_batch_size", 4),
        ("training.seed", 1),
        ("training.precision", "bf16"),
        ("model.freeze", ["norm"]),
        ("data.train_on", "all"),
        ("lr_scheduler.name", "linear"),
    ],
)
def test_a_change_to_the_result_is_refused_by_name(key, value, config):
    train(config | {"training.stop_at_step": 1})
    before = snapshot(config["output_dir"])
    with pytest.raises(InputError, match=rf"(?s){key}: was .*is now .*start afresh"):
        train(config | {key: value})
    assert snapshot(config["output_dir"]) == before


def test_model_and_data_are_known_by_content(config, chats, tmp_path):
    train(config | {"training.stop_at_step": 1})
    moved = config | {
        "model.name_or_path": shutil.copytree(config["model.name_or_path"], tmp_path / "moved"),
        "data.source": tmp_path / "moved.json",
    }
    moved["data.source"].write_text(json.dumps([{"messages": chat} for chat in chats], indent=2))
    assert train(moved | {"training.stop_at_step": 2}).step == 2

    chats[-1][-1]["content"] += "!"
    oracle.write_chats(config["data.source"], chats)
    with pytest.raises(InputError, match="data.source"):
        train(config)
    model = oracle.load(moved["model.name_or_path"])
    with torch.no_grad():
        model.model.norm.weight[0] += 1
    model.save_pretrained(moved["model.name_or_path"])
    with pytest.raises(InputError, match="the model's weights"):
        train(moved)


def test_the_saved_config_repeats_the_run(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(config | {"data.source": "chats.jsonl", "training.micro_batch_tokens": "auto"})
    saved = config["output_dir"] / "config.yaml"
    assert yaml.safe_load(saved.read_text())["training"]["micro_batch_tokens"] == "auto"
    monkeypatch.chdir(config["output_dir"])
    assert command("train", saved, "--out", tmp_path / "again") == 0
    assert_identical(config["output_dir"], tmp_path / "again")


def test_a_run_branches_from_another_runs_checkpoint(config, tmp_path):
    train(config | {"checkpoint.every_steps": 1, "checkpoint.keep": 3})
    first = config["output_dir"] / "checkpoints/step_000001"
    train(config | {"output_dir": tmp_path / "branch", "checkpoint.resume": first})
    assert_identical(config["output_dir"], tmp_path / "branch")


def test_never_refuses_a_used_folder(config):
    train(config | {"training.stop_at_step": 1, "checkpoint.resume": "never"})
    with pytest.raises(InputError, match="checkpoint.resume=never"):
        train(config | {"checkpoint.resume": "never"})


def test_a_later_format_is_refused(config):
    train(config | {"training.stop_at_step": 1})
    state = config["output_dir"] / "checkpoints/step_000001/state.json"
    # The releases that read version 1 would call this checkpoint damaged, and might set it aside.
    assert json.loads(state.read_text())["format_version"] > 1
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        train(config)


def test_the_clock_triggers_checkpoints(config):
    train(config | {"checkpoint.every_minutes": 1e-9, "checkpoint.keep": 5})
    assert len(list(config["output_dir"].glob("checkpoints/step_*"))) == 3
