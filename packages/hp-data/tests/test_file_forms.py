"""Files as people save them read like the clean file."""

import codecs
import csv
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from loading import said, turns, write

from hp_data import DataError, read_records

ROWS = [{"prompt": 'é, "x";\ny', "completion": "007"}, {"prompt": "NA", "completion": "1e3"}]
CLEAN = [list(row.values()) for row in ROWS]
SAVED = {
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "big-endian utf-16": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: f"\n\n{text}\n \n".encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".tsv"])
@pytest.mark.parametrize("saved", SAVED)
def test_encodings_and_line_ends_change_nothing(suffix, saved, tmp_path):
    write(file := tmp_path / f"d{suffix}", ROWS)
    file.write_bytes(SAVED[saved](file.read_text(encoding="utf-8")))
    assert said(file) == CLEAN


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_any_other_encoding_is_refused_until_it_is_named(encoding, tmp_path):
    write(file := tmp_path / "d.csv", ROWS)
    file.write_bytes(file.read_text(encoding="utf-8").encode(encoding))
    with pytest.raises(DataError, match=r"(?s)d\.csv cannot be read as text.*data\.encoding"):
        said(file)
    assert said(file, encoding=encoding) == CLEAN


def test_naming_utf_8_keeps_its_mark_out_of_the_header(tmp_path):
    write(file := tmp_path / "d.csv", ROWS)
    file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
    assert said(file, encoding="UTF8") == CLEAN


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".tsv", ".txt"])
def test_a_bad_byte_late_in_a_file_is_never_skipped(suffix, tmp_path):
    (file := tmp_path / f"d{suffix}").write_bytes(
        {".jsonl": b'{"text": "a"}\n', ".tsv": b"text\tid\n"}.get(suffix, b"text\n") * 40_000 + b"\xe9\n"
    )
    with pytest.raises(DataError, match="it is not valid utf-8"):
        said(file, on_error="skip")


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather"])
def test_the_content_tells_the_format(suffix, tmp_path):
    write(file := tmp_path / f"d{suffix}", ROWS)
    for name in ("x.json", "x.jsonl", "x.csv", "x.tsv", "x.txt", "x.parquet", "x", "x.gz"):
        (tmp_path / name).write_bytes(
            gzip.compress(file.read_bytes()) if name == "x.gz" else file.read_bytes()
        )
        assert said(tmp_path / name) == CLEAN, name


TABLES = {
    "semicolons": "prompt;completion\na, b;c\nd;e\n",
    "a title": 'Support answers\nExported 1 May, 2031\n\nprompt,completion\n"a, b",c\nd,e\n',
    "a padded title": 'Prompt,\n,\nprompt,completion\n"a, b",c\n,\nd,e\n',
    "Excel's hint": "sep=;\nprompt;completion\na, b;c\nd;e\n",
    "case and spaces": 'PROMPT, Completion\n"a, b", c\nd, e\n',
    "an index": ',prompt,completion\n0,"a, b",c\n1,d,e\n',
    "joined files": 'prompt,completion\n"a, b",c\nprompt,completion\nd,e\n',
    "a short row": 'prompt,completion,note\n"a, b",c\nd,e,f\n',
}


@pytest.mark.parametrize("text", TABLES.values(), ids=TABLES)
def test_spreadsheet_habits_change_nothing(text, tmp_path):
    (file := tmp_path / "d.csv").write_text(text)
    assert said(file) == [["a, b", "c"], ["d", "e"]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("text,label\nfirst,x\nquestion,answer\nlast,y\n", ["first", "question", "last"]),
        ("text\nfirst\none; text; two\nlast\n", ["first", "one; text; two", "last"]),
    ],
)
def test_a_cell_that_reads_like_a_column_name_is_data(text, expected, tmp_path):
    (file := tmp_path / "d.csv").write_text(text)
    assert said(file, ignore_columns=["label"]) == expected


def test_a_single_column_needs_no_quotes_around_commas(tmp_path):
    (file := tmp_path / "d.csv").write_text("text\nOne, two\nThree, four\n")
    assert said(file) == ["One, two", "Three, four"]


