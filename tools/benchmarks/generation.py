"""`Trainer.sample` against a padded batch in `generate`. tools/benchmarks/README.md gives the method.

uv run python tools/benchmarks/generation.py GSM8K.jsonl [--rounds N] [--only greedy sampled]
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hp_mesh import choose_device
from hp_trainer import Trainer

MODEL, QUESTIONS, TOKEN_TOLERANCE = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 0.1
# Each has the completions of a prompt, their most tokens, and the temperature.
WORKLOADS = {"greedy": (1, 64, 0.0), "sampled": (8, 256, 1.0)}


def timed(work: Callable[[], int]) -> tuple[float, int]:
    began = time.perf_counter()
    tokens = work()
    return time.perf_counter() - began, tokens


def compare(name: str, chats: list[Any], trainer: Trainer, model: Any, tokenizer: Any, rounds: int) -> None:
    n, most, temperature = WORKLOADS[name]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )

    def ours() -> int:
        found = trainer.sample(chats, n, most, temperature)
        return sum(len(one.token_ids) for some in found for one in some)

    def theirs() -> int:
        options = {"do_sample": True, "top_k": 0, "top_p": 1.0} if temperature else {"do_sample": False}
        new = model.generate(**batch.to(model.device), max_new_tokens=most, num_return_sequences=n, **options)
        ends = new[:, batch["input_ids"].shape[1] :] == tokenizer.eos_token_id
        return int((ends.cumsum(1) - ends.int() == 0).sum())

    pairs = [(timed(ours), timed(theirs)) for _ in range(rounds)]
    for (seconds, tokens), (peer_seconds, peer_tokens) in pairs:
        print(f"  hp {seconds:.2f} s, {tokens} tokens; generate {peer_seconds:.2f} s, {peer_tokens} tokens")
        if abs(tokens / peer_tokens - 1) > TOKEN_TOLERANCE:
            raise SystemExit("void: the two generated different amounts")
    rates = [
        statistics.median(tokens / seconds for seconds, tokens in side) for side in zip(*pairs, strict=True)
    ]
    print(f"{name}: hp {rates[0]:.0f} tokens/s, generate {rates[1]:.0f}; {rates[0] / rates[1]:.2f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options, device = parser.parse_args(), choose_device()
    with options.data.open(encoding="utf-8") as lines:
        chats = [
            [{"role": "user", "content": json.loads(line)["question"]}] for line in islice(lines, QUESTIONS)
        ]
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device.fast_bf16 else torch.float32
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, use_kernels=False).to(device.torch)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    trainer = Trainer({"model": {"name_or_path": MODEL}})
    print(f"{device.name}, {dtype}", flush=True)
    for name in options.only:
        compare(name, chats, trainer, model, tokenizer, options.rounds)


if __name__ == "__main__":
    main()
