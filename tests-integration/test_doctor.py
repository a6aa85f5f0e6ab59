"""`doctor` on a CPU, and its checks on emulated cards."""

import re
import socket
import subprocess
import sys
import warnings

import pytest
import torch

from hp_testkit.cuda import needs_emulator, run_on
from hp_text_sft.doctor import checks, machine, running, speed
from runs import command

FAULTY = """
import os, time, warnings
import huggingface_hub.constants
import hp_text_sft
from hp_text_sft.doctor import checks
from hp_text_sft.doctor.running import Check

def crash(_): os.abort()
def hang(_): time.sleep(99)
def fail(_): raise RuntimeError("a | b")
def sound(_): return "fine"
def fall_back(_):
    warnings.warn("a kernel is off, which is slower: no compiler")
    return "fine"
def slow_path(_):
    print("note: this model runs with its full logits, which is exact but slower. On the fast path, it fails")
    return "fine"
def offline(_):
    assert huggingface_hub.constants.HF_HUB_OFFLINE
    return "fine"

if __name__ == "__main__":
    own = [Check("crash", crash), Check("hang", hang, most_seconds=1), Check("fallback", fall_back)]
    own += [Check("fail", fail), Check("extra", sound, ("no_such_module",))]
    own += [Check("sound", sound, alone=True), Check("slow-path", slow_path), Check("offline", offline)]
    real = checks.all_checks
    checks.all_checks = lambda: own + real()
    hp_text_sft.main()
"""


def doctor(folder, *words):
    (folder / "faulty.py").write_text(FAULTY)
    done = subprocess.run([sys.executable, "faulty.py", "doctor", *words], cwd=folder, capture_output=True)
    report = (folder / "hp-doctor.md").read_text()
    return (
        done.returncode,
        dict(re.findall(r"^\| (\S+) \| (passed|slow|FAILED|not run) ", report, re.M)),
        report,
    )


@pytest.mark.slow
def test_every_check_passes_and_planted_faults_are_reported(tmp_path):
    status, results, report = doctor(tmp_path)
    faults = dict.fromkeys(("crash", "hang", "fail"), "FAILED") | {"fallback": "slow", "slow-path": "slow"}
    faults |= dict.fromkeys(("extra", "fsdp", "tp", "interleaved"), "not run")
    assert {name: result for name, result in results.items() if result != "passed"} == faults, report
    assert {"sound", "dense", "moe-nf4", "vision-lora", "dpo", "resume", "plan", "speed"} <= set(results)
    assert status == 1 and "\n- a kernel is off, which is slower: no compiler\n" in report
    assert "RuntimeError: a | b\n````" in report and "| RuntimeError: a / b (status 1) |" in report
    assert [doctor(tmp_path, "--only", "fallback", *flag)[0] for flag in ([], ["--strict"])] == [0, 1]


@pytest.mark.slow
def test_checks_run_offline_and_a_slow_path_is_reported(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    _, results, report = doctor(tmp_path, "--only", "slow-path", "offline")
    assert results == {"slow-path": "slow", "offline": "passed"}, report


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--report", "notes.md"], "is no earlier report"),
        (["--report", "missing/report.md"], "cannot be written"),
        (["--report", "."], "cannot be written"),
        (["--only", "dense", "sparse"], "--only sparse names no check"),
    ],
)
def test_bad_options_are_refused_before_any_work(words, said, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.md").write_text("mine")
    assert command("doctor", *words) == 2
    assert said in capsys.readouterr().err
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"notes.md": "mine"}


def described(compiler):
    torch._dynamo.config.disable = not compiler
    return machine.describe()


@needs_emulator
@pytest.mark.parametrize(
    ("card", "compiler", "capability", "causes"),
    [
        ("T4", True, "7.5", ["fp16", "experts"]),
        ("4090", True, "8.9", []),
        ("4090", False, "8.9", ["experts", "unfused"]),
        ("H100", True, "9.0", ["flash-attn-3"]),
    ],
)
def test_it_says_what_is_slow_on_each_card(card, compiler, capability, causes):
    name, found, slow = run_on(card, described, compiler)
    assert card in name and f"compute capability {capability}" in found[0]
    assert all(cause in line for cause, line in zip(causes, slow, strict=True))


def one_check(name, folder):
    warnings.filterwarnings("error", ".*which is slower(?!.*pip install)")
    socket.socket.connect = lambda *_: pytest.fail("a check used the network")
    speed._LARGE = speed._SMALL
    return next(check for check in checks.all_checks() if check.name == name).run(folder)


@needs_emulator
@pytest.mark.cards
@pytest.mark.parametrize("card", ["T4", "H100"])
@pytest.mark.parametrize("name", [check.name for check in checks.all_checks() if not check.gpus])
def test_a_check_passes_on_a_card(card, name, tmp_path):
    assert re.search(r"\d", run_on(card, one_check, name, tmp_path))


def can_use_cuda(_):
    assert not torch.cuda._is_in_bad_fork()
    return "yes"


def through_the_runner():
    return running.run_all([running.Check("fork", can_use_cuda)])[0].remark


@needs_emulator
@pytest.mark.cards
def test_on_a_gpu_a_check_is_not_forked_from_a_process_that_asked_for_cuda():
    assert run_on("T4", through_the_runner) == "yes"


@pytest.mark.slow
def test_the_check_of_two_ranks_fails_if_they_learn_nothing(tmp_path):
    assert "differ by at most" in checks._on_two_gpus((), tmp_path / "sound")
    with pytest.raises(AssertionError, match="not close"):
        checks._on_two_gpus(("optimizer.lr=0",), tmp_path / "idle")
