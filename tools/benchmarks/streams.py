"""The start, the memory and the reading of a streamed run, on few and on very many records.

uv run python tools/benchmarks/streams.py [--shards 1 1000] [--steps 10] [--rounds 3]

A shard has 100,000 made-up conversations. All shards are links to one file, so they need no disk.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from statistics import median

import pyarrow.json
import pyarrow.parquet as pq

from data_scale import MODEL, write_records
from jobs import fetched, python, timed

_RECORDS = 100_000


def _train(model: str, data: Path, out: Path, steps: int) -> tuple[object, ...]:
    keys = ("data.streaming=true", "data.max_seq_len=512", "data.eval_fraction=0", "checkpoint.export=false")
    flags = ("--model", model, "--data", data, "--out", out)
    return "-m", "hp_text_sft", "train", *flags, *keys, "lora.rank=16", f"training.train_iters={steps}"


def _linked(file: Path, count: int) -> Path:
    (folder := file.with_name(f"{file.suffix[1:]}-{count}")).mkdir()
    for number in range(count):
        (folder / f"part-{number}{file.suffix}").hardlink_to(file)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 1000])
    parser.add_argument("--steps", type=int, default=10, help="of the run whose reading is timed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    model = fetched(options.model)
    with tempfile.TemporaryDirectory() as scratch:
        write_records(lines := Path(scratch, "shard.jsonl"), _RECORDS, array=False)
        pq.write_table(pyarrow.json.read_json(lines), table := lines.with_suffix(".parquet"))
        for file in (lines, table):
            folders = {count: _linked(file, count) for count in options.shards}
            found: dict[int, list[tuple[float, float]]] = {count: [] for count in folders}
            for count, folder in list(folders.items()) * options.rounds:
                os.environ["HP_CACHE"] = tempfile.mkdtemp(dir=scratch)
                run = timed(1, *_train(model, folder, Path(tempfile.mkdtemp(dir=scratch)), 1))
                found[count].append((run.seconds[-1], run.peak_gb))
            for count, runs in found.items():
                seconds, peak = map(median, zip(*runs, strict=True))
                print(
                    f"{file.suffix}, {count * _RECORDS:,} records: one step in {seconds:.1f} s, {peak:.2f} GB"
                )
            python(*_train(model, folder, out := Path(tempfile.mkdtemp(dir=scratch)), options.steps))
            steps = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
            reading, total = (
                sum(one[f"performance/{key}_time"] for one in steps) for key in ("data", "step")
            )
            print(f"{file.suffix}: reading takes {reading / total:.1%} of {len(steps)} steps", flush=True)


if __name__ == "__main__":
    main()
