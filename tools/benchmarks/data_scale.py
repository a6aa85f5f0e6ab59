"""Time and memory of preparing data at several sizes, and TRL's at the first. Needs Linux.

uv run --group benchmark python tools/benchmarks/data_scale.py [--sizes 100000 1000000] [--array]

Each measurement is a process of its own, timed from after its imports and its tokenizer have loaded.
Memory is the peak of anonymous memory over that process and its workers, a shared page counted once.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from words import turns

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Counts = tuple[int, int]  # tokens, and those that are learned


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    tokens: int
    learned: int
    peak_gb: float


def write_records(file: Path, count: int, *, array: bool) -> None:
    """Conversations of about 200 tokens, the template's own included."""
    rng = random.Random(0)
    with file.open("w", encoding="utf-8") as stream:
        for number in range(count):
            messages = turns(rng, (("user", 10, 50), ("assistant", 30, 220)))
            lead = ("," if number else "[") if array else ""
            print(lead + json.dumps({"messages": messages}), file=stream)
        stream.write("]" if array else "")


def hp_job(model: str, data: str, _: int) -> Callable[[], Counts]:
    """All that `train` does with its data before the first step."""
    from transformers import AutoTokenizer

    from hp_data import Report, load_dataset

    tokenizer = AutoTokenizer.from_pretrained(model)

    def prepare() -> Counts:
        dataset = load_dataset(data, tokenizer)
        report = Report(dataset, tokenizer)
        print(*report.summary(), *report.warnings(), dataset.corpus.digest(dataset.records), sep="\n")
        dataset.corpus.samples(dataset.order.take(0, 8))
        found = report.as_json()
        return found["tokens"], found["supervised_tokens"]

    return prepare


def trl_job(model: str, data: str, processes: int) -> Callable[[], Counts]:
    """Loading the file and building the trainer, around a model too small to cost anything."""
    import pyarrow.compute as pc
    from datasets import load_dataset
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    tokenizer = AutoTokenizer.from_pretrained(model)
    small = AutoConfig.for_model(
        "llama", vocab_size=len(tokenizer), hidden_size=8, num_attention_heads=1, num_hidden_layers=1
    )
    network, scratch = AutoModelForCausalLM.from_config(small), Path(os.environ["HP_CACHE"])
    config = SFTConfig(
        str(scratch / "out"),
        assistant_only_loss=True,
        dataset_num_proc=processes if processes > 1 else None,
        use_cpu=True,
        bf16=False,
        report_to="none",
    )

    def prepare() -> Counts:
        records = load_dataset("json", data_files=data, split="train", cache_dir=str(scratch))
        table = SFTTrainer(network, config, train_dataset=records, processing_class=tokenizer).train_dataset
        labels = pc.list_flatten(table.data["labels"])
        return len(labels), pc.sum(pc.not_equal(labels, -100)).as_py()

    return prepare


def child(job: str, model: str, data: str, processes: str, result: str) -> None:
    prepare = {"hp": hp_job, "trl": trl_job}[job](model, data, int(processes))
    began, spent = time.perf_counter(), sum(os.times()[:4])
    tokens, learned = prepare()
    times = [time.perf_counter() - began, sum(os.times()[:4]) - spent]
    Path(result).write_text(json.dumps([*times, tokens, learned]))


def measure(label: str, job: str, model: str, data: Path, cache: Path, processes: int = 1) -> Run:
    result, log, peak = data.with_name("result.json"), data.with_name("log"), 0
    command = [sys.executable, __file__, "--child", job, model, str(data), str(processes), str(result)]
    with log.open("w") as output:
        process = psutil.Popen(
            command, env=os.environ | {"HP_CACHE": str(cache)}, stdout=output, stderr=subprocess.STDOUT
        )
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(map(_anonymous_kb, [process, *process.children(recursive=True)])))
            time.sleep(0.2)
    if process.returncode:
        sys.exit(f"{label} failed:\n{log.read_text()}")
    run = Run(*json.loads(result.read_text()), peak / 2**20)
    print(
        f"{label:<30} {run.seconds:8.2f} s {run.cpu_seconds:8.2f} CPU s {run.peak_gb:6.2f} GB "
        f"{run.tokens:>13,} tokens {run.learned:>13,} learned",
        flush=True,
    )
    return run


def _anonymous_kb(process: psutil.Process) -> int:
    try:
        lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
    except (FileNotFoundError, ProcessLookupError):
        return 0  # it has just ended
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss_Anon:"))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000], metavar="RECORDS")
    parser.add_argument("--array", action="store_true", help="one JSON array in place of JSON Lines")
    parser.add_argument("--no-peer", action="store_true", help="leave TRL out")
    parser.add_argument("--model", default=MODEL, help="whose tokenizer to use")
    options = parser.parse_args()
    cores, model = len(os.sched_getaffinity(0)), options.model
    print(f"{cores} cores, the tokenizer of {model}", flush=True)

    firsts, seconds, peers = [], [], []
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            data, cache = Path(scratch, "records.json"), Path(scratch, "hp")
            write_records(data, size, array=options.array)
            firsts.append(measure(f"hp, {size:,}", "hp", model, data, cache))
            seconds.append(measure(f"hp, {size:,}, second start", "hp", model, data, cache))
            for count in () if peers or options.no_peer else sorted({1, cores}):
                label = f"TRL, {size:,}, num_proc={count}"
                peers.append(measure(label, "trl", model, data, Path(scratch, f"trl{count}"), count))
                if peers[-1].tokens != firsts[0].tokens:
                    sys.exit("void: hp and TRL made different tokens")
    small, large, growth = firsts[0], firsts[-1], options.sizes[-1] / options.sizes[0]
    print(
        f"{growth:g} times the records take {large.seconds / small.seconds:.2f} times the time and "
        f"{large.peak_gb / small.peak_gb:.2f} times the memory; "
        f"a second start takes at most {max(run.seconds for run in seconds):.2f} s"
    )
    if peers:
        print(
            f"hp is {min(run.seconds for run in peers) / small.seconds:.2f} times as fast as TRL at its best"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        child(*sys.argv[2:])
    else:
        main()
