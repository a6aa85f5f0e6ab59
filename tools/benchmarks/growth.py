"""How a step's time and memory grow with its tokens, and how soon the first step starts.

uv run python tools/benchmarks/growth.py [ALPACA.json] [--only size|start]
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from jobs import fetched, python, run_app, show
from speed import WORKLOAD
from trl_peer import BATCH
from workloads import MODEL, write_alpaca

_PLAIN_START = """
import sys, time, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32, use_kernels=False)
torch.optim.AdamW(model.parameters())
print(time.time())
"""
# The command as a user runs it, ended where its first step asks for its records.
_OUR_START = """
import os, sys, time
from hp_text_sft import main
def watch(event, arguments):
    loader = sys.modules.get("hp_trainer.data.loader")
    if event == "import" and hasattr(loader, "DataLoader"):
        loader.DataLoader.records = lambda *_: (print(time.time(), flush=True), os._exit(0))
sys.addaudithook(watch)
main()
"""


def _size(model: str, data: Path, folder: str) -> None:
    """Eight records once and ten times in a step. Sharing is off, since it would merge the copies."""
    records, runs = json.loads(data.read_text(encoding="utf-8"))[:BATCH], []
    for times, steps in ((1, 6), (10, 2)):
        (file := Path(folder, "repeated.json")).write_text(json.dumps(records * times * steps))
        settings = {**WORKLOAD, "training.global_batch_size": BATCH * times, "data.share_prefixes": "false"}
        runs.append(show(f"{BATCH * times} records a step", run_app("hp_text_sft", model, file, settings)))
    small, large = runs
    print(
        f"10 times the tokens: {10 * small.rate / large.rate:.2f} times the time, "
        f"{large.peak_gb / small.peak_gb:.2f} times the memory"
    )


def _start(model: str, data: Path, folder: str) -> None:
    def seconds(*arguments: object) -> float:
        began = time.time()
        return float(python("-c", *arguments).split()[-1]) - began

    command = (_OUR_START, "train", "--model", model, "--data", data, "--out")
    # The first pair warms the caches.
    pairs = [(seconds(*command, Path(folder, f"run{n}")), seconds(_PLAIN_START, model)) for n in range(4)][1:]
    ours, plain = map(statistics.median, zip(*pairs, strict=True))
    print(f"step 1 starts after {ours:.1f} s; loading the model and building AdamW takes {plain:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("--only", choices=["size", "start"])
    options, model = parser.parse_args(), fetched(MODEL)
    with tempfile.TemporaryDirectory() as folder:
        data = write_alpaca(options.data, folder)
        for name, measure in {"start": _start, "size": _size}.items():
            if options.only in (None, name):
                measure(model, data, folder)


if __name__ == "__main__":
    main()
