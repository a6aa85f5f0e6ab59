"""`sweep` and `compare`, against single runs and `eval`."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

import hp_trainer
from hp_testkit import oracle
from hp_trainer.comparison.rungs import rungs_for
from labelled import labelled_rows, write_sheet
from runs import command, lines_of, snapshot

RATES = ("--try", "optimizer.lr=1e-6,0.01,1e30")


@pytest.fixture(scope="module")
def words(models, tmp_path_factory):
    data = write_sheet(tmp_path_factory.mktemp("data") / "tickets.csv", labelled_rows(120))
    keys = (
        "training.train_iters=20",
        "data.eval_fraction=0.4",
        "training.eval_epochs=0",
        "metrics.tensorboard=false",
    )
    return (
        "--model",
        models(),
        "--data",
        data,
        "training.precision=fp32",
        "generation.max_new_tokens=9",
        *keys,
    )


@pytest.fixture(scope="module")
def swept(words, tmp_path_factory):
    out = tmp_path_factory.mktemp("sweep") / "out"
    assert command("sweep", *words, *RATES, "--out", out) == 0
    return out


def printed(capsys, *words):
    capsys.readouterr()
    assert command(*words, "--json") == 0
    return json.loads(capsys.readouterr().out)


def assert_same_weights(folder, other):
    one, two = (oracle.weights_of(oracle.load(each / "model")) for each in (folder, other))
    assert all(one[name].equal(two[name]) for name in one)


def test_the_winner_is_the_single_run_of_its_setting_and_a_divergence_only_loses(
    words, swept, tmp_path, capsys
):
    found = printed(capsys, "sweep", *words, *RATES, "--out", swept)
    assert [run["settings"]["optimizer.lr"] for run in found["runs"]] == [0.01, 1e-6, 1e30]
    assert found["best"] == found["runs"][0]["path"] and found["clear"] and found["runs"][2]["step"] is None
    assert command("train", *words, "optimizer.lr=0.01", "--out", tmp_path) == 0
    assert_same_weights(swept, tmp_path)
    # The base's scores are copied, and are what this run would have measured.
    assert lines_of(f"{found['best']}/metrics.jsonl")[0] == lines_of(tmp_path / "metrics.jsonl")[0]
    assert "The winner is 2_lr=0.01." in (swept / "report.html").read_text()
    assert "probabilities" in hp_trainer.predict(swept, ["abab"])[0]


def test_compare_scores_as_eval_does_and_lists_what_differs(swept, capsys, evaluate):
    runs = sorted((swept / "runs").iterdir())[:2]
    found = printed(capsys, "compare", *runs)
    assert [(run["path"], run["settings"]) for run in found["runs"]] == [
        (str(runs[1]), {"optimizer.lr": 0.01}),
        (str(runs[0]), {"optimizer.lr": 1e-6}),
    ]
    assert found["clear"] and found["runs"][0]["scores"] == evaluate(runs[1], "--no-base")[0]["scores"]
    data = write_sheet(swept.with_name("few.csv"), labelled_rows(3, seed=1))
    assert command("compare", *runs, "--data", data) == 0 and "No clear winner." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (("--try", "optimizer.lr=0.1,x"), "optimizer.lr"),
        (("--try", "optimizer.lr=0.1,0.1"), "no list of different values"),
        (("--try", "training.seed=1,2"), "would hold out different records"),
        (("--try", "data.source=a.csv,http://me:secret@127.0.0.1/b.csv"), "with a password"),
        (("data.eval_fraction=0",), "needs evaluation data"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(words, given, said, tmp_path, capsys):
    assert command("sweep", *words, *given, "--out", tmp_path / "out") == 2
    assert said in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_another_sweeps_folder_and_a_users_are_left_alone(words, swept, capsys):
    before = snapshot(swept)
    assert command("sweep", *words, "--out", swept) == command("train", *words, "--out", swept) == 2
    assert command("sweep", *words, "--out", swept / "model") == 2 and snapshot(swept) == before


@pytest.mark.parametrize("count", range(2, 17))
def test_the_rungs_cost_under_three_runs(count):
    rungs = rungs_for(count)
    shares = [0, *(rung.share for rung in rungs)]
    assert shares == sorted(shares) and (rungs[0].settings, rungs[-1].share) == (count, 1)
    assert (
        sum(rung.settings * (rung.share - before) for rung, before in zip(rungs, shares, strict=False)) < 2.9
    )


def test_a_run_stops_at_its_own_evaluation_if_one_is_near():
    assert [rung.step(285, 48) for rung in rungs_for(8)] == [29, 96, 144, 285]


@pytest.mark.slow
def test_by_default_it_tries_five_rates_around_its_own(words, tmp_path, capsys):
    found = printed(capsys, "sweep", *words, "--out", tmp_path / "sweep")
    assert command("train", *words, "--out", tmp_path / "one") == 0
    own = json.loads((tmp_path / "one/run.json").read_text())["chosen"]["optimizer.lr"]
    rates = sorted(run["settings"]["optimizer.lr"] / own for run in found["runs"])
    assert rates == pytest.approx([0.25, 0.5, 1, 2, 4], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("how", "devices"), [(signal.SIGKILL, 1), (signal.SIGTERM, 2)])
def test_a_killed_sweep_resumes_to_the_same_model(words, swept, how, devices, tmp_path):
    given = [*map(str, words), *RATES, f"--nproc={devices}", "--out", str(tmp_path / "out")]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen([sys.executable, "-m", "hp_text_sft", "sweep", *given], env=environment) as process:
        while not list(tmp_path.glob("out/runs/2_*/checkpoints/step_*")) and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(how)
    assert process.returncode in (-how, 128 + how) and not (tmp_path / "out/model").exists()
    assert command("sweep", *given) == 0
    assert_same_weights(tmp_path / "out", swept)
