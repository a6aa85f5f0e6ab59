"""hp against TRL on SmolVLM-256M-Instruct: an unsplit image in each record, and the tower frozen.

uv run --group benchmark python tools/benchmarks/vision.py [--rounds N]
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText

from hp_mesh import choose_device, keep_freed_memory
from hp_testkit.vision import picture
from jobs import fetched
from speed import compare
from trl_peer import BATCH, STEPS
from words import sentences
from workloads import Workload

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PEERS = ["default", "padded", "accumulating"]


@torch.no_grad()
def tower_seconds(model: str) -> float:
    """For one step's images, as hp runs it."""
    keep_freed_memory()
    dtype = torch.bfloat16 if choose_device().fast_bf16 else torch.float32
    whole = AutoModelForImageTextToText.from_pretrained(model, dtype=dtype, use_kernels=False)
    tower, times = whole.get_encoder("image"), []
    for _ in range(4):
        began = time.perf_counter()
        tower(torch.randn(1, 3, 512, 512, dtype=dtype))
        times.append(time.perf_counter() - began)
    return BATCH * statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    options, rng, model = parser.parse_args(), random.Random(0), fetched(MODEL)
    with tempfile.TemporaryDirectory() as scratch:
        records = []
        for number in range(STEPS * BATCH):
            picture(640, 480, number).save(image := Path(scratch, f"{number}.jpg"))
            question, answer = sentences(rng, rng.randint(5, 20)), sentences(rng, rng.randint(30, 120))
            records.append({"instruction": question, "output": answer, "image": str(image)})
        (data := Path(scratch, "records.json")).write_text(json.dumps(records))
        job = Workload(model, data, {"data.processor.do_image_splitting": "false"}, module="hp_vlm_sft")
        runs = compare(job, options.peers, options.rounds)
    tower = tower_seconds(model)
    for name, some in runs.items():
        step = statistics.median(statistics.fmean(run.seconds[1:]) for run in some)
        print(f"{name}: {BATCH / step:.3f} samples/s; the tower alone takes {tower / step:.0%} of that step")


if __name__ == "__main__":
    main()
