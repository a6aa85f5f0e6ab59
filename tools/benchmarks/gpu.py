"""hp against Unsloth, TRL or a plain loop, on random models. tools/benchmarks/README.md gives the method.

uv run --group benchmark python tools/benchmarks/gpu.py [WORKLOAD ...] [--rounds N] [--unsloth PYTHON]
"""

import argparse
import importlib.util
import json
import random
import statistics
import string
import subprocess
import sys
import tempfile
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from gpu_peer import OUT_OF_MEMORY, SETTINGS, Workload
from hp_mesh import choose_device
from hp_testkit import oracle
from jobs import Run, in_turns, precision, python

# Each model's vocabulary, width, MLP width, layers, heads and key-value heads, and whether it is tied.
_QWEN3 = partial(
    Workload, lora_rank=16, lr=2e-4, length=2048, family="qwen3", more={"head_dim": 128}, peer_rows=8
)
_SMALL, _LARGE = (151936, 1024, 3072, 28, 16, 8), (151936, 4096, 12288, 36, 32, 8)
_EXPERTS = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
WORKLOADS = {
    "0.6b-lora": _QWEN3(_SMALL, tied=True),
    "0.6b-short": _QWEN3(_SMALL, tied=True, length=400, shortest=40, steps=100),
    "1.7b-lora": _QWEN3((151936, 2048, 6144, 28, 16, 8), tied=True),
    "4b-lora": _QWEN3((151936, 2560, 9728, 36, 32, 8), tied=True, peer_rows=4),
    "8b-lora": _QWEN3(_LARGE, peer_rows=2),
    "8b-qlora": _QWEN3(_LARGE, nf4=True, peer_rows=2),
    "1b": Workload((128256, 2048, 8192, 16, 32, 8), tied=True, shortest=2048),
    "moe": Workload(
        (151936, 2048, 6144, 2, 32, 4), length=2048, family="qwen3_moe", more=_EXPERTS, peer_rows=4
    ),
    "small-lora": Workload((32003, 1024, 3072, 8, 16, 8), False, 16, 2e-4, 2048, steps=6, shortest=1024),
    "tiny": Workload((320, 32, 64, 2, 4, 2), tied=True, length=128, steps=3, batch=2, shortest=64),
    "tiny-lora": Workload((320, 32, 64, 2, 4, 2), lora_rank=4, length=128, steps=3, batch=2, shortest=64),
}
LONG = ["0.6b-lora", "0.6b-short", "8b-lora", "1b", "moe"]
PEER = "trl" if importlib.util.find_spec("trl") else "plain"
_TEMPLATE_TOKENS = 21


def write_chats(workload: Workload, file: Path) -> Path:
    """A letter is a token. Seven eighths of each record are learned."""
    rng, chats = random.Random(0), []
    for _ in range(workload.steps * workload.batch):
        letters = rng.randint(workload.shortest or workload.length, workload.length) - _TEMPLATE_TOKENS
        text = "".join(rng.choices(string.ascii_letters, k=letters))
        turns = {"user": text[: letters // 8], "assistant": text[letters // 8 :]}
        chats.append([{"role": role, "content": content} for role, content in turns.items()])
    return oracle.write_chats(file, chats)


def compare(workload: Workload, peers: dict[str, str], rounds: int, folder: Path) -> str:
    """`peers` gives the Python for each peer and setting, such as "trl eager"."""
    script, job = Path(__file__).with_name("gpu_peer.py"), json.dumps(asdict(workload))
    if not (folder / "chats.jsonl").exists():
        python(script, job, folder, "model")
        write_chats(workload, folder / "chats.jsonl")

    def ours() -> Run:
        python(script, job, folder, "hp", precision())
        return Run.read(folder)

    def theirs(peer: str) -> Run | None:
        words = [peers[peer], script, job, folder, *peer.split(), precision()]
        done = subprocess.run(words, capture_output=True, text=True)
        if done.returncode == OUT_OF_MEMORY:
            print(f"{peer} does not fit", flush=True)
            return None
        if done.returncode:
            sys.exit(f"{peer} failed; --settings can leave it out:\n{done.stderr}")
        return Run.read(folder)

    runs = in_turns({"hp": ours} | {peer: partial(theirs, peer) for peer in peers}, rounds)
    rates = {name: statistics.median(run.rate for run in some) for name, some in runs.items()}
    own, mfu = rates.pop("hp"), statistics.median(run.mfu or 0 for run in runs["hp"])
    if not rates:
        return f"hp reaches {mfu:.1%} MFU, and no peer fits"
    best = max(rates, key=rates.__getitem__)
    return (
        f"hp is {own / rates[best]:.2f} times as fast as {best}, the best peer; "
        f"MFU {mfu:.1%} against {mfu * rates[best] / own:.1%}; "
        f"{own:,.0f} tokens/s; {runs['hp'][0].peak_gb:.2f} GB against {runs[best][0].peak_gb:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)} [{', '.join(LONG)}]")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--peer", choices=["trl", "plain"], help="[trl, if it is installed]")
    parser.add_argument("--settings", nargs="*", choices=SETTINGS, default=SETTINGS, help="of that peer")
    parser.add_argument("--unsloth", metavar="PYTHON", help="adds Unsloth, from its own environment")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keeps the models for the next run")
    options = parser.parse_args()
    names = options.workloads or LONG
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"{unknown.pop()} is none of {', '.join(WORKLOADS)}")
    if not torch.cuda.is_available() and not all(name.startswith("tiny") for name in names):
        parser.error("there is no GPU here; only tiny and tiny-lora run without one")
    if torch.cuda.device_count() > 1:
        parser.error("TRL would use every GPU; choose one with CUDA_VISIBLE_DEVICES=0")
    peers = {f"{options.peer or PEER} {setting}": sys.executable for setting in options.settings}
    peers |= {"unsloth eager": options.unsloth} if options.unsloth else {}
    print(f"{choose_device().name}, torch {torch.__version__}", flush=True)
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(options.keep or scratch, name).absolute()).mkdir(parents=True, exist_ok=True)
            print(f"{name}: {compare(WORKLOADS[name], peers, options.rounds, folder)}", flush=True)


if __name__ == "__main__":
    main()
