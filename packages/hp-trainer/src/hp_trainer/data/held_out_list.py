"""A run's held_out.jsonl, which lists the records that `data.eval_fraction` held out."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hp_base import write_atomically
from hp_data import Dataset

FILE = "held_out.jsonl"


def lines_of(dataset: Dataset) -> list[dict[str, Any]]:
    """Return each record's number, its place in a file and in a source, and the digest of its content."""
    corpus, lines = dataset.corpus, []
    for record in dataset.eval_split.tolist():
        (source, index), digest = corpus.place(record), int(corpus.records["content"][record])
        place = {"record": record, **asdict(corpus.origin(record)), "source": source, "index": index}
        lines.append(place | {"digest": f"{digest:016x}"})
    return lines


def write(run: Path, dataset: Dataset, mode: int) -> None:
    write_atomically(run / FILE, "".join(json.dumps(line) + "\n" for line in lines_of(dataset)), mode)


def read(run: Path) -> list[dict[str, Any]]:
    """Return the lines, or none if the file is gone or damaged. Earlier releases wrote no digests."""
    with suppress(OSError, ValueError, TypeError):
        lines = [dict(json.loads(line)) for line in (run / FILE).read_bytes().splitlines()]
        return lines if all("record" in line for line in lines) else []
    return []
