"""The same records in workbooks, archives, other encodings and the layouts of JSON."""

import bz2
import json
import lzma
import shutil
from datetime import datetime

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from loading import load, said, tokens_of, turns, write
from styles import KINDS, WORDS, styled

from hp_data import DataConfig, DataError, Report, load_dataset
from hp_data.sources.readers import json_rows

ROWS = [{"query": "Größe?", "response": "007"}, {"query": "a, b", "response": "c\nd"}]
SAID = [list(row.values()) for row in ROWS]


def warnings(address, **settings):
    dataset = load_dataset(str(address), styled("chatml"), DataConfig(**settings))
    return "\n".join(Report(dataset, styled("chatml")).warnings())


def workbook(file, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
@pytest.mark.parametrize("index", [None, ["x", "y"]])
def test_every_orientation_of_pandas_gives_the_rows(orient, index, tmp_path):
    pd.DataFrame(ROWS, index=index).to_json(file := tmp_path / "d.json", orient=orient)
    assert said(file) == SAID


@pytest.mark.parametrize(
    "document",
    [
        {"Einträge": ROWS},
        {"name": "set", "authors": [{"name": "A"}], "labels": ["x"], "qa": ROWS},
        {"result": {"count": 2, "hits": ROWS}},
        {"a-1": ROWS[0], "b-2": ROWS[1]},
        pd.DataFrame(ROWS).to_dict("list"),
    ],
)
@pytest.mark.parametrize("indent", [None, 1])
def test_a_wrapper_gives_its_records(document, indent, tmp_path):
    (file := tmp_path / "d.json").write_text(json.dumps(document, indent=indent))
    assert said(file) == SAID


def test_a_wrapper_with_splits_is_read_as_a_folder_is(tmp_path):
    (file := tmp_path / "d.json").write_text(json.dumps({"dev": ROWS[1:], "training": ROWS[:1]}))
    assert said(file) == SAID[1:]
    assert tokens_of(load_dataset(str(file), styled("chatml"))) == tokens_of(load(ROWS[:1]))
    assert "another split was left out: dev" in warnings(file)


@pytest.mark.parametrize("indent", [None, 1])
def test_a_wrapper_may_be_larger_than_a_record(indent, tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_RECORD_CHARACTERS", 200)
    monkeypatch.setattr("hp_data.sources.rows.MAX_RECORD_CHARACTERS", 200)
    (file := tmp_path / "d.json").write_text(json.dumps({"data": ROWS * 50}, indent=indent))
    assert said(file) == SAID * 50


def test_a_workbooks_cells_are_read_as_they_are_shown(tmp_path):
    rows = [["Our FAQ"], [], ["Question", "Answer"], *SAID, [], [12, 0.1 + 0.2], [True, datetime(2024, 2, 1)]]
    expected = [*SAID, ["12", "0.3"], ["TRUE", "2024-02-01"]]
    assert said(workbook(tmp_path / "d.xlsx", faq=rows)) == expected


def test_of_several_sheets_one_must_be_named(tmp_path):
    header = ["query", "response"]
    file = workbook(tmp_path / "d.xlsx", old=[header, ["x", "y"]], new=[header, *SAID])
    with pytest.raises(DataError, match=r"(?s)old, new.*data\.sheet=new"):
        said(file)
    assert said(file, sheet="New") == SAID
    with pytest.raises(DataError, match="no sheet 'newer'"):
        said(file, sheet="newer")


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
@pytest.mark.parametrize("codec", ["bz2", "xz", "zstd", "lz4"])
def test_compressed_files_are_read_and_one_cut_short_is_refused(suffix, codec, tmp_path):
    write(plain := tmp_path / f"d{suffix}", ROWS)
    compress = {"bz2": bz2.compress, "xz": lzma.compress}.get(codec) or pa.Codec(codec).compress
    (file := tmp_path / f"d{suffix}.{codec}").write_bytes(compress(plain.read_bytes()))
    assert said(file) == said(tmp_path) == SAID
    file.write_bytes(file.read_bytes()[:-12])
    with pytest.raises(DataError, match="damaged or cut short"):
        said(file)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_is_read_as_a_folder(kind, tmp_path):
    (folder := tmp_path / "set").mkdir()
    write(folder / "train.csv", ROWS[:1])
    write(folder / "test.jsonl", ROWS[1:])
    archive = shutil.make_archive(tmp_path / "packed", kind, tmp_path, "set")
    assert tokens_of(load_dataset(archive, styled("chatml"))) == tokens_of(load(ROWS[:1]))
    assert said(archive) == SAID[1:]


@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1251", "Привет"), ("cp932", "こんにちは"), ("latin-1", "été")]
)
@pytest.mark.parametrize("suffix", [".tsv", ".jsonl"])
def test_another_encoding_is_named_and_never_guessed(encoding, text, suffix, tmp_path):
    write(
        file := tmp_path / f"d{suffix}", [{"query": "a", "response": "b"}, {"query": text, "response": "c"}]
    )
    assert not warnings(file)
    file.write_bytes(file.read_text("utf-8").encode(encoding))
    assert said(file, encoding=encoding) == [["a", "b"], [text, "c"]]
    with pytest.raises(DataError, match=r"(?s)cannot be read as text.*data\.encoding"):
        said(file, on_error="skip")


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("line", ["a,b", "c,d", "e,f"]), ("paragraph", ["a,b\nc,d", "e,f"]), ("file", ["a,b\nc,d\n\ne,f\n"])],
)
def test_a_text_files_record_is_its_unit(unit, expected, tmp_path):
    (file := tmp_path / "d.txt").write_bytes(b"a,b\r\nc,d\r\n\r\ne,f\r\n")
    with pytest.raises(DataError, match="data.text_unit=line"):
        said(file)
    assert said(file, text_unit=unit) == expected


