"""Whatever happens, the same command again ends with the model of an undisturbed run."""

import functools
import http.server
import json
import os
import pickle
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import hp_trainer
from hp_testkit import oracle
from hp_testkit.ranks import run_ranks
from hp_trainer import InputError, StepEnded, TrainingError
from hp_trainer.checkpoint import checksums, tensors
from hp_trainer.trainer.module import TrainModule
from runs import arguments, assert_matches_plain_loop, assert_same_bits, command, nested, snapshot, train

# Not os.mkdir, whose count depends on which rank comes first.
WRITES = ("open", "os.rename", "os.remove", "os.rmdir", "shutil.rmtree")


@pytest.fixture
def config(config):
    return config | {"checkpoint.every_steps": 1, "checkpoint.keep": 2}


def train_and_die(config, victim, moment):
    """SIGKILL before the victim's n-th change to the run's folder. Returns the changes if it lives."""
    seen, trees = [], [False]

    def watch(event, given):
        reads = event == "open" and not given[2] & (os.O_WRONLY | os.O_RDWR)
        inside = event in WRITES and str(given[0]).startswith(str(config["output_dir"]))
        trees.extend([inside] * (event == "shutil.rmtree"))
        # rmtree names files relative to their folder.
        if (inside and not reads) or (event == "os.remove" and given[1] != -1 and trees[-1]):
            if moment is not None and len(seen) >= moment and dist.get_rank() == victim:
                os.kill(os.getpid(), signal.SIGKILL)
            seen.append(f"{event} {given[0]}")

    sys.addaudithook(watch)
    hp_trainer.train(nested(config))
    return seen


@pytest.mark.parametrize("count", [4, pytest.param(30, marks=pytest.mark.slow)])
def test_kills_at_seeded_moments_lose_nothing(count, models, config, tmp_path):
    config |= {"model.name_or_path": models("gpt2", resid_pdrop=0.1), "training.train_iters": 4}
    changes = run_ranks(2, train_and_die, config, 0, None)
    whole, rng = config["output_dir"].rename(tmp_path / "whole"), random.Random(0)
    moments = []
    for victim, kind in [(1, "distcp"), (0, "os.remove"), (0, ".model.draft/"), (0, "checksums")]:
        moments.append(
            (victim, rng.choice([at for at, change in enumerate(changes[victim]) if kind in change]))
        )
    others = [(0, at) for at in range(len(changes[0])) if (0, at) not in moments]
    for victim, moment in moments + rng.sample(others, count - len(moments)):
        with pytest.raises(RuntimeError):
            run_ranks(2, train_and_die, config, victim, moment)
        train(config, 2)
        assert_same_bits(config["output_dir"], whole)
        shutil.rmtree(config["output_dir"])


@pytest.mark.slow
def test_a_killed_qlora_run_with_a_lean_optimizer_resumes_bit_for_bit(models, config, tmp_path):
    config |= {
        "model.name_or_path": models(hidden_size=64, intermediate_size=256),
        "model.quantization": "nf4",
        "model.activation_checkpointing": "offload",
        "lora.rank": 16,
        "optimizer.name": "adamw_8bit",
        "training.precision": "bf16",
        "training.master_weights": "bf16",
        "training.train_iters": 4,
    }
    changes = run_ranks(2, train_and_die, config, 0, None)
    whole = config["output_dir"].rename(tmp_path / "whole")
    last_save = max(at for at, change in enumerate(changes[1]) if "distcp" in change)
    with pytest.raises(RuntimeError):
        run_ranks(2, train_and_die, config, 1, last_save)
    assert list((config["output_dir"] / "checkpoints").glob("step*"))
    train(config, 2)
    assert_same_bits(config["output_dir"], whole)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["sft", "dpo", "grpo", "stream"])
def test_a_short_soak_of_kills_leaves_the_files_of_an_undisturbed_run(method, tmp_path):
    line = [sys.executable, Path(__file__).with_name("soak.py"), tmp_path, "--kills=30", "--methods", method]
    done = subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True)
    assert json.loads(done.stdout.splitlines()[-1])["kills"] == 30


def test_a_run_that_dies_after_its_last_save_still_gets_its_scores_and_report(config, monkeypatch):
    config |= {"data.eval_fraction": 0.2, "eval.metrics": ["exact_match"], "training.train_iters": 1}
    config["generation.max_new_tokens"] = 2
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("hp_trainer.evaluation.held_out.HeldOut.summarize", lambda *_: 1 / 0)
        train(config)
    (report := config["output_dir"] / "report.html").unlink()
    assert "exact_match" in train(config).scores and report.is_file()
    assert train(config).status == "already finished"


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 4
    file.write_bytes(data)


