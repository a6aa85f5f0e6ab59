"""The command that proves a GPU, in its CPU form."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "tools" / "benchmarks"
FAULTY = """
import os, sys, time, warnings
import prove
from proofs import Check

def crash(_): os.abort()
def hang(_): time.sleep(99)
def sound(_): return "fine"
def fall_back(_):
    warnings.warn("a kernel is off, which is slower")
    return "fine"

if __name__ == "__main__":
    own = [Check("crash", crash), Check("hang", hang, most_seconds=1), Check("fallback", fall_back)]
    own += [Check("extra", sound, ("no_such_module",)), Check("sound", sound, alone=True)]
    real = prove.checks
    prove.checks = lambda long: own + real(long=long)
    sys.exit(prove.main())
"""


@pytest.mark.slow
def test_every_check_passes_and_planted_faults_are_reported(tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    path = os.pathsep.join([str(BENCHMARKS), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, "faulty.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
    )
    report = (tmp_path / "hp-gpu-report.md").read_text()
    results = dict(re.findall(r"^\| (\S+) \| (passed|FAILED|not run) ", report, re.M))
    faults = {name: result for name, result in results.items() if result != "passed"}
    assert faults == {"crash": "FAILED", "hang": "FAILED", "fallback": "FAILED", "extra": "not run"}, report
    assert {"sound", "dense", "moe-nf4", "hybrid-lora", "vision-lora", "resume", "plan", "speed"} <= set(
        results
    )
    assert done.returncode == 1