def test_a_cell_that_reads_text_does_not_hide_an_unknown_header(tmp_path):
    (file := tmp_path / "d.csv").write_text("q,a,kind\nx,y,text\nz,w,code\n")
    with pytest.raises(DataError, match="no known shape has the columns q, a, kind"):
        said(file)


def test_cells_that_were_only_joined_with_tabs_keep_their_quotes(tmp_path):
    (file := tmp_path / "d.tsv").write_text('prompt\tcompletion\n"Hi" he said\t5" nail\n')
    assert said(file) == [['"Hi" he said', '5" nail']]


@pytest.mark.parametrize(
    "lines",
    [
        ["Question", "What is it?", "[1] a note"],
        ["Images, text, and audio", "One, two, three", "Four, five, six"],
        ["It takes a prompt, context, answer, and more", "So it goes."],
    ],
)
def test_prose_is_a_record_a_line(lines, tmp_path):
    (file := tmp_path / "d.txt").write_text("\n\n".join(lines))
    assert said(file) == lines


def test_a_table_of_unknown_columns_is_not_taken_for_prose(tmp_path):
    (file := tmp_path / "d.txt").write_text("q\ta\nWhat is it?\tA cat.\n")
    with pytest.raises(DataError, match="no known shape has the columns q, a"):
        said(file)


JSONS = {
    "one line": json.dumps(ROWS),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped": json.dumps({"version": 1, "data": ROWS}),
    "wrapped, a record a line": '{"data": [\n' + ",\n".join(map(json.dumps, ROWS)) + "\n]}",
    "a role column": json.dumps([{"role": "clerk"} | row for row in ROWS]),
    "bare turns": "\n".join(json.dumps(turns(*texts), sort_keys=True) for texts in CLEAN),
    "NaN for nothing": json.dumps([row | {"system": float("nan")} for row in ROWS]),
}


@pytest.mark.parametrize("text", JSONS.values(), ids=JSONS)
def test_json_layouts_change_nothing(text, tmp_path):
    (file := tmp_path / "d.json").write_text(text)
    assert said(file) == CLEAN


@pytest.mark.parametrize("block", [1, 7, 64])
def test_an_array_reads_the_same_wherever_its_blocks_end(block, tmp_path, monkeypatch):
    monkeypatch.setattr("hp_data.sources.readers.json_rows._BLOCK", block)
    rows = [row | {"extra": [1.5e-3, None, False, "🙂"]} for row in ROWS]
    file = write(tmp_path / "d.json", rows * 3)
    assert said(file) == CLEAN * 3
    assert [record.origin.line for record in read_records(file)] == list(range(2, 62, 10))


def test_arrow_json_cells_are_decoded(tmp_path):
    cells = pa.array([json.dumps(turn) for turn in turns("q", "a")], pa.json_())
    answers = pa.array(['"b"'], pa.json_())
    pq.write_table(pa.table({"messages": pa.ListArray.from_arrays([0, 2], cells)}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"prompt": ["r"], "completion": answers}), tmp_path / "2.parquet")
    assert said(tmp_path) == [["q", "a"], ["r", "b"]]


def test_an_unused_column_that_python_cannot_hold_does_no_harm(tmp_path):
    table = pa.Table.from_pylist(ROWS).append_column("when", pa.array([1, 2**62], pa.timestamp("us")))
    pq.write_table(table.append_column("exact", pa.array([1, 2], pa.timestamp("ns"))), tmp_path / "d.parquet")
    assert said(tmp_path / "d.parquet") == CLEAN


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
def test_reading_a_table_leaves_the_csv_modules_limit_alone(suffix, tmp_path):
    before = csv.field_size_limit(100_000)
    try:
        for record in read_records(write(tmp_path / f"d{suffix}", [{"id": 1, "text": "x" * 200_000}] * 2)):
            assert (len(record.text), csv.field_size_limit()) == (200_000, 100_000)
        assert csv.field_size_limit() == 100_000
    finally:
        csv.field_size_limit(before)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_wins_over_the_named_encoding(tmp_path, encoding):
    (file := tmp_path / "marked.csv").write_text("prompt,completion\ncafé,naïve\n", encoding=encoding)
    assert said(file, encoding="cp1252") == [["café", "naïve"]]
