"""A fault names its place and cause, and limits hold."""

import gzip
import json

import pytest
from loading import calling, load, pairs, said, turns, write
from styles import styled

from hp_data import DataConfig, DataError, Report, load_dataset
from hp_data.sources.limits import MAX_RECORD_CHARACTERS

GOOD = json.dumps(pairs(1)[0])


def second_turn(turn):
    return json.dumps({"messages": [*turns("q"), {"role": "assistant", "content": "a"} | turn]})


BAD_LINES = {
    "not valid JSON": '{"prompt": "q",',
    "not an object": "7",
    "completion is missing": '{"prompt": "q", "completion": null}',
    "has prompt and no completion": '{"prompt": "q"}',
    "instruction is missing": '{"instruction": null, "input": "q", "output": "a"}',
    "turn 2 has a broken": second_turn({"tool_calls": [{"name": "", "arguments": {}}]}),
    "different case": '{"prompt": "q", "Prompt": "r", "completion": "a"}',
    "messages is empty": '{"messages": []}',
    "not a list of turns": '{"messages": {"role": "user"}}',
    "unknown role 'narrator'": second_turn({"role": "narrator"}),
    "content of turn 2 is missing": second_turn({"content": None}),
    "part of type 'image', which a text model cannot read": second_turn(
        {"content": [{"type": "image_url", "image_url": "x.png"}]}
    ),
    "has images": '{"prompt": "q", "completion": "a", "images": ["x.png"]}',
    "the weight -1": second_turn({"weight": -1}),
    "arguments of turn 2 is not valid JSON": second_turn(calling("{oops")),
    "broken tool call": second_turn({"tool_calls": [{"name": "f", "params": {"x": 1}}]}),
    "not valid Unicode": '{"prompt": "\\ud83d", "completion": "a"}',
    "nested more than 100": '{"prompt": "q", "completion": ' + "[" * 150 + "]" * 150 + "}",
    "levels deep": '{"text": ' + "[" * 100_000,
    "over the limit of 2,000": json.dumps({"messages": turns(*"x" * 2002)}),
}


def open_file(file, **settings):
    return load_dataset(str(file), styled("chatml"), DataConfig(**settings))


@pytest.mark.parametrize("cause", BAD_LINES)
def test_a_bad_record_is_named_or_skipped_and_listed(cause, tmp_path):
    (file := tmp_path / "d.jsonl").write_text(f"{GOOD}\n\n{BAD_LINES[cause]}\n{GOOD}\n")
    with pytest.raises(DataError, match=f"d.jsonl, line 3: .*{cause}"):
        open_file(file)
    dataset = open_file(file, on_error="skip")
    (skipped,) = Report(dataset, styled("chatml")).as_json()["skipped"]
    assert dataset.records.tolist() == [0, 2]
    assert skipped.startswith(f"{file}, line 3: ")
    assert cause in skipped


@pytest.mark.parametrize(
    ("suffix", "place"), [(".json", r"line 6 \(record 2\)"), (".parquet", "row 2"), (".arrow", "row 2")]
)
def test_each_format_names_the_place_in_its_own_terms(suffix, place):
    with pytest.raises(DataError, match=f"data{suffix}, {place}: completion is missing"):
        load([*pairs(1), {"prompt": "q", "completion": None}], suffix=suffix)


BAD_FILES = {
    "line 4: the row has 3 cells": ("d.csv", b'prompt,completion\n"a\nb",c\nd,e,f\n'),
    "line 3: a quoted cell is not closed": ("d.csv", b'prompt,completion\na,b\n"c,d\ne,f\n'),
    "two columns are named 'prompt'": ("d.csv", b"prompt,Prompt,completion\na,b,c\n"),
    "is not valid utf-8": ("d.csv", "prompt,completion\ncafé,b\n".encode("latin-1")),
    "line 3: .*a comma is missing": ("d.json", f"[\n{GOOD}\n{GOOD}]".encode()),
    "ends inside the array": ("d.json", f"[{GOOD}".encode()),
    "nested more than": ("d.json", b'[{"text": ' + b"[" * 100_000),
    "the file is damaged": ("d.jsonl.gz", gzip.compress(GOOD.encode())[:-9]),
    "the table is damaged": ("d.parquet", b"PAR1 and no more"),
    "Markdown code fence": ("d.csv", b"```csv\ntext\nOne\n```\n"),
    "Excel workbook": ("d.csv", b"PK\x03\x04"),
    "Git LFS pointer": ("d.jsonl", b"version https://git-lfs.example/spec/v1\n"),
    "is binary": ("d.txt", b"\x01\x02\x03\x04\x00"),
    "holds no records": ("d.jsonl", b" \n"),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(cause, tmp_path):
    name, content = BAD_FILES[cause]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        open_file(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("d.jsonl", '{"text": "', '"}'),
        ("d.json", '[{"text": "', '"}]'),
        ("d.csv", "text\n", ""),
        ("d.txt", "", ""),
    ],
)
def test_a_record_over_the_size_limit_is_refused(name, before, after, tmp_path):
    (tmp_path / name).write_text(before + "x" * (MAX_RECORD_CHARACTERS + 1) + after)
    with pytest.raises(DataError, match="line .*over the limit of 16,777,216 characters"):
        said(tmp_path / name)


def test_the_first_fault_is_the_one_named_when_workers_share_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr("hp_data.dataset.tokenizing._ROWS_PER_CHUNK", 2)
    (file := tmp_path / "d.json").write_text(json.dumps([*pairs(30), {"prompt": "q"}])[:-1])
    with pytest.raises(DataError, match=r"\(record 31\): the record has prompt and no completion"):
        open_file(file)


def test_skipping_every_record_is_an_error(tmp_path):
    with pytest.raises(DataError, match="every record is broken.*line 1"):
        open_file(write(tmp_path / "d.jsonl", [{"prompt": "q"}]), on_error="skip")


@pytest.mark.parametrize("setting", [{"max_seq_len": 1}, {"too_long": "trim"}, {"eval_fraction": 1}])
def test_a_setting_out_of_range_is_refused(setting):
    with pytest.raises(DataError, match=f"^data.{next(iter(setting))}="):
        DataConfig(**setting)
