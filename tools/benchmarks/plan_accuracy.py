"""`plan` against real CPU runs' peak memory, and its time for a 70B model. See tools/benchmarks/README.md.

uv run python tools/benchmarks/plan_accuracy.py [--only NAME ...]
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from jobs import python
from words import sentences

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
KEYS = [
    "training.device=cpu",
    "training.train_iters=2",
    "training.global_batch_size=4",
    "data.eval_fraction=0",
    "checkpoint.export=false",
]
# The model, its ranks, and the keys that `plan` has to hold fixed.
RUNS = {
    "one-rank": (SMALL, 1, []),
    "fsdp": (
        SMALL,
        2,
        ["fsdp_config.dp_shard_size=2", "accelerator.cp_size=1", "training.micro_batch_tokens=256"],
    ),
    "tp": (SMALL, 3, ["accelerator.tp_size=3"]),
    "recomputation": (SMALL, 1, ["model.activation_checkpointing=full"]),
    "large": (LARGE, 1, []),
    "lora": (LARGE, 1, ["lora.rank=16"]),
    "nf4": (LARGE, 1, ["lora.rank=16", "model.quantization=nf4"]),
    "offload": (LARGE, 1, ["lora.rank=16", "model.activation_checkpointing=offload"]),
    "slices": (LARGE, 1, ["lora.rank=16", "model.mlp_chunk_tokens=128"]),
    "8-bit": (LARGE, 1, ["optimizer.name=adamw_8bit"]),
    "bf16-masters": (LARGE, 1, ["training.master_weights=bf16"]),
    # A CPU without fp16 instructions takes long over it.
    "fp16": (SMALL, 1, ["training.precision=fp16", "training.global_batch_size=1"]),
}
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 8192}
TOLERANCE, MOST_SECONDS = 0.15, 120


def write_data(file: Path, records: int, most_words: int) -> Path:
    rng = random.Random(0)
    rows = (
        {
            key: sentences(rng, rng.randint(most_words // 8, most_words // 2))
            for key in ("instruction", "output")
        }
        for _ in range(records)
    )
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def plan(*arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "hp_text_sft", "plan", "--json", *map(str, arguments)]
    return dict(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))


def compare(name: str, folder: Path) -> bool:
    model, ranks, keys = RUNS[name]
    run = ["--model", model, "--data", write_data(folder / "short.jsonl", 8, 240), *KEYS, *keys]
    answer = plan(*run, "--devices", ranks)
    with tempfile.TemporaryDirectory() as out:
        python("-m", "hp_text_sft", "train", *run, *answer["overrides"], "--nproc", ranks, "--out", out)
        last = json.loads(Path(out, "metrics.jsonl").read_text().splitlines()[-1])
    planned, measured = answer["peak_memory_gb"], last["memory/host_peak_rss_gb"]
    print(
        f"{name:<14} {model.partition('/')[2]:<22} {answer['candidates'][0]['layout']:<18} "
        f"plan {planned:5.2f} GB  measured {measured:5.2f} GB  {planned / measured - 1:+.0%}",
        flush=True,
    )
    return bool(abs(planned / measured - 1) <= TOLERANCE)


def time_70b(folder: Path) -> bool:
    AutoConfig.for_model("llama", **LLAMA_70B).save_pretrained(model := folder / "70b")
    AutoTokenizer.from_pretrained(SMALL).save_pretrained(model)
    run = ["--model", model, "--data", write_data(folder / "long.jsonl", 512, 3600)]
    began, before = time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    answer = plan(*run, "training.global_batch_size=256", "--devices", 64, "--device-memory", "80GB")
    seconds, cpu = time.monotonic() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    best = answer["candidates"][0]
    print(
        f"70B on 64 x 80 GB: {best['layout']}, {best['peak_memory_gb']:.1f} GB; {seconds:.0f} s, {cpu:.0f} s "
        "of CPU"
    )
    return bool(answer["fits"] and best["dry_run"] and seconds < MOST_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*RUNS, "70b"], default=[*RUNS, "70b"])
    with tempfile.TemporaryDirectory() as name:
        folder, cases = Path(name), parser.parse_args().only
        missed = [
            case for case in cases if not (time_70b(folder) if case == "70b" else compare(case, folder))
        ]
    if missed:
        sys.exit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
