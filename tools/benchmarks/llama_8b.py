"""Memory at the shape of Llama 3.1 8B: what `plan` fits on small cards, and the peak of a real QLoRA step.

    python tools/benchmarks/llama_8b.py FOLDER [--run] [KEY=VALUE ...]

`--run` writes 16 GB of random bf16 weights into FOLDER, once, and as much again for the export.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from transformers import LlamaConfig

from hp_models import build_model
from hp_models.io.tensor_files import write_safetensors
from hp_testkit.tiny import tiny_tokenizer

CONFIG = LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=131072,
    dtype="bfloat16",
)
QLORA = ["lora.rank=16", "model.quantization=nf4"]
LEAN = ["optimizer.name=adamw_8bit", "training.master_weights=bf16"]
CARDS = [("QLoRA", QLORA, 4096, "8GB"), ("QLoRA", QLORA, 100_000, "24GB"), ("in full", LEAN, 4096, "80GB")]
COMMAND = [sys.executable, "-m", "hp_text_sft"]


def job(folder: Path, tokens: int) -> list[str]:
    """Return the arguments for one step on one record, nearly all of whose tokens are learned."""
    ids = torch.randint(CONFIG.vocab_size, (tokens,), generator=torch.Generator().manual_seed(0)).tolist()
    data = folder / f"{tokens}.jsonl"
    data.write_text(json.dumps({"prompt_ids": ids[:1], "completion_ids": ids[1:]}) + "\n")
    keys = [f"data.max_seq_len={tokens}", "training.global_batch_size=1", "training.precision=bf16"]
    return ["--model", str(folder / "model"), "--data", str(data), *keys]


def write_weights(folder: Path) -> None:
    weights = (
        (name, torch.empty(p.shape, dtype=torch.bfloat16).normal_(p.ndim == 1, 0.02))
        for name, p in build_model(CONFIG).named_parameters()
    )
    write_safetensors(weights, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--run", action="store_true")
    parser.add_argument("keys", nargs="*")
    given = parser.parse_intermixed_args()
    folder = given.folder
    CONFIG.save_pretrained(folder / "model")
    tiny_tokenizer().save_pretrained(folder / "model")
    if not given.run:
        for name, keys, tokens, card in CARDS:
            words = ["plan", *job(folder, tokens), *keys, *given.keys, "--device-memory", card, "--json"]
            plan = json.loads(subprocess.run([*COMMAND, *words], stdout=subprocess.PIPE, check=True).stdout)
            print(
                f"{name}, {tokens:,} tokens on {card}: fits {plan['fits']}, {plan['peak_memory_gb']:.1f} GB "
                f"and {plan['host_memory_gb']:.1f} GB on the host; {' '.join(plan['overrides'])}"
            )
        return
    if not (folder / "model" / "model.safetensors.index.json").exists():
        # A child's peak starts at its parent's, so this process must stay small.
        spawned = torch.multiprocessing.get_context("spawn")
        (writer := spawned.Process(target=write_weights, args=(folder / "model",))).start()
        writer.join()
    shutil.rmtree(folder / "run", ignore_errors=True)
    child = subprocess.Popen(
        [*COMMAND, "train", *job(folder, 512), *QLORA, *given.keys, "--out", folder / "run"]
    )
    _, status, usage = os.wait4(child.pid, 0)
    print(f"status {status}; peak resident memory {usage.ru_maxrss / 2**20:.2f} GB")


if __name__ == "__main__":
    main()