def test_max_records_reads_nothing_after_them(tmp_path):
    write(tmp_path / "a.csv", ROWS[:1])
    (tmp_path / "b.jsonl").write_text(json.dumps(ROWS[1]) + "\n{broken\n")
    assert said(tmp_path, max_records=2) == SAID


@pytest.mark.parametrize(
    "text",
    [
        'query,response\na,"b\nc,d\ne,f"\n',
        'query;response\r\na;"b\r\n\r\nc;d\r\n\r\ne;f"\r\n',
        'query, response\na, "b\nc, d"\n',
        'query\tresponse\na\t"b\nc\t d"\n',
        'id,query,response\n1,"a,b\n2, c,d\n3,a pipe of 2",f\n',
    ],
)
def test_a_quote_that_swallows_records_is_a_bad_record(text, tmp_path):
    (file := tmp_path / "d.csv").write_bytes(text.encode())
    with pytest.raises(DataError, match="line 2: a quote opens here and closes on line [346]"):
        said(file)
    assert len(said(file, reader_version=2)) == 1


@pytest.mark.parametrize(
    ("cell", "others"), [("b\nc, d", 0), ("Total:\n1,000", 0), ("def f():\n g(a,b)", 10)]
)
def test_lines_in_a_cell_are_not_taken_for_records(cell, others, tmp_path):
    rows = [{"query": "a", "response": text} for text in (cell, *["x\ny"] * others)]
    assert said(write(tmp_path / "d.csv", rows))[0] == ["a", cell]


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_text_gives_the_same_tokens_in_windows(kind, monkeypatch):
    text = "".join(f"{WORDS[n * n % 7]}{' ' * (n % 3)}{'é猫' if n % 11 else chr(10)} " for n in range(2000))
    tokenizer, rows = styled("chatml", kind), [{"text": text}, turns(text, text, "a", "b")]
    whole, real, sizes = tokens_of(load(rows, tokenizer, max_seq_len=10**6)), type(tokenizer).__call__, []
    monkeypatch.setattr("hp_data.encoding.tokens._LONG", 1000)
    monkeypatch.setattr("hp_data.encoding.tokens._WINDOW", 1000)
    monkeypatch.setattr("hp_data.encoding.tokens._OVERLAP", 200)
    monkeypatch.setattr(
        type(tokenizer), "__call__", lambda t, s, **k: sizes.append(len(s)) or real(t, s, **k)
    )
    assert tokens_of(load(rows, tokenizer, max_seq_len=10**6 + 1)) == whole
    assert max(sizes) == 1000
