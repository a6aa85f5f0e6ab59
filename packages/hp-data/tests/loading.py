"""Writing records to files, loading them, and reading what would be learned."""

import csv
import json
import tempfile
from itertools import groupby
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import strategies as st
from styles import WORDS, styled

from hp_data import DataConfig, load_dataset, read_records

TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
_PIECES = [
    *WORDS,
    " ",
    " ",
    "\n",
    "\n\n",
    "\t",
    ",",
    ";",
    '"',
    "\\",
    "{",
    "é",
    "猫",
    "🙂",
    "007",
    "NA",
    "\u2028",
]
texts = st.lists(st.sampled_from(_PIECES), min_size=1, max_size=6).map("".join).filter(str.strip)


@st.composite
def chats(draw, texts=texts, most=3):
    system = draw(st.none() | texts)
    pairs = draw(st.lists(st.tuples(texts, texts), min_size=1, max_size=most))
    return [{"role": "system", "content": system}] * bool(system) + turns(
        *(t for pair in pairs for t in pair)
    )


def turns(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]


def calling(arguments, content=""):
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def tool_chat():
    result = {"role": "tool", "content": "sunny"}
    return [*turns("Rain?"), calling({"city": "Köln"}), result, {"role": "assistant", "content": "No."}]


def pairs(count, tag="q"):
    return [{"prompt": f"{tag}{number}", "completion": f"a{number}"} for number in range(count)]


def write(file, rows):
    """In the format that the file's suffix names."""
    if file.suffix == ".jsonl":
        file.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    elif file.suffix == ".json":
        file.write_text(json.dumps(rows, indent=1), encoding="utf-8")
    elif file.suffix in (".csv", ".tsv"):
        with file.open("w", newline="", encoding="utf-8") as stream:
            writer = csv.DictWriter(stream, list(rows[0]), delimiter="," if file.suffix == ".csv" else "\t")
            writer.writeheader()
            for row in rows:
                writer.writerow(
                    {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()}
                )
    elif file.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), file)
    else:
        table = pa.Table.from_pylist(rows)
        with {".arrow": pa.ipc.new_stream, ".feather": pa.ipc.new_file}[file.suffix](
            file, table.schema
        ) as out:
            out.write_table(table)
    return str(file)


def load(rows, tokenizer=None, suffix=".jsonl", **settings):
    """A row that is a list is a conversation."""
    rows = [{"messages": row} if isinstance(row, list) else row for row in rows]
    with tempfile.TemporaryDirectory() as folder:
        file = write(Path(folder, "data" + suffix), rows)
        return load_dataset(file, tokenizer or styled("chatml"), DataConfig(**settings))


def samples_of(dataset):
    return dataset.corpus.samples(dataset.records)


def tokens_of(dataset):
    return [(sample.input_ids.tolist(), sample.weights.tolist()) for sample in samples_of(dataset)]


def learned(dataset, tokenizer=None):
    """For each sample, its runs of targets as text."""
    decode = (tokenizer or styled("chatml")).decode
    return [
        [
            decode([t for t, _ in run])
            for on, run in groupby(zip(*sample, strict=True), lambda p: p[1] > 0)
            if on
        ]
        for sample in tokens_of(dataset)
    ]


def plain_ids(tokenizer, chat, **options):
    return tokenizer.apply_chat_template(chat, return_dict=True, **options)["input_ids"]


def said(address, **settings):
    """Each record's text, or the contents of its turns."""
    records = read_records(str(address), DataConfig(**settings))
    return [
        [m.content for m in record.messages] if record.text is None else record.text for record in records
    ]
