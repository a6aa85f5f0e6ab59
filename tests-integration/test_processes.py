"""Signals, failures and stalls, on processes that the real launchers start."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from hosts import gone
from hp_testkit import oracle
from runs import arguments, assert_same_bits, train

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="signals")
APP = ["-m", "hp_text_sft", "train"]
slow = pytest.mark.slow


@pytest.fixture
def config(config):
    return config | {"training.train_iters": 12}


@pytest.fixture
def start(config):
    started = []

    def process(callback, *words, before=(), cwd=None):
        settings = config | {"training.callbacks": f"mishaps:{callback}"}
        environment = os.environ | {
            "PYTHONPATH": str(Path(__file__).parent),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        line = [sys.executable, *before, *APP, *arguments(settings), *words]
        started.append(
            psutil.Popen(
                line, env=environment, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
            )
        )
        return started[-1]

    yield process
    for launcher in started:
        with suppress(psutil.NoSuchProcess):
            for one in (*launcher.children(recursive=True), launcher):
                one.kill()


def ranks_after_a_step(launcher, config, steps=1):
    metrics = config["output_dir"] / "metrics.jsonl"
    while not (metrics.exists() and metrics.read_text().count("\n") >= steps):
        assert launcher.poll() is None, launcher.communicate()
        time.sleep(0.05)
    return sorted(launcher.children(), key=lambda rank: rank.environ()["RANK"])


@pytest.mark.parametrize(
    ("to", "number"),
    [
        ("launcher", signal.SIGUSR1),
        pytest.param("launcher", signal.SIGINT, marks=slow),
        pytest.param("rank", signal.SIGTERM, marks=slow),
    ],
)
def test_a_signal_to_any_process_saves_and_gives_its_status(to, number, start, config, tmp_path):
    launcher = start("dawdle", "--nproc", "2")
    ranks = ranks_after_a_step(launcher, config)
    (launcher if to == "launcher" else ranks[1]).send_signal(number)
    out, err = launcher.communicate(timeout=60)
    assert launcher.returncode == 128 + number and "which is saved" in out and "Traceback" not in err
    train(config, 2)
    train(config | {"output_dir": tmp_path / "whole"}, 2)
    assert_same_bits(config["output_dir"], tmp_path / "whole")


@slow
def test_a_second_ctrl_c_leaves_at_once(start, config):
    launcher = start("stall", "--nproc", "2")
    ranks = ranks_after_a_step(launcher, config)
    for _ in range(2):
        launcher.send_signal(signal.SIGINT)
        time.sleep(0.2)
    assert launcher.wait(20) == 130 and gone(ranks)


@slow
def test_the_launcher_waits_out_a_long_step_and_no_rank_outlives_it(start, config):
    launcher = start("stall", "--nproc", "2")
    ranks = ranks_after_a_step(launcher, config)
    launcher.terminate()
    time.sleep(33)
    assert all(one.status() != psutil.STATUS_ZOMBIE for one in (launcher, *ranks))
    launcher.kill()
    assert gone(ranks)


@slow
@pytest.mark.parametrize(
    ("callback", "status", "said"),
    [("fail", 1, "ValueError: the first cause"), ("dawdle", 137, "rank 1 was ended by SIGKILL")],
)
def test_when_one_rank_fails_all_stop_and_the_cause_is_said_once(callback, status, said, start, config):
    launcher = start(callback, "--nproc", "2")
    if callback == "dawdle":
        ranks_after_a_step(launcher, config)[1].kill()
    _, err = launcher.communicate(timeout=90)
    assert launcher.returncode == status and err.count(said) == 1 and "by peer" not in err


@slow
def test_a_stalled_rank_is_named_with_its_stack(start):
    launcher = start("stall", "--nproc", "2", "training.timeout_seconds=6")
    _, err = launcher.communicate(timeout=120)
    assert launcher.returncode == 1 and err.count("rank 0 stalled") == 1 and "time.sleep(600)" in err


def node(count, port):
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
    patience = "--rdzv-conf=last_call_timeout=6,keep_alive_interval=1"
    return ["-m", "torch.distributed.run", f"--nnodes={count}", "--max-restarts=3", *meeting, patience]


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@slow
def test_a_run_loses_a_node_and_finishes_on_the_other(start, config, port, tmp_path):
    config["checkpoint.every_steps"] = 2
    first = start("dawdle", before=node("1:2", port))
    while not first.net_connections():
        time.sleep(0.1)
    second = start("dawdle", before=node("1:2", port))
    for one in (*ranks_after_a_step(second, config, 4), second):
        one.kill()
    out, err = first.communicate(timeout=240)
    assert first.returncode == 0, err
    assert (
        "FSDP over 2 ranks" in out + second.communicate()[0]
        and "one process" in out
        and "resuming after step" in out
    )
    train(config | {"output_dir": tmp_path / "whole"})
    torch.testing.assert_close(
        *(oracle.read_run(run).losses for run in (config["output_dir"], tmp_path / "whole")),
        rtol=0,
        atol=1e-5,
    )


@slow
def test_nodes_that_do_not_share_the_folder_are_refused(start, config, port, tmp_path):
    config["output_dir"], nodes = "run", []
    for name in "ab":
        (tmp_path / name).mkdir()
        nodes.append(start("dawdle", before=[*node("2", port), "--max-restarts=0"], cwd=tmp_path / name))
    assert "storage that all machines share" in "".join(one.communicate(timeout=120)[1] for one in nodes)


@slow
def test_a_restart_does_not_renew_the_time_that_a_run_was_given(port):
    program = "from hp_trainer.runtime.signals import process_began; print(process_began()); exit(75)"
    line = [sys.executable, *node("1", port), "--no-python", sys.executable, "-c", program]
    agent = psutil.Popen(line, stdout=subprocess.PIPE, text=True)
    began = agent.create_time()
    assert list(map(float, agent.communicate(timeout=120)[0].split())) == pytest.approx([began] * 4, abs=0.1)


@slow
@pytest.mark.parametrize(("finishes", "status"), [(True, 0), (False, 128 + signal.SIGABRT)])
def test_an_abort_counts_only_before_the_work_is_complete(finishes, status, tmp_path):
    lines = [
        "import os",
        "from hp_trainer.runtime.launcher import hand_over",
        "hand_over(0)" if finishes else "",
    ]
    (tmp_path / "aborting.py").write_text("\n".join([*lines, "os.abort()"]))
    program = "from hp_trainer.runtime.launcher import launch; raise SystemExit(launch('aborting', [], 1))"
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == status
