"""hp against TRL, or else a plain loop, on random models. tools/benchmarks/README.md gives the method.

uv run --group benchmark python tools/benchmarks/gpu.py [WORKLOAD ...] [--rounds N]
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
_QWEN3 = partial(Workload, lora_rank=16, lr=2e-4, length=2048, family="qwen3", more={"head_dim": 128})
_SMALL, _LARGE = (151936, 1024, 3072, 28, 16, 8), (151936, 4096, 12288, 36, 32, 8)
_EXPERTS = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
WORKLOADS = {
    "0.6b-lora": _QWEN3(_SMALL, tied=True),
    "0.6b-short": _QWEN3(_SMALL, tied=True, length=400, shortest=40, steps=40),
    "1.7b-lora": _QWEN3((151936, 2048, 6144, 28, 16, 8), tied=True),
    "4b-lora": _QWEN3((151936, 2560, 9728, 36, 32, 8), tied=True),
    "8b-lora": _QWEN3(_LARGE),
    "8b-qlora": _QWEN3(_LARGE, nf4=True),
    "1b": Workload((128256, 2048, 8192, 16, 32, 8), tied=True, shortest=2048),
    "moe": Workload((151936, 2048, 6144, 2, 32, 4), length=2048, family="qwen3_moe", more=_EXPERTS),
    "small-lora": Workload((32003, 1024, 3072, 8, 16, 8), False, 16, 2e-4, 2048, steps=6, shortest=1024),
    "tiny": Workload((320, 32, 64, 2, 4, 2), tied=True, length=128, steps=3, batch=2, shortest=64),
    "tiny-lora": Workload((320, 32, 64, 2, 4, 2), lora_rank=4, length=128, steps=3, batch=2, shortest=64),
}
LONG = ["0.6b-lora", "1b", "8b-lora"]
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


def compare(workload: Workload, peer: str, settings: list[str], rounds: int, folder: Path) -> str:
    script, job = Path(__file__).with_name("gpu_peer.py"), json.dumps(asdict(workload))
    python(script, job, folder, "model")
    write_chats(workload, folder / "chats.jsonl")

    def ours() -> Run:
        python(script, job, folder, "hp", precision())
        return Run.read(folder)

    def theirs(setting: str) -> Run | None:
        words = [sys.executable, script, job, folder, peer, setting, "1", precision()]
        done = subprocess.run(words, capture_output=True, text=True)
        if done.returncode == OUT_OF_MEMORY:
            print(f"{peer} {setting} does not fit", flush=True)
            return None
        if done.returncode:
            sys.exit(f"{peer} {setting} failed; --settings can leave it out:\n{done.stderr}")
        return Run.read(folder)

    runs = in_turns({"hp": ours} | {f"{peer} {one}": partial(theirs, one) for one in settings}, rounds)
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
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)} [the first three]")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--peer", choices=["trl", "plain"], help="[trl, if it is installed]")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    options = parser.parse_args()
    names = options.workloads or LONG
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"{unknown.pop()} is none of {', '.join(WORKLOADS)}")
    if not torch.cuda.is_available() and not all(name.startswith("tiny") for name in names):
        parser.error("there is no GPU here; only tiny and tiny-lora run without one")
    if torch.cuda.device_count() > 1:
        parser.error("TRL would use every GPU; choose one with CUDA_VISIBLE_DEVICES=0")
    peer = options.peer or PEER
    print(f"{choose_device().name}, torch {torch.__version__}", flush=True)
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name}: {compare(WORKLOADS[name], peer, options.settings, options.rounds, Path(folder))}")


if __name__ == "__main__":
    main()
