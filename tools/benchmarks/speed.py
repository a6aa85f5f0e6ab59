"""hp against TRL on one fine-tuning job, in alternating processes. docs/performance.md gives the method.

uv run --group benchmark python tools/benchmarks/speed.py [ALPACA.json] [--rounds N]
"""

import argparse
import json
import platform
import random
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

from hp_mesh import choose_device
from trl_peer import BATCH, CLIP, LR, SETTINGS, STEPS
from words import sentences

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOSS_TOLERANCE = 0.03


@dataclass(frozen=True)
class Run:
    losses: list[float]
    tokens: list[int]
    seconds: list[float]
    peak_gb: float

    @property
    def rate(self) -> float:
        """Step 1 is not timed."""
        return sum(self.tokens[1:]) / sum(self.seconds[1:])


def made_up_records() -> list[dict[str, str]]:
    """Lengths like Alpaca's: a short request, and an answer of a few words to a page."""
    rng = random.Random(0)
    return [
        {
            "instruction": sentences(rng, rng.randint(6, 30)),
            "output": sentences(rng, int(380 * rng.random() ** 2) + 3),
        }
        for _ in range(STEPS * BATCH)
    ]


def run_hp(model: str, data: Path) -> Run:
    with tempfile.TemporaryDirectory() as out:
        workload = ["data.shuffle=false", "lr_scheduler.name=constant", f"optimizer.lr={LR}"]
        workload += [f"training.global_batch_size={BATCH}", f"training.max_grad_norm={CLIP}"]
        _python("-m", "hp_text_sft", "train", "--model", model, "--data", str(data), "--out", out, *workload)
        steps = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    losses, tokens, seconds = (
        [step[key] for step in steps]
        for key in ("training/total_loss", "data/step_tokens", "performance/step_time")
    )
    return Run(losses, tokens, seconds, steps[-1]["memory/host_peak_rss_gb"])


def run_trl(model: str, data: Path, setting: str, precision: str) -> Run:
    with tempfile.TemporaryDirectory() as out:
        _python(str(Path(__file__).with_name("trl_peer.py")), model, str(data), setting, precision, out)
        return Run(**json.loads(Path(out, "run.json").read_text()))


def _python(*arguments: str) -> None:
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{done.stdout}{done.stderr}")


def _check_same_job(ours: Run, peer: Run, name: str) -> None:
    if ours.tokens != peer.tokens:
        sys.exit(f"void: hp trained on {ours.tokens} tokens, and {name} on {peer.tokens}")
    if not all(abs(a - b) <= LOSS_TOLERANCE * b for a, b in zip(ours.losses, peer.losses, strict=True)):
        sys.exit(f"void: hp's losses are {ours.losses}, and those of {name} {peer.losses}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="a JSON array of Alpaca records [made up]")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--peers", nargs="+", choices=list(SETTINGS), default=list(SETTINGS))
    options = parser.parse_args()
    records = json.loads(options.data.read_text(encoding="utf-8")) if options.data else made_up_records()
    if len(records) < STEPS * BATCH:
        parser.error(f"the workload needs {STEPS * BATCH} records")
    model = options.model
    if not Path(model).is_dir():
        model = snapshot_download(model, allow_patterns=["*.json", "*.jinja", "*.txt", "*.safetensors"])
    device = choose_device()
    precision = "bf16" if device.fast_bf16 else "fp32"
    print(f"{device.name}, {platform.machine()}, {precision}", flush=True)

    runs: dict[str, list[Run]] = {}

    def note(name: str, run: Run) -> Run:
        runs.setdefault(name, []).append(run)
        losses = " ".join(f"{loss:.4f}" for loss in run.losses)
        print(f"{name:<18} {run.rate:8.1f} tokens/s {run.peak_gb:5.1f} GB  losses {losses}", flush=True)
        return run

    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "records.json")
        data.write_text(json.dumps(records[: STEPS * BATCH]), encoding="utf-8")
        for setting in options.peers * options.rounds:
            ours = note("hp", run_hp(model, data))
            _check_same_job(ours, note(f"TRL {setting}", run_trl(model, data, setting, precision)), setting)
    rates = {name: statistics.median(run.rate for run in some) for name, some in runs.items()}
    best = max((name for name in rates if name != "hp"), key=rates.__getitem__)
    print(f"medians: hp is {rates['hp'] / rates[best]:.2f} times as fast as {best}, the best peer")


if __name__ == "__main__":
    main()