def truncate(file):
    os.truncate(file, file.stat().st_size // 2)


@pytest.mark.parametrize(
    ("harm", "name", "ranks"),
    [
        (flip, "__1_0.distcp", 2),
        (flip, "state.json", 1),
        (flip, "checksums.json", 1),
        (truncate, ".metadata", 1),
        (Path.unlink, "__0_0.distcp", 1),
    ],
)
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(
    harm, name, ranks, config, chats, capfd
):
    train(config | {"training.stop_at_step": 2}, ranks)
    folder = config["output_dir"] / "checkpoints"
    harm(folder / "step_000002" / name)
    damaged = {file.name: state for file, state in snapshot(folder / "step_000002").items()}
    assert command("export", config["output_dir"], "--to", folder / "out") == 2
    train(config, ranks)
    said = capfd.readouterr()
    assert "step_000002 is damaged" in said.err and "resuming after step 1" in said.out
    assert {file.name: state for file, state in snapshot(folder / "damaged_1_step_000002").items()} == damaged
    assert_matches_plain_loop(config, chats)


def test_with_no_sound_checkpoint_the_run_refuses(config):
    train(config | {"training.stop_at_step": 2})
    for file in config["output_dir"].glob("checkpoints/*/*.distcp"):
        flip(file)
    before = snapshot(config["output_dir"])
    with pytest.raises(InputError, match="every checkpoint"):
        train(config)
    assert snapshot(config["output_dir"]) == before


def train_on_a_full_disk(config):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    with pytest.raises(
        TrainingError, match=r"cannot be written \(OSError.*\n.*earlier checkpoints are whole"
    ):
        hp_trainer.train(nested(config))


@pytest.mark.parametrize(("ranks", "background"), [(1, True), (2, False)])
def test_a_full_disk_keeps_every_earlier_checkpoint(ranks, background, config, chats, capsys):
    config |= {"checkpoint.keep": 1, "checkpoint.async_save": background}
    train(config | {"training.stop_at_step": 1})
    before = snapshot(config["output_dir"] / "checkpoints")
    run_ranks(ranks, train_on_a_full_disk, config)
    assert snapshot(config["output_dir"] / "checkpoints") == before
    train(config)
    assert_matches_plain_loop(config, chats)


def test_free_space_is_checked_before_training(config, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 100_000))
    with pytest.raises(InputError, match="GB free"):
        train(config)
    assert not config["output_dir"].exists()


TRAINED_ON = threading.Event()


def note_step_2(event):
    if isinstance(event, StepEnded) and event.step == 2:
        TRAINED_ON.set()


def test_a_background_save_holds_its_own_step_while_training_goes_on(config, tmp_path, monkeypatch):
    train(
        config | {"output_dir": tmp_path / "blocking", "checkpoint.async_save": False, "checkpoint.keep": 3}
    )
    save, threads = tensors.save, []

    def late(*given):
        threads.append(threading.current_thread() is threading.main_thread())
        assert TRAINED_ON.wait(30)
        save(*given)

    monkeypatch.setattr(tensors, "save", late)
    train(config | {"training.callbacks": ["test_survival:note_step_2"], "checkpoint.keep": 3})
    assert threads == [False, False, True]
    for name, run in {"a": config["output_dir"], "b": tmp_path / "blocking"}.items():
        assert command("export", run, "--to", tmp_path / name, "--step", 1) == 0
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()


SECOND = {}


def start_a_second_run(event):
    if isinstance(event, StepEnded) and event.step == 2:
        with pytest.raises(InputError, match="still going"):
            train(SECOND.pop("config"))


def test_two_runs_cannot_share_a_folder(config, chats):
    SECOND["config"] = config
    train(config | {"training.callbacks": ["test_survival:start_a_second_run"]})
    assert not SECOND
    assert_matches_plain_loop(config, chats)


def signal_self(event):
    if isinstance(event, StepEnded) and event.step == 1:
        os.kill(os.getpid(), int(os.environ["SIGNAL"]))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_finishes_the_step_and_saves(number, config, chats, monkeypatch):
    monkeypatch.setenv("SIGNAL", str(int(number)))
    config["checkpoint.every_steps"] = 0
    assert (
        command("train", *arguments(config), "training.callbacks=test_survival:signal_self") == 128 + number
    )
    assert [path.name for path in config["output_dir"].glob("checkpoints/*")] == ["step_000002"]
    train(config)
    assert_matches_plain_loop(config, chats)


@pytest.mark.parametrize("by", ["key", "slurm"])
def test_the_clock_saves_in_time_and_exits_75(by, config, chats, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + (10 if by == "slurm" else 9999)))
        assert command("train", *arguments(config), *["training.max_minutes=0.0001"] * (by == "key")) == 75
    assert len(oracle.read_metrics(config["output_dir"])) == 1
    train(config)
    assert_matches_plain_loop(config, chats)


