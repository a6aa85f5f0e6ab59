"""`doctor` on a CPU, and its checks on emulated cards."""

import os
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

if __name__ == "__main__":
    own = [Check("crash", crash), Check("hang", hang, most_seconds=1), Check("fallback", fall_back)]
    own += [Check("fail", fail), Check("extra", sound, ("no_such_module",))]
    own += [Check("sound", sound, alone=True)]
    real = checks.for_this_machine
    checks.for_this_machine = lambda: own + real()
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
    faults = dict.fromkeys(("crash", "hang", "fail"), "FAILED") | {"fallback": "slow"}
    faults |= dict.fromkeys(("extra", "fsdp", "tp", "interleaved"), "not run")
    assert {name: result for name, result in results.items() if result != "passed"} == faults, report
    assert {"sound", "dense", "moe-nf4", "vision-lora", "dpo", "resume", "plan", "speed"} <= set(results)
    assert status == 1 and "\n- a kernel is off, which is slower: no compiler\n" in report
    assert "RuntimeError: a | b\n````" in report and "| RuntimeError: a / b (status 1) |" in report
    assert [doctor(tmp_path, "--only", "fallback", *flag)[0] for flag in ([], ["--strict"])] == [0, 1]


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


def described():
    del os.environ["TORCH_COMPILE_DISABLE"]
    return machine.describe()


@needs_emulator
@pytest.mark.parametrize(
    ("card", "capability", "causes"),
    [("T4", "7.5", ["fp16", "experts"]), ("4090", "8.9", ["experts"]), ("H100", "9.0", ["flash-attn-3"])],
)
def test_it_says_what_is_slow_on_each_card(card, capability, causes):
    name, found, slow = run_on(card, described)
    assert card in name and f"compute capability {capability}" in found[0]
    assert all(cause in line for cause, line in zip(causes, slow, strict=True))


def one_check(name, folder):
    warnings.filterwarnings("error", ".*which is slower(?!.*pip install)")
    socket.socket.connect = lambda *_: pytest.fail("a check used the network")
    speed._LARGE = speed._SMALL
    return next(check for check in checks.for_this_machine() if check.name == name).run(folder)


@needs_emulator
@pytest.mark.cards
@pytest.mark.parametrize("card", ["T4", "H100"])
@pytest.mark.parametrize("name", [check.name for check in checks.for_this_machine() if not check.gpus])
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
