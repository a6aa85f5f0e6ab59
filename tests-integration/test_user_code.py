"""Rewards, metrics and callbacks that exit, hang, print or change directory cost no finished step."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import hp_post_train
import post_training
import runs
from hp_testkit import oracle
from hp_trainer import InputError, StepEnded, TrainingError

slow = pytest.mark.slow
# The function misbehaves while the file `broken` is there, once two steps are logged.
MODULE = """
import asyncio, concurrent.futures, os, pathlib, re, signal, sys, time
here = pathlib.Path(__file__).parent

def is_due():
    log = here / "run/metrics.jsonl"
    return (here / "broken").exists() and log.exists() and '"step": 2' in log.read_text()

{prefix}def score(completion_ids, **_):
    if is_due():
        (here / "stuck").touch()
        {fault}
    return [sum(ids) % 7 for ids in completion_ids]
"""


def function(folder, fault):
    (folder / "broken").touch()
    (folder / "own.py").write_text(MODULE.format(prefix="async " if "await" in fault else "", fault=fault))
    return f"{folder}/own.py:score"


def saved(config):
    return [int(path.name[5:]) for path in sorted(config["output_dir"].glob("checkpoints/step_*"))]


@pytest.fixture
def config(config, tmp_path):
    assert config["output_dir"] == tmp_path / "run"
    return config | {
        "generation.max_new_tokens": 3,
        "training.global_batch_size": 2,
        "training.train_iters": 4,
    }


def rewarded(config, fault):
    return config | {"grpo.rewards": [function(config["output_dir"].parent, fault)], "grpo.group_size": 2}


@pytest.mark.parametrize(
    ("fault", "said", "ranks"),
    [
        ("raise SystemExit", "score called exit", 1),
        pytest.param("os._exit(0)", "score called exit", 2, marks=slow),
        pytest.param("return [-1.7e308] * len(completion_ids)", "too large", 1, marks=slow),
        pytest.param("time.sleep(600)", "score stalled", 2, marks=slow),
        pytest.param("await asyncio.Event().wait()", "score stalled", 1, marks=slow),
        pytest.param("re.match('(.*)*!', 'a' * 99)", "score stalled", 1, marks=slow),
    ],
)
def test_a_reward_that_cannot_go_on_saves_the_last_step(fault, said, ranks, config, tmp_path):
    config = rewarded(config, fault) | ({"training.timeout_seconds": 10} if "stalled" in said else {})
    with pytest.raises(TrainingError, match=f"(?s){said}.*Step 2 is saved"):
        post_training.train(config, ranks)
    assert saved(config) == [2]
    (tmp_path / "broken").unlink()
    post_training.train(config)
    if ranks == 1:
        post_training.train(config | {"output_dir": tmp_path / "whole"})
        runs.assert_same_bits(config["output_dir"], tmp_path / "whole")


def test_a_metric_that_exits_in_fine_tuning_saves_its_step(config, tmp_path):
    keys = {
        "eval.metrics": function(tmp_path, "sys.exit(0)"),
        "data.eval_fraction": 0.2,
        "training.eval_steps": 3,
    }
    assert runs.command("train", *runs.arguments(config | keys)) == 1
    assert saved(config) == [3]


def exits(event):
    if event.step == 2:
        sys.exit()


def raises(event):
    if event.step == 2:
        raise KeyError("mine")


def hangs(event):
    time.sleep(600 if event.step == 2 else 0)


@pytest.mark.parametrize(
    ("callback", "error", "ranks"),
    [
        (exits, TrainingError, 1),
        (raises, KeyError, 1),
        pytest.param(exits, TrainingError, 2, marks=slow),
        pytest.param(hangs, TrainingError, 2, marks=slow),
    ],
)
def test_a_callback_that_fails_saves_its_step(callback, error, ranks, config):
    keys = {"training.callbacks": [callback]} | (
        {"training.timeout_seconds": 10} if callback is hangs else {}
    )
    with pytest.raises(error, match=f"mine|callback {callback.__name__}"):
        runs.train(config | keys, ranks)
    assert saved(config) == [2]


def test_a_callback_class_moves_no_run_and_may_import_a_neighbour_later(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [folder for folder in sys.path if folder])
    (tmp_path / "its_neighbour.py").write_text("")
    (tmp_path / "wanders.py").write_text(
        "import os\nclass Log:\n"
        "    def __init__(self): os.mkdir('logs'); os.chdir('logs')\n"
        "    def __call__(self, event): import its_neighbour\n"
    )
    runs.train(config | {"training.callbacks": "wanders:Log", "output_dir": "relative"})
    assert (tmp_path / "relative/model").is_dir()


def test_a_callback_that_exits_as_it_loads_is_refused(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a_script.py").write_text("raise SystemExit(0)")
    with pytest.raises(InputError, match=r"a_script:log does not load, since a_script calls exit\(0\)"):
        runs.train(config | {"training.callbacks": "a_script:log"})


def test_code_that_changes_directory_does_not_split_the_run(config, tmp_path, monkeypatch):
    def wander(event):
        os.chdir("elsewhere")
        time.sleep(0.05 if isinstance(event, StepEnded) else 0)  # The last step's save goes on meanwhile.

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    keys = {"output_dir": "run", "checkpoint.every_steps": 1, "training.callbacks": [wander]}
    keys["model.name_or_path"] = os.path.relpath(config["model.name_or_path"])
    result = post_training.train(rewarded(config, "os.chdir('elsewhere')") | keys)
    assert result.model_dir == Path("run/model") and oracle.load(result.model_dir)
    assert saved(config)[-1] == 4 and not list((tmp_path / "elsewhere").iterdir())


def started(*words):
    line = [sys.executable, "-m", hp_post_train.APP.module, *map(str, words)]
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@slow
@pytest.mark.parametrize(
    ("fault", "number", "ranks"),
    [
        ("await asyncio.to_thread(time.sleep, 600)", signal.SIGINT, 1),
        ("re.match('(.*)*!', 'a' * 99)", signal.SIGTERM, 2),
    ],
)
def test_one_signal_gives_up_a_stuck_reward_and_saves(fault, number, ranks, config, tmp_path):
    with started("train", *runs.arguments(rewarded(config, fault)), "--nproc", ranks) as process:
        try:
            while not (tmp_path / "stuck").exists() and process.poll() is None:
                time.sleep(0.1)
            process.send_signal(number)
            out, err = process.communicate(timeout=90)
        finally:
            process.kill()
    assert process.returncode == 128 + number and "Traceback" not in err
    assert "interrupted after step 2" in out and saved(config) == [2]


@slow
def test_the_json_of_eval_parses_whatever_a_metric_prints(config, tmp_path):
    runs.train(config := config | {"data.eval_fraction": 0.2})
    metric = function(tmp_path, "print('noise'); os.system('echo more noise')")
    out, err = started("eval", config["output_dir"], "--json", f"eval.metrics={metric}").communicate(
        timeout=300
    )
    assert list(json.loads(out)["scores"]) == ["score"] and "more noise" in err