def test_loading_the_weights_does_not_count_as_a_step_against_the_deadline(config, monkeypatch):
    now, load, waited = time.time, TrainModule.__init__, [0]

    def slowly(*given, **named):
        waited[0] = 500
        load(*given, **named)

    monkeypatch.setattr(TrainModule, "__init__", slowly)
    monkeypatch.setattr("hp_trainer.runtime.signals.time", SimpleNamespace(time=lambda: now() + waited[0]))
    assert train(config | {"training.max_minutes": 15}).status == "finished"


def test_a_run_whose_reader_has_gone_goes_on(config, chats, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert command("train", *arguments(config)) == 0
    assert_matches_plain_loop(config, chats)


def allocate_too_much(event):
    torch.empty(1 << 60, dtype=torch.uint8)


def test_running_out_of_memory_names_the_settings(config, capsys):
    assert command("train", *arguments(config), "training.callbacks=test_survival:allocate_too_much") == 1
    said = capsys.readouterr().err
    assert "training.micro_batch_tokens" in said and "Traceback" not in said


def test_a_longer_run_says_what_becomes_of_its_schedule(config, capsys):
    train(config := config | {"lr_scheduler.name": "linear"})
    train(config | {"training.epochs": 2})
    assert "step 4 has the learning rate 1.00e-02 in place of 0.00e+00" in capsys.readouterr().out


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return os.mkdir, (str(self.file),)


def test_a_strangers_checkpoint_runs_no_code(config, tmp_path, capsys):
    train(config | {"training.stop_at_step": 1})
    folder = config["output_dir"] / "checkpoints/step_000001"
    (folder / ".metadata").write_bytes(pickle.dumps(Trap(tmp_path / "ran")))
    (folder / checksums.FILE).write_text(
        json.dumps(checksums.of(f for f in folder.iterdir() if f.name != checksums.FILE))
    )
    assert (
        command("train", *arguments(config))
        == command("export", config["output_dir"], "--to", tmp_path / "out")
        == 2
    )
    assert capsys.readouterr().err.count("posix.mkdir") == 2 and not (tmp_path / "ran").exists()


def test_a_strangers_run_cannot_trust_its_own_code(config, tmp_path, capsys):
    train(config | {"model.trust_remote_code": True})
    export = config["output_dir"] / "model"
    own = {"model_type": "trap", "auto_map": {"AutoConfig": "trap.Config"}}
    (export / "config.json").write_text(json.dumps(json.loads((export / "config.json").read_text()) | own))
    (export / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert command("chat", config["output_dir"], "--prompt", "a") == 2
    assert "trust_remote_code" in capsys.readouterr().err and not (tmp_path / "ran").exists()


def test_a_urls_secrets_reach_no_file_and_no_log(config, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    monkeypatch.setattr(handler.func, "log_message", lambda *_: None)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            for name, status in {"missing": 2, "chats": 0}.items():
                url = f"http://me:SECRET@127.0.0.1:{server.server_port}/{name}.jsonl?signature=SECRET"
                assert (
                    command("train", *arguments(config | {"data.eval_fraction": 0.2}), f"data.source={url}")
                    == status
                )
        finally:
            server.shutdown()
    assert "SECRET" not in "".join(capsys.readouterr())
    assert not [file for file in snapshot(config["output_dir"]) if b"SECRET" in file.read_bytes()]


@pytest.mark.parametrize("run", ["lora", "muon"])
def test_a_lora_or_muon_run_of_format_version_1_ends_as_an_unbroken_one(run, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "copy"))
    unbroken = shutil.copy(f"{run}/config.yaml", "unbroken.yaml")
    assert command("train", unbroken, "training.stop_at_step=null", "--out", "unbroken") == 0
    first_step = Path(run, "metrics.jsonl").read_text()
    assert command("train", f"{run}/config.yaml", "training.stop_at_step=null") == 0
    assert Path(run, "metrics.jsonl").read_text().startswith(first_step)
    start = oracle.weights_of(oracle.load(Path("base")))
    oracle.assert_same_training(oracle.read_run(Path(run)), oracle.read_run(Path("unbroken")), start)


def test_a_run_folder_of_format_version_1_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "copy"))
    assert command("train", "run/config.yaml", "training.stop_at_step=null") == 0
    chats = [json.loads(line)["messages"] for line in Path("chats.jsonl").read_text().splitlines()]
    settings = {
        "output_dir": Path("run"),
        "model.name_or_path": Path("base"),
        "optimizer.lr": 0.02,
        "optimizer.eps": 0.01,
    }
    assert_matches_plain_loop(settings, chats)
