"""hp against TRL and Unsloth on one job, in turns. tools/benchmarks/README.md gives the method.

uv run --group benchmark python tools/benchmarks/speed.py [FILE] [--workload NAME] [--rounds N]
"""

import argparse
import platform
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from hp_mesh import choose_device
from jobs import LOSS_TOLERANCE, Run, check_same_job, in_turns, precision, run_app, run_peer, show_medians
from trl_peer import BATCH, CLIP, LR, SETTINGS, STEPS
from workloads import MODEL, WORKLOADS, Workload, with_our_tokens

WORKLOAD = {"optimizer.lr": LR, "training.global_batch_size": BATCH, "training.max_grad_norm": CLIP}
# These peers are hp itself, with one feature off.
OWN = {"unshared": {"data.share_prefixes": "false"}, "unquantized": {"model.quantization": "none"}}
UNSLOTH = "unsloth"
PEERS = [*SETTINGS, *(f"{name}+allocator" for name in SETTINGS), *OWN, UNSLOTH]


def _ours(job: Workload, further: Mapping[str, object]) -> Run:
    settings = {**WORKLOAD, "training.global_batch_size": job.batch, **job.settings, **further}
    return run_app(job.module, job.model, job.data, settings, job.ranks)


def _theirs(job: Workload, setting: str) -> Run:
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={job.ranks}"]
    script = [*(launcher if job.ranks > 1 else ()), Path(__file__).with_name("trl_peer.py")]
    sizes = (STEPS, job.batch, job.settings.get("lora.rank", 0))
    return run_peer(*script, job.model, job.peer_data or job.data, setting, precision(), *sizes)


def _unsloth(job: Workload, executable: str) -> Run:
    script, nf4 = Path(__file__).with_name("unsloth_peer.py"), int("model.quantization" in job.settings)
    sizes = (STEPS, job.batch, job.settings.get("lora.rank", 0))
    with tempfile.TemporaryDirectory() as scratch:
        tokens = job.peer_data or with_our_tokens(job, scratch).peer_data
        return run_peer(script, job.model, tokens, precision(), *sizes, nf4, executable=executable)


def _check(ours: Run, peer: Run, name: str) -> None:
    # Unquantized weights are another model, with other losses.
    check_same_job(ours, peer, name, 1 if name == "hp unquantized" else LOSS_TOLERANCE)


def compare(job: Workload, peers: list[str], rounds: int, unsloth: str = "") -> dict[str, list[Run]]:
    """Each round runs hp, and then each peer."""
    print(f"{choose_device().name}, {platform.machine()}, {precision()}", flush=True)
    sides = {"hp": partial(_ours, job, {})}
    for setting in peers:
        if setting in OWN:
            sides[f"hp {setting}"] = partial(_ours, job, OWN[setting])
        elif setting == UNSLOTH:
            sides["Unsloth"] = partial(_unsloth, job, unsloth)
        else:
            sides[f"TRL {setting}"] = partial(_theirs, job, setting)
    show_medians(runs := in_turns(sides, rounds, _check))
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
        job = WORKLOADS[options.workload](options.model, options.data, scratch)
        compare(job, options.peers, options.rounds, options.unsloth)


if __name__ == "__main__":
    main()
