"""hp against TRL on one fine-tuning job, in alternating processes. docs/performance.md gives the method.

uv run --group benchmark python tools/benchmarks/speed.py [ALPACA.json] [--rounds N]
"""

import argparse
import json
import platform
import random
import statistics
import tempfile
from collections.abc import Mapping
from pathlib import Path

from hp_mesh import choose_device
from jobs import Run, check_same_job, fetched, python, run_app, show
from trl_peer import BATCH, CLIP, LR, SETTINGS, STEPS
from words import sentences

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOSS_TOLERANCE = 0.03
WORKLOAD = {"optimizer.lr": LR, "training.global_batch_size": BATCH, "training.max_grad_norm": CLIP}


def write_workload(alpaca: Path | None, folder: str) -> Path:
    """Without a file, lengths like Alpaca's: a short request, and an answer of a few words to a page."""
    rng = random.Random(0)
    records = (
        json.loads(alpaca.read_text(encoding="utf-8"))
        if alpaca
        else [
            {
                "instruction": sentences(rng, rng.randint(6, 30)),
                "output": sentences(rng, int(380 * rng.random() ** 2) + 3),
            }
            for _ in range(STEPS * BATCH)
        ]
    )
    if len(records) < STEPS * BATCH:
        raise SystemExit(f"the workload needs {STEPS * BATCH} records")
    Path(folder, "records.json").write_text(json.dumps(records[: STEPS * BATCH]), encoding="utf-8")
    return Path(folder, "records.json")


def compare(
    module: str, model: str, data: Path, settings: Mapping[str, object], peers: list[str]
) -> dict[str, list[Run]]:
    device, runs = choose_device(), dict[str, list[Run]]()
    precision = "bf16" if device.fast_bf16 else "fp32"
    print(f"{device.name}, {platform.machine()}, {precision}", flush=True)
    for setting in peers:
        ours = show("hp", run_app(module, model, data, {**WORKLOAD, **settings}))
        with tempfile.TemporaryDirectory() as out:
            python(Path(__file__).with_name("trl_peer.py"), model, data, setting, precision, out)
            peer = show(f"TRL {setting}", Run(**json.loads(Path(out, "run.json").read_text())))
        check_same_job(ours, peer, setting, LOSS_TOLERANCE)
        runs.setdefault("hp", []).append(ours)
        runs.setdefault(f"TRL {setting}", []).append(peer)
    rates = {name: statistics.median(run.rate for run in some) for name, some in runs.items()}
    best = max((name for name in rates if name != "hp"), key=rates.__getitem__)
    print(f"medians: hp is {rates['hp'] / rates[best]:.2f} times as fast as {best}, the best peer")
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="a JSON array of Alpaca records [made up]")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument(
        "--peers", nargs="+", choices=list(SETTINGS), default=["default", "padding-free", "accumulating"]
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compare(
            "hp_text_sft",
            fetched(options.model),
            write_workload(options.data, scratch),
            {},
            options.peers * options.rounds,
        )


if __name__ == "__main__":
    main()
