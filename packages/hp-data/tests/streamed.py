"""Writing shards of numbered records, and drawing from them."""

import gzip
import json
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
from loading import write
from styles import styled

from hp_data import DataConfig, load_stream

TOKENIZER = styled("chatml")


def numbered(numbers):
    """Records that are their own tokens."""
    return [{"prompt_ids": [1 + n // 200, 1 + n % 200], "completion_ids": [7]} for n in numbers]


def number_of(sample):
    return int(sample.input_ids[0] - 1) * 200 + int(sample.input_ids[1] - 1)


def in_files(folder, rows, suffix=".jsonl", count=3):
    folder.mkdir(exist_ok=True)
    for at in range(count):
        part, file = rows[at * len(rows) // count : (at + 1) * len(rows) // count], folder / f"p{at}{suffix}"
        text = "".join(json.dumps(row) + "\n" for row in part).encode()
        if suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(part), file, row_group_size=13)
        elif suffix == ".json.gz":
            file.write_bytes(gzip.compress(text))
        elif suffix == ".jsonl.zst":
            file.write_bytes(pa.compress(text, "zstd", asbytes=True))
        else:
            write(file, part)
    return str(folder)


def opened(sources, buffer=40, saved=None, eval_sources=(), **settings):
    config = DataConfig(**settings)
    return load_stream(
        sources, TOKENIZER, config, shuffle_buffer=buffer, saved=saved, eval_sources=eval_sources
    )


def draws(dataset, stored=None, size=7, epochs=1, ranks=None):
    """Up to the end of that epoch."""
    with closing(dataset.reader(dataset.position(stored), ranks=ranks)) as reader:
        while reader.position.epoch < epochs:
            yield reader.take(size)


def numbers_in(some):
    return [number_of(one.samples[0]) for draw in some for _, one in draw.records]
