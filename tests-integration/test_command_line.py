import json
import shutil
import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hp_models import PretrainedLoader
from hp_testkit import oracle
from runs import arguments, assert_matches_plain_loop, command, snapshot, train


def run(*words, launcher=()):
    python = [sys.executable, *launcher, "-m", "hp_text_sft"]
    return subprocess.run([*python, *map(str, words)], capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("flags", [(), pytest.param(("--json",), marks=pytest.mark.slow)], ids=str)
def test_a_command_says_what_it_loads_before_its_imports_and_never_into_json(flags, config):
    done = run("data", *flags, *arguments(config), launcher=("-X", "importtime"))
    if flags:
        assert json.loads(done.stdout)
        assert done.stderr.index("loading ") < done.stderr.index("transformers")
    else:
        assert done.stdout.startswith("loading ")


def test_three_flags_are_enough(config, chats, capsys, monkeypatch):
    monkeypatch.delenv("UV_RUN_RECURSION_DEPTH", raising=False)
    out = config["output_dir"]
    assert (
        command(
            "train", "--out", out, "--data", config["data.source"], "--model", config["model.name_or_path"]
        )
        == 0
    )
    printed = capsys.readouterr().out
    assert "step 2/" in printed and "chosen: training.epochs=" in printed
    assert f"The model is in {out / 'model'}. Try it: hp-text-sft chat {out}" in printed
    lines, documents = oracle.read_metrics(out)[1:3], oracle.as_documents(chats)
    assert [(line["step"], line["data/step_samples"]) for line in lines] == [(1, 8), (2, 3)]
    assert lines[-1]["data/consumed_tokens"] == sum(len(ids) for ids, _, _ in documents)
    assert sum(line["data/step_supervised_tokens"] for line in lines) == sum(
        (w > 0).sum() for _, w, _ in documents
    )
    assert f"chosen: optimizer.lr={lines[1]['training/lr']} " in printed
    board = EventAccumulator(str(out / "tensorboard/global")).Reload().Scalars("training/total_loss")
    assert [event.value for event in board[:2]] == pytest.approx(
        [line["training/total_loss"] for line in lines]
    )


def test_the_next_command_is_given_as_this_one_was_started(config, capsys, monkeypatch):
    monkeypatch.setenv("UV_RUN_RECURSION_DEPTH", "1")
    train(config | {"training.train_iters": 1})
    printed = capsys.readouterr().out
    assert "Try it: uv run hp-text-sft chat" in printed


def test_a_bare_message_to_chat_is_sent_to_its_flag(config, capsys):
    assert command("chat", config["model.name_or_path"], "Hello there") == 2
    assert "after --prompt" in capsys.readouterr().err


def test_nproc_trains_like_one_device_and_speaks_once(config, chats, monkeypatch):
    monkeypatch.setenv("DISABLE_WARNINGS", "1")
    done = run("train", "--nproc", 2, *arguments(config))
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("step 3/3") == done.stdout.count("FSDP over 2 ranks") == 1
    assert_matches_plain_loop(config, chats)


@pytest.mark.slow
def test_torchrun_trains_like_one_device(config, chats):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    done = run("train", *arguments(config), launcher=torchrun)
    assert done.returncode == 0, done.stderr
    assert_matches_plain_loop(config, chats)


@pytest.mark.slow
def test_bad_input_under_nproc_is_one_message_and_status_2(config):
    with config["data.source"].open("a") as file:
        file.write('{"messages": [}\n')
    done = run("train", "--nproc", 2, *arguments(config))
    assert done.returncode == 2
    assert done.stderr.startswith(f"error: {config['data.source']}, line 12")
    assert done.stderr.count("error:") == 1
    assert "Traceback" not in done.stderr
    assert not config["output_dir"].exists()


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("data.source=missing.jsonl", "missing.jsonl: no such file"),
        ("model.name_or_path=./missing", "./missing: no such model folder"),
        ("optimiser.lr=1", "The nearest is optimizer.lr"),
        ("training.global_batch_size=0", "training.global_batch_size=0 is impossible"),
        ("fsdp_config.dp_shard_size=2", "dp_shard_size=2 does not divide"),
        ("training.backend=nccl", "backend=nccl does not run on cpu"),
        ("training.callbacks=nowhere:thing", "nowhere:thing does not load"),
        ("model.freeze=[nothing_like_it]", "nothing_like_it"),
        ("data.max_seq_len=4", "max_seq_len"),
        ("--frobnicate", "--frobnicate"),
    ],
)
def test_bad_input_is_refused_before_weights_load_and_touches_nothing(
    change, said, config, tmp_path, capsys, monkeypatch
):
    train(config | {"training.stop_at_step": 1})
    before = snapshot(config["output_dir"])
    monkeypatch.setattr(PretrainedLoader, "load", lambda *_, **__: pytest.fail("weights were loaded"))
    capsys.readouterr()
    assert command("train", *arguments(config), change, f"output_dir={tmp_path / 'new'}") == 2
    assert said in capsys.readouterr().err
    assert not (tmp_path / "new").exists()
    assert command("train", *arguments(config), change) == 2
    assert snapshot(config["output_dir"]) == before


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (
            {"hidden_size": 16384, "intermediate_size": 2**20, "num_hidden_layers": 40},
            "does not fit in memory",
        ),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "is quantized (gptq)"),
        ({}, "has no model.safetensors"),
    ],
)
def test_a_model_is_judged_by_its_config_before_its_weights_are_needed(
    changes, said, config, tmp_path, capsys
):
    source = shutil.copytree(config["model.name_or_path"], tmp_path / "source")
    (source / "model.safetensors").unlink()
    (source / "config.json").write_text(
        json.dumps(json.loads((source / "config.json").read_text()) | changes)
    )
    assert command("train", *arguments(config | {"model.name_or_path": source})) == 2
    assert said in capsys.readouterr().err


def test_a_folder_of_somebody_elses_is_not_overwritten(config, capsys):
    (config["output_dir"] / "model").mkdir(parents=True)
    assert command("train", *arguments(config)) == 2
    assert "nothing is overwritten" in capsys.readouterr().err


def test_a_diverged_run_fails_and_logs_nan_as_nan(config, capsys):
    config |= {"optimizer.lr": 1e30, "optimizer.weight_decay": 1e8}
    assert command("train", *arguments(config)) == 1
    assert "chats.jsonl, line 6" in capsys.readouterr().err
    assert oracle.read_metrics(config["output_dir"])[-1]["training/grad_norm"] == "NaN"
    assert not (config["output_dir"] / "model").exists()


def test_what_init_prints_is_a_config(config, tmp_path, capsys):
    assert command("init") == 0
    (tmp_path / "mine.yaml").write_text(capsys.readouterr().out)
    flags = [
        "--model",
        config["model.name_or_path"],
        "--data",
        config["data.source"],
        "--out",
        tmp_path / "run",
    ]
    assert command("train", "optimizer.lr=1e-4", tmp_path / "mine.yaml", *flags) == 0
    assert oracle.read_metrics(tmp_path / "run")[1]["training/lr"] == 1e-4


@pytest.mark.parametrize(
    "name", ["train", "data", "verify", "plan", "eval", "export", "chat", "serve", "init"]
)
def test_a_commands_help_is_one_screen_with_its_own_options_and_an_example(name, capsys):
    assert command(name, "--help") == 0
    lines = (said := capsys.readouterr().out).splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 110
    assert lines[-1].startswith(f"  hp-text-sft {name} ")
    assert ("--nproc N" in said) == (name in ("train", "verify"))
