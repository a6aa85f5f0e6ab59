"""hp against TRL and Unsloth on one fine-tuning job, in turns. docs/performance.md gives the method.

uv run --group benchmark python tools/benchmarks/speed.py [FILE] [--workload NAME] [--rounds N]
"""

import argparse
import json
import platform
import tempfile
from collections.abc import Mapping
from pathlib import Path

from hp_mesh import choose_device
from jobs import Run, check_same_job, python, run_app, show, show_medians
from trl_peer import BATCH, CLIP, LR, SETTINGS, STEPS
from workloads import MODEL, WORKLOADS, Workload, with_our_tokens

LOSS_TOLERANCE = 0.03
WORKLOAD = {"optimizer.lr": LR, "training.global_batch_size": BATCH, "training.max_grad_norm": CLIP}
# These peers are hp itself, with one feature off.
OWN = {"unshared": {"data.share_prefixes": "false"}, "unquantized": {"model.quantization": "none"}}
UNSLOTH = "unsloth"
PEERS = [*SETTINGS, *(f"{name}+allocator" for name in SETTINGS), *OWN, UNSLOTH]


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


def _unsloth(job: Workload, precision: str, executable: str) -> Run:
    with tempfile.TemporaryDirectory() as out:
        tokens = job.peer_data or with_our_tokens(job, out).peer_data
        sizes = (
            STEPS,
            job.batch,
            job.settings.get("lora.rank", 0),
            int("model.quantization" in job.settings),
        )
        script = Path(__file__).with_name("unsloth_peer.py")
        python(script, job.model, tokens, precision, out, *sizes, executable=executable)
        return Run(**json.loads(Path(out, "run.json").read_text()))


def compare(job: Workload, peers: list[str], rounds: int, unsloth: str = "") -> dict[str, list[Run]]:
    """Each round runs hp, and then each peer."""
    device, runs = choose_device(), dict[str, list[Run]]()
    precision = "bf16" if device.fast_bf16 else "fp32"
    print(f"{device.name}, {platform.machine()}, {precision}", flush=True)
    for _ in range(rounds):
        runs.setdefault("hp", []).append(ours := show("hp", _ours(job, {})))
        for setting in peers:
            if setting in OWN:
                name, peer = f"hp {setting}", _ours(job, OWN[setting])
            elif setting == UNSLOTH:
                name, peer = "Unsloth", _unsloth(job, precision, unsloth)
            else:
                name, peer = f"TRL {setting}", _theirs(job, setting, precision)
            # Unquantized weights are another model, with other losses.
            check_same_job(ours, show(name, peer), name, 1 if setting == "unquantized" else LOSS_TOLERANCE)
            runs.setdefault(name, []).append(peer)
    show_medians(runs)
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
    parser.add_argument("--unsloth", metavar="PYTHON", help="the Python of an environment that has Unsloth")
    options = parser.parse_args()
    if UNSLOTH in options.peers and not options.unsloth:
        parser.error("Unsloth pins its own torch; install it apart, and name that Python with --unsloth")
    with tempfile.TemporaryDirectory() as scratch:
        compare(
            WORKLOADS[options.workload](options.model, options.data, scratch),
            options.peers,
            options.rounds,
            options.unsloth,
        )


if __name__ == "__main__":
    main()
