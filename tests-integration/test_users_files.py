"""hp deletes or overwrites only what it wrote, and a run goes on where its folder now is."""

import io
import json
import os
import resource
import shutil
import signal
from contextlib import redirect_stderr
from pathlib import Path

import pytest
import yaml

import hp_graph_train
import hp_monitor.cli
import hp_profiler.cli
from hp_testkit import oracle
from hp_testkit.ranks import run_ranks
from hp_trainer import Trainer
from runs import arguments, assert_matches_plain_loop, command, nested, snapshot, train

NAMES = ("README.md", "m.gguf", ".git/HEAD", ".notes.draft/a", "abnormal_training_state_mine.json")


def plant(*roots):
    """Put files and links into every folder, and return a check that they are as they were."""
    folders = [folder for root in roots for folder in (root, *root.rglob("*")) if folder.is_dir()]
    files = [folder / name for folder in folders for name in NAMES]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        file.write_text(str(file))
    for folder in folders:
        (folder / "link").symlink_to(folders[0] / ".git")

    def check():
        assert [file for file in files if not file.is_file() or file.read_text() != str(file)] == []
        assert all((folder / "link/HEAD").is_file() for folder in folders)

    return check


def weights(run):
    return (run / "model/model.safetensors").read_bytes()


def test_every_command_leaves_planted_files_as_they_are(config, chats, tmp_path):
    config |= {"lora.rank": 2, "checkpoint.keep": 1, "checkpoint.export_every_epochs": 1}
    config |= {"data.eval_fraction": 0.2, "metrics.tensorboard": True, "memory.enable": True}
    config |= {"profiler.enable": True, "profiler.start_step": 2, "profiler.stop_step": 3}
    run, trainer = train(config).output_dir, Trainer(nested(config))
    trainer.save(saved := tmp_path / "saved")
    trainer.export(exported := tmp_path / "exported")
    (run / "checkpoints/step_000004").mkdir()
    check, before, again = (
        plant(run, saved, exported),
        weights(run),
        [run / "config.yaml", "training.epochs=2"],
    )
    assert command("train", *again) == command("train", *again) == command("data", *again) == 0
    assert weights(run) != before and oracle.load(run / "model")
    assert [file.parent.name for file in run.glob("checkpoints/*/state.json")] == ["step_000004"]
    assert command("export", run, "--to", exported) == command("export", run, "--to", run / "model") == 2
    assert command("export", run, "--to", exported / "new") == 0
    ask = ["chat", run, "--data", config["data.source"], "--max-new-tokens", 1, "--to"]
    assert command(*ask, run / "README.md") == 2
    assert command(*ask, run / "answers.jsonl") == 0
    assert hp_monitor.cli.main(["report", str(run), "--to", str(run / "README.md")]) == 2
    assert hp_monitor.cli.main(["report", str(run)]) == hp_profiler.cli.main(["summary", str(run)]) == 0
    trainer.save(saved)
    trainer.export(exported)
    trainer.load(saved)
    check()


@pytest.mark.slow
def test_rollbacks_and_the_other_commands_leave_planted_files_as_they_are(config, tmp_path):
    config |= {"checkpoint.every_steps": 1, "checkpoint.keep": 3, "model.mtp_depth": 1}
    config |= {"monitor.global_norm_spike_threshold": 1e-9, "monitor.global_norm_spike_count_threshold": 4}
    config |= {"monitor.on_abnormal": "rollback", "model_integration.mode": "runtime"}
    run = train(config).output_dir
    linked = (run / "checkpoints/step_000002").rename(tmp_path / "elsewhere")
    (run / "answers.json").write_text("[1]")
    check, before = plant(run, linked), snapshot(linked)
    (run / "checkpoints/step_000002").symlink_to(linked)
    train(config | {"training.epochs": 2, "monitor.abnormal_record_path": run / NAMES[-1]})
    assert json.loads((run / "run.json").read_text())["rolled_back_over"] == [[1, 2, 3, 4]]
    assert command("verify", run / "config.yaml") == command("plan", run / "config.yaml") == 0
    check()
    assert snapshot(linked) == before and (run / "answers.json").read_text() == "[1]"


@pytest.mark.slow
def test_a_graph_dump_replaces_only_a_dump(config, tmp_path):
    config |= {
        "graph.dump_path": tmp_path / "graphs",
        "graph.inductor_mode": "off",
        "training.train_iters": 1,
    }
    train(config, app=hp_graph_train.APP)
    mine, *others = sorted(tmp_path.glob("graphs/*/*"))
    mine.write_text("# mine")
    train(config | {"output_dir": tmp_path / "again"}, app=hp_graph_train.APP)
    assert mine.read_text() == "# mine" and len(list(mine.parent.iterdir())) == len(others) + 2


def test_a_linked_export_keeps_its_files_and_anothers_model_is_refused_before_training(
    config, chats, tmp_path
):
    run = train(config | {"training.stop_at_step": 1}).output_dir
    theirs = shutil.copytree(config["model.name_or_path"], tmp_path / "theirs")
    (run / "model").symlink_to(theirs)
    before = snapshot(tmp_path)
    assert command("train", *arguments(config)) == 2
    assert snapshot(tmp_path) == before
    theirs.rename(tmp_path / "moved")
    theirs.mkdir()
    check = plant(theirs)
    train(config)
    check()
    assert (run / "model").is_symlink()
    assert_matches_plain_loop(config, chats)


