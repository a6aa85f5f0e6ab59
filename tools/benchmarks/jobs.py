"""One training run in a process of its own, and what was measured of it."""

import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from hp_mesh import choose_device
from hp_models import ModelSource

LOSS_TOLERANCE = 0.03
# A child's peak memory starts from its parent's, so a small process stands between.
_TIMER = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(f"\\n{time.perf_counter() - began} {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss}")
"""


class JobFailed(SystemExit):
    """Its message ends with the job's output."""


@dataclass(frozen=True)
class Run:
    losses: list[float]
    tokens: list[int]
    seconds: list[float]
    peak_gb: float  # of the first rank
    mfu: float | None = None  # the share of the machine's measured matmul rate

    @classmethod
    def read(cls, folder: Path | str) -> "Run":
        return cls(**json.loads(Path(folder, "run.json").read_text()))

    @property
    def rate(self) -> float:
        return sum(_timed(self.tokens)) / sum(_timed(self.seconds))


def _timed(steps: list[Any]) -> list[Any]:
    """Step 1 is not timed, unless there is no other."""
    return steps[1:] or steps


Check = Callable[[Run, Run, str], None]  # It exits if hp and the named peer did different jobs.


def run_app(module: str, model: object, data: object, settings: Mapping[str, object], ranks: int = 1) -> Run:
    """In file order and at a constant rate, as the peers train."""
    settings = {
        "data.shuffle": "false",
        "lr_scheduler.name": "constant",
        "checkpoint.export": "false",
        "data.eval_fraction": 0,
        **({} if "training.train_iters" in settings else {"training.epochs": 1}),
        "optimizer.lr": 2e-5,
        **settings,
    }
    with tempfile.TemporaryDirectory() as out:
        flags = ("--model", model, "--data", data, f"--nproc={ranks}", "--out", out)
        python("-m", module, "train", *flags, *(f"{key}={value}" for key, value in settings.items()))
        steps = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    losses, tokens, seconds = (
        [step[key] for step in steps]
        for key in ("training/total_loss", "data/step_tokens", "performance/step_time")
    )
    if "grpo.group_size" in settings:  # Then the sampled tokens count.
        each = (step["training/completion_length"] * step["data/step_samples"] for step in steps)
        tokens = [round(count * int(str(settings["grpo.group_size"]))) for count in each]
    # The reference's passes came before step 1, and each step is charged its share of them.
    ahead = steps[0].get("performance/reference_time", 0) / sum(tokens)
    seconds = [own + ahead * count for own, count in zip(seconds, tokens, strict=True)]
    if not all(step["training/grad_norm"] for step in steps):
        sys.exit("void: a step of hp's had no gradient")
    at_peak = sum(step["performance/mfu"] * step["performance/step_time"] for step in _timed(steps))
    peak_gb = steps[-1]["memory/host_peak_rss_gb"]
    return Run(losses, tokens, seconds, peak_gb, at_peak / sum(_timed(seconds)))


def run_peer(*arguments: object, executable: str = sys.executable) -> Run:
    """Run a peer's script. It gets a new folder for its run.json as its last argument."""
    with tempfile.TemporaryDirectory() as out:
        python(*arguments, out, executable=executable, preexec_fn=_within_memory)
        return Run.read(out)


def _within_memory() -> None:
    """A job that does not fit then fails by itself, and the system kills no other."""
    resource.setrlimit(resource.RLIMIT_DATA, (int(0.85 * psutil.virtual_memory().available),) * 2)


def timed(units: int, *arguments: object) -> Run:
    """Time a whole process, whose input is so many units."""
    printed = python("-c", _TIMER, sys.executable, *arguments)
    seconds, peak_kb = map(float, printed.splitlines()[-1].split())
    return Run([], [0, units], [0, seconds], peak_kb / 2**20)


def samples_of(module: str, model: object, data: Path, settings: Mapping[str, object] = {}) -> list[Any]:
    """Return each sample's tokens and weights, as hp trains on them."""
    keys = (f"{key}={value}" for key, value in settings.items())
    flags = ("--model", model, "--data", data, "--json", "--show", 10_000, "data.eval_fraction=0")
    return list(json.loads(python("-m", module, "data", *flags, *keys))["samples"])


def precision() -> str:
    return "bf16" if choose_device().fast_bf16 else "fp32"


def python(*arguments: object, executable: str = sys.executable, **options: Any) -> str:
    """Return what it prints. A fallback to a slower path is passed on, since it explains a figure."""
    done = subprocess.run([executable, *map(str, arguments)], capture_output=True, text=True, **options)
    if done.returncode:
        raise JobFailed(f"{' '.join(map(str, arguments))} failed:\n{done.stdout}{done.stderr}")
    for line in dict.fromkeys((done.stdout + done.stderr).splitlines()):
        if "which is slower" in line or line.startswith("run: "):
            print(f"  {line}", flush=True)
    return done.stdout


def fetched(model: str) -> str:
    return str(ModelSource(model).weight_files[0].parent)


def check_same_job(ours: Run, peer: Run, name: str, tolerance: float = LOSS_TOLERANCE) -> None:
    if ours.tokens != peer.tokens:
        sys.exit(f"void: hp trained on {ours.tokens} tokens, and {name} on {peer.tokens}")
    if not all(abs(a - b) <= tolerance * b for a, b in zip(ours.losses, peer.losses, strict=True)):
        sys.exit(f"void: hp's losses are {ours.losses}, and those of {name} {peer.losses}")


def in_turns(
    sides: Mapping[str, Callable[[], Run | None]], rounds: int, check: Check = check_same_job
) -> dict[str, list[Run]]:
    """Run each side once a round. `check` compares the first with each other one that gives a run."""
    first, runs = next(iter(sides)), dict[str, list[Run]]()
    for name, side in list(sides.items()) * rounds:
        if run := side():
            runs.setdefault(name, []).append(show(name, run))
            if name != first:
                check(runs[first][-1], run, name)
    return runs


def show(name: str, run: Run) -> Run:
    losses = "".join(f" {loss:.4f}" for loss in run.losses[:5])
    mfu = f"  MFU {run.mfu:.0%}" if run.mfu else ""
    steps = f"{run.rate:8.1f} tokens/s  step 1 {run.seconds[0]:.1f} s  losses{losses}{mfu}"
    print(f"{name:<26} {run.peak_gb:5.2f} GB {steps if losses else f'{run.seconds[1]:8.1f} s'}", flush=True)
    return run
