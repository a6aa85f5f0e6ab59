"""`Trainer.sample` against llama.cpp or transformers, in turns. tools/benchmarks/README.md gives the method.

uv run python tools/benchmarks/generation.py GSM8K.jsonl [--llama-cpp PYTHON] [--model NAME] [--prompts N ...]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hp_mesh import choose_device
from hp_trainer import Trainer
from jobs import python
from workloads import MODEL, random_qwen3_5

MOST_TOKENS, TOKEN_TOLERANCE = 64, 0.1

Tokens = list[list[int]]
Side = Callable[[Tokens], tuple[float, Tokens]]  # from prompts to the seconds and the answers


def timed(answer: Callable[[Tokens], Tokens], before: Callable[[], object] = lambda: None) -> Side:
    def side(prompts: Tokens) -> tuple[float, Tokens]:
        before()
        began = time.perf_counter()
        answers = answer(prompts)
        return time.perf_counter() - began, answers

    return side


def hp(model: str) -> Side:
    # Frozen layers need no optimizer state, which for a large model would not fit beside the peers.
    trainer = Trainer({"model": {"name_or_path": model, "freeze": r"\.layers\."}})
    # Any other call empties the cache, which would otherwise keep the template's first tokens.
    return timed(
        lambda prompts: [one.token_ids for (one,) in trainer.sample(prompts, 1, MOST_TOKENS, 0)],
        lambda: trainer.logprobs(trainer.encode([{"instruction": "a", "output": "b"}])),
    )


def transformers(name: str, tokenizer: Any) -> Side:
    device = choose_device()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=device.fast_dtype, use_kernels=False).to(
        device.torch
    )

    def answer(prompts: Tokens) -> Tokens:
        batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").to(
            model.device
        )
        rows = model.generate(**batch, max_new_tokens=MOST_TOKENS, do_sample=False)
        stop, new = tokenizer.eos_token_id, rows[:, batch["input_ids"].shape[1] :].tolist()
        return [ids[: ids.index(stop) + 1] if stop in ids else ids for ids in new]

    return timed(answer)


def llama_cpp(executable: str, file: Path, flash: bool, stop: int, stack: ExitStack) -> Side:
    script = Path(__file__).with_name("llama_cpp_peer.py")
    command = [executable, str(script), str(file), str(torch.get_num_threads()), str(int(flash))]
    pipes: dict[str, Any] = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.DEVNULL,
    }
    process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))

    def side(prompts: Tokens) -> tuple[float, Tokens]:
        print(json.dumps([prompts, MOST_TOKENS, [stop]]), file=process.stdin, flush=True)
        return tuple(json.loads(process.stdout.readline() or sys.exit(f"{' '.join(command)} failed")))

    return side


def compare(sides: dict[str, Side], warm_up: Tokens, rounds: list[Tokens]) -> None:
    first = {name: side(warm_up)[0] for name, side in sides.items()}
    rates: dict[str, list[float]] = {name: [] for name in sides}
    counts = dict.fromkeys(sides, 0)
    for prompts in rounds:
        for name, side in sides.items():
            seconds, answers = side(prompts)
            counts[name] += sum(map(len, answers))
            rates[name].append(sum(map(len, answers)) / seconds)
    print(
        f"{len(warm_up)} prompts of {statistics.mean(len(ids) for some in rounds for ids in some):.0f} tokens"
    )
    medians = {name: statistics.median(some) for name, some in rates.items()}
    for name, some in rates.items():
        each = ", ".join(f"{rate:.0f}" for rate in some)
        print(f"  {name:<22} {medians[name]:6.0f} tokens/s ({each}); its first call took {first[name]:.1f} s")
    ours = medians.pop("hp")
    if any(abs(count / counts["hp"] - 1) > TOKEN_TOLERANCE for count in counts.values()):
        print(f"  void: the sides generated different amounts, {counts}", flush=True)
    else:
        print(f"  hp is {ours / max(medians.values()):.2f} times as fast as the best", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--llama-cpp", metavar="PYTHON", help="without it, the peer is transformers")
    parser.add_argument("--gguf", type=Path, help="for a family that hp does not convert")
    parser.add_argument("--model", default=MODEL, help="or `hybrid`, a random Qwen3.5")
    parser.add_argument("--prompts", type=int, nargs="+", default=[1, 16, 64])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        model = random_qwen3_5(MODEL, scratch) if options.model == "hybrid" else options.model
        tokenizer, sides = AutoTokenizer.from_pretrained(model), {"hp": hp(model)}
        if not options.llama_cpp:
            sides["transformers"] = transformers(model, tokenizer)
        elif not options.gguf:
            python("-m", "hp_text_sft", "export", model, "--format", "gguf", "--to", Path(scratch, "gguf"))
            (options.gguf,) = Path(scratch, "gguf").glob("*.gguf")
        for flash in (False, True) if options.llama_cpp else ():
            peer = llama_cpp(options.llama_cpp, options.gguf, flash, tokenizer.eos_token_id, stack)
            sides[f"llama.cpp, flash {'on' if flash else 'off'}"] = peer
        texts = (json.loads(line)["question"] for line in options.data.read_text("utf-8").splitlines())
        chats = [[{"role": "user", "content": text}] for text in texts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        print(f"{choose_device().name}, {choose_device().fast_dtype}", flush=True)
        unseen = iter(prompts)
        for count in options.prompts:
            compare(sides, prompts[-count:], [list(islice(unseen, count)) for _ in range(options.rounds)])


if __name__ == "__main__":
    main()
