"""hp against TRL on one fine-tuning job, in alternating processes. docs/performance.md gives the method.

uv run --group benchmark python tools/benchmarks/speed.py [FILE] [--workload NAME] [--rounds N]
"""

import argparse
import json
import platform
import statistics
import tempfile
from collections.abc import Mapping
from pathlib import Path

from hp_mesh import choose_device
from jobs import Run, check_same_job, python, run_app, show
from trl_peer import BATCH, CLIP, LR, SETTINGS, STEPS
from workloads import MODEL, WORKLOADS, Workload

LOSS_TOLERANCE = 0.03
WORKLOAD = {"optimizer.lr": LR, "training.global_batch_size": BATCH, "training.max_grad_norm": CLIP}
UNSHARED = "unshared"
PEERS = [*SETTINGS, *(f"{name}+allocator" for name in SETTINGS), UNSHARED]


def _ours(job: Workload, further: Mapping[str, object]) -> Run:
    settings = {**WORKLOAD, "training.global_batch_size": job.batch, **job.settings, **further}
    return run_app(job.module, job.model, job.data, settings, job.ranks)


def _theirs(job: Workload, setting: str, precision: str) -> Run:
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={job.ranks}"] * (
        job.ranks > 1
    )
    with tempfile.TemporaryDirectory() as out:
        peer = (Path(__file__).with_name("trl_peer.py"), job.model, job.peer_data or job.data, setting)
        python(*launcher, *peer, precision, out, STEPS, job.batch, job.settings.get("lora.rank", 0))
        return Run(**json.loads(Path(out, "run.json").read_text()))


def compare(job: Workload, peers: list[str], rounds: int) -> dict[str, list[Run]]:
    """Each round runs hp, and then each peer."""
    device, runs = choose_device(), dict[str, list[Run]]()
    precision = "bf16" if device.fast_bf16 else "fp32"
    print(f"{device.name}, {platform.machine()}, {precision}", flush=True)
    for _ in range(rounds):
        runs.setdefault("hp", []).append(ours := show("hp", _ours(job, {})))
        for setting in peers:
            name = f"hp {setting}" if setting == UNSHARED else f"TRL {setting}"
            peer = (
                _ours(job, {"data.share_prefixes": "false"})
                if setting == UNSHARED
                else _theirs(job, setting, precision)
            )
            check_same_job(ours, show(name, peer), name, LOSS_TOLERANCE)
            runs.setdefault(name, []).append(peer)
    rates = {name: statistics.median(run.rate for run in some) for name, some in runs.items()}
    for name in sorted(runs, key=rates.__getitem__, reverse=True):
        memory = statistics.median(run.peak_gb for run in runs[name])
        ratio = f"; hp is {rates['hp'] / rates[name]:.2f} times as fast" * (name != "hp")
        print(f"median of {name}: {rates[name]:.1f} tokens/s in {memory:.2f} GB{ratio}")
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", nargs="?", type=Path, help="a JSON array of Alpaca records, or of chats [made up]"
    )
    parser.add_argument("--workload", choices=list(WORKLOADS), default="full")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, default=["default", "padding-free", "accumulating"]
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compare(
            WORKLOADS[options.workload](options.model, options.data, scratch), options.peers, options.rounds
        )


if __name__ == "__main__":
    main()