@pytest.mark.parametrize("name", ["report.html", "held_out.jsonl", "config.original.yaml", "answers.json"])
def test_a_file_that_a_new_run_would_overwrite_is_refused(name, config, capsys):
    (run := config["output_dir"]).mkdir()
    (run / name).write_text("mine")
    assert command("train", *arguments(config), "data.eval_fraction=0.2", "monitor.eval_answers=1") == 2
    assert name in capsys.readouterr().err and [file.name for file in run.iterdir()] == [name]


def test_a_copied_or_moved_run_goes_on_where_it_is(config, tmp_path):
    (run := config["output_dir"]).mkdir()
    train(config | {"data.source": config["data.source"].rename(run / "chats.jsonl"), "checkpoint.keep": 1})
    copy, before = shutil.copytree(run, tmp_path / "copy", copy_function=os.link), snapshot(run)
    assert command("train", copy / "config.yaml", "training.epochs=2") == 0
    assert snapshot(run) == before and len(oracle.read_metrics(copy)) == 6
    assert len({json.loads((at / "run.json").read_text())["run_id"] for at in (run, copy)}) == 2

    saved = run.rename(tmp_path / "moved") / "config.yaml"
    saved.write_text(edited := "# mine\n" + saved.read_text().replace("epochs: null", "epochs: 2"))
    assert command("train", saved) == 0
    assert weights(saved.parent) == weights(copy) and not run.exists()
    assert saved.with_name("config.original.yaml").read_text() == edited

    saved.write_text(
        yaml.safe_dump(yaml.safe_load(saved.read_text()) | {"output_dir": str(tmp_path / "new")})
    )
    assert command("train", saved, "training.train_iters=1") == 0
    assert len(oracle.read_metrics(tmp_path / "new")) == 1


def test_a_run_without_manifests_exports_again_and_keeps_the_users_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "copy"))
    run = Path("run").rename("moved")
    # An export of one step, in two shards, as version 0.1 notes and leaves it.
    shutil.copytree("base", run / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    oracle.load(Path("base")).save_pretrained(run / "model", max_shard_size="15KB")
    (run / "model/generation_config.json").write_text('{"temperature": 0.5}')
    (run / "run.json").write_text(
        json.dumps(json.loads((run / "run.json").read_text()) | {"exported_step": 1})
    )
    assert len(list(run.glob("model/*.safetensors*"))) > 2
    check = plant(run.absolute())
    assert command("train", run / "config.yaml", "training.stop_at_step=null") == 0
    check()
    assert [file.name for file in run.glob("model/*.safetensors*")] == ["model.safetensors"]
    assert (run / "model/generation_config.json.orig").read_text() == '{"temperature": 0.5}'
    assert oracle.load(run / "model") and not Path("run").exists()


def test_chat_writes_over_its_own_answers_but_never_its_data(config, chats, tmp_path):
    (folder := tmp_path / "questions").mkdir()
    data = oracle.write_chats(folder / "d.jsonl", chats[:2])
    ask = ["chat", config["model.name_or_path"], "--max-new-tokens", 1, "--data"]
    assert [command(*ask, data, "--to", folder / "answers.jsonl") for _ in range(2)] == [0, 0]
    (tmp_path / "link.jsonl").hardlink_to(folder / "answers.jsonl")
    before = snapshot(tmp_path)
    assert command(*ask, folder, "--to", data) == 2
    assert command(*ask, folder / "a*", "--to", tmp_path / "link.jsonl") == 2
    assert snapshot(tmp_path) == before


def test_a_run_in_its_models_folder_is_chatted_with_and_exported_only_as_it_was_trained(
    config, tmp_path, capsys
):
    folder = shutil.copytree(config["model.name_or_path"], tmp_path / "m")
    train(config | {"model.name_or_path": folder, "output_dir": folder, "lora.rank": 2, "optimizer.lr": 1})
    answers = []
    for model in (folder, folder / "model", config["model.name_or_path"]):
        capsys.readouterr()
        assert command("chat", model, "--prompt", "hi", "--max-new-tokens", 8) == 0
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1] != answers[2]

    export = ["export", folder, "--to", tmp_path / "x"]
    assert command(*export, "lora.rank=0") == command(*export, "lora.alpha=1") == 2
    for name, old, new in [("config.json", "1e-06", "0.1"), ("chat_template.jinja", "assistant", "bot")]:
        text = (folder / name).read_text()
        (folder / name).write_text(text.replace(old, new))
        assert command(*export) == 2
        (folder / name).write_text(text)
    assert command(*export) == 0


def on_a_full_disk(*commands):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    with redirect_stderr(said := io.StringIO()):  # pytest's own file would be full too.
        statuses = [command(*words) for words in commands]
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return statuses, said.getvalue()


@pytest.mark.slow
def test_export_and_chat_report_a_full_disk(config, tmp_path):
    run = train(config).output_dir
    ask = ["chat", run, "--data", config["data.source"], "--max-new-tokens", 1, "--to", tmp_path / "a.jsonl"]
    ((statuses, said),) = run_ranks(1, on_a_full_disk, ["export", run, "--to", tmp_path / "x"], ask)
    assert statuses == [1, 1]
    assert said.count("Make room") == 2 and "Traceback" not in said and not list(tmp_path.glob("*x*"))
