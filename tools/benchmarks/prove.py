"""Proves that hp works on this machine's GPU, with no network, and writes one report. See docs/gpu.md.

    python tools/benchmarks/prove.py [--long] [--only NAME ...] [--report FILE]

Without a GPU, it takes the same checks through the CPU.
"""

import argparse
import importlib.metadata
import importlib.util
import multiprocessing
import os
import platform
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from proofs import Check, checks

# Every fallback to a slower path ends its warning so.
FALLBACK = "which is slower"
LIBRARIES = "torch transformers peft triton bitsandbytes fla-core trl"
_LAST_LINES = 60


class Outcome(NamedTuple):
    name: str
    status: str  # passed, FAILED or not run
    remark: str
    seconds: float = 0.0
    output: str = ""


def _in_child(check: Check, folder: Path, threads: int) -> None:
    os.setsid()  # So that the ranks and peers that it starts end with it.
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    os.environ["HP_CACHE"] = os.environ.get("HP_CACHE") or str(folder.parent / "cache")
    torch.set_num_threads(threads)
    try:
        (folder / "remark").write_text(check.run(folder))
    except BaseException:
        traceback.print_exc()
        sys.exit(1)


def run(check: Check, scratch: Path, threads: int) -> Outcome:
    """Run a check in a process of its own, so that a crash or a hang on the GPU ends only that one."""
    if missing := [name for name in check.needs if importlib.util.find_spec(name) is None]:
        return Outcome(check.name, "not run", f"{missing[0]} is not installed")
    if torch.cuda.is_available() and torch.cuda.device_count() < check.devices:
        return Outcome(check.name, "not run", f"it needs {check.devices} GPUs")
    (folder := scratch / check.name).mkdir()
    child = multiprocessing.get_context("forkserver").Process(target=_in_child, args=(check, folder, threads))
    began = time.monotonic()
    child.start()
    try:
        child.join(check.most_seconds)
    finally:
        if hung := child.is_alive():
            os.killpg(child.pid, signal.SIGKILL)
            child.join()
    seconds, log = time.monotonic() - began, folder / "log"
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    if hung:
        fault = f"it did not end in {check.most_seconds} s"
    elif child.exitcode:
        fault = f"{lines[-1] if lines else 'it crashed'} (status {child.exitcode})"
    else:
        fault = next((line.strip() for line in lines if FALLBACK in line), "")
    remark = fault or (folder / "remark").read_text()
    return Outcome(
        check.name, "FAILED" if fault else "passed", remark, seconds, "\n".join(lines[-_LAST_LINES:])
    )


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "missing"


def report(outcomes: list[Outcome], seconds: float) -> str:
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    versions = ", ".join(f"{name} {_version(name)}" for name in LIBRARIES.split())
    lines = [
        f"# hp on {', '.join(gpus) or 'a CPU, with no GPU'}\n",
        f"{platform.platform()}, Python {platform.python_version()}, CUDA {torch.version.cuda}; {versions}. "
        f"It took {seconds:.0f} s.\n",
        "| check | result | seconds | remark |\n| --- | --- | --- | --- |",
        *(
            f"| {one.name} | {one.status} | {one.seconds:.0f} | {one.remark.replace('|', '/')} |"
            for one in outcomes
        ),
        *(f"\n## {one.name}\n\n```\n{one.output}\n```" for one in outcomes if one.status == "FAILED"),
    ]
    return "\n".join(lines) + "\n"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long", action="store_true", help="run the long benchmarks instead")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--report", type=Path, default=Path("hp-gpu-report.md"), help="[%(default)s]")
    options = parser.parse_args(arguments)
    if options.long and not torch.cuda.is_available():
        parser.error("the long benchmarks need a GPU")
    chosen = {check.name: check for check in checks(long=options.long)}
    if unknown := set(options.only or ()) - chosen.keys():
        parser.error(f"{unknown.pop()} is none of {', '.join(chosen)}")
    if options.report.exists() and not options.report.read_bytes().startswith(b"# hp on "):
        parser.error(f"{options.report} is no earlier report; give another --report")
    os.environ["HF_HUB_OFFLINE"] = "1"
    multiprocessing.set_forkserver_preload(["proofs", "hp_trainer.run.train", "hp_trainer.verify.layout"])
    wanted, began = [chosen[name] for name in options.only or chosen], time.monotonic()
    cores = os.cpu_count() or 1

    def shown(check: Check) -> Outcome:
        outcome = run(check, Path(scratch), torch.get_num_threads() if check.alone else 1)
        print(f"{outcome.name}: {outcome.status}; {outcome.remark}", flush=True)
        return outcome

    # Most of a check's time goes to compiling, so those that measure nothing run side by side.
    with (
        tempfile.TemporaryDirectory(prefix="hp-prove-") as scratch,
        ThreadPoolExecutor(min(cores, 6)) as pool,
    ):
        outcomes = list(pool.map(shown, [check for check in wanted if not check.alone]))
        outcomes += [shown(check) for check in wanted if check.alone]
    options.report.write_text(report(outcomes, time.monotonic() - began))
    print(f"The report is in {options.report}.")
    return int(any(outcome.status == "FAILED" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
