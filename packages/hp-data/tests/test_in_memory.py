"""Records in memory give the samples of the same records in a JSON Lines file, and none is lost silently."""

import json
import multiprocessing
import sys
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from loading import TOOL, calling, chats, load, pairs, texts, tokens_of, turns
from styles import template, tokenizer_with

from hp_data import (
    DataConfig,
    DataError,
    RecordEncoder,
    Report,
    adapt_tokenizer,
    load_dataset,
    read_records,
    save_records,
)

datasets, pd = pytest.importorskip("datasets"), pytest.importorskip("pandas")
TOKENIZER = tokenizer_with(template("chatml"))
adapt_tokenizer(TOKENIZER, tool_format="hermes")
COLLECTIONS = {
    "list": list,
    "Dataset": datasets.Dataset.from_list,
    "DataFrame": pd.DataFrame,
    "DataFrame from Arrow": lambda rows: datasets.Dataset.from_list(rows).to_pandas(),
    "DataFrame of Arrow": lambda rows: datasets.Dataset.from_list(rows).data.to_pandas(
        types_mapper=pd.ArrowDtype
    ),
}


def encode(records, **settings):
    return RecordEncoder(TOKENIZER, DataConfig(**settings)).encode(records)


def saved(records, **settings):
    return load_dataset(save_records(records, "data.source"), TOKENIZER, DataConfig(**settings))


def assert_same_as_file(records, rows, **settings):
    expected, dataset, direct = (
        load(rows, TOKENIZER, **settings),
        saved(records, **settings),
        encode(records, **settings),
    )
    assert tokens_of(dataset) == tokens_of(expected)
    assert dataset.corpus.digest(dataset.records) == expected.corpus.digest(expected.records)
    assert [(s.input_ids.tolist(), s.weights.tolist()) for s in direct.samples] == tokens_of(expected)
    assert [s.record for s in direct.samples] == [s.record for s in expected.corpus.samples(expected.records)]
    assert direct.end_tokens == dataset.end_tokens == expected.end_tokens


shapes = st.one_of(
    st.builds(dict, messages=chats()),
    st.builds(dict, text=texts),
    st.builds(dict, instruction=texts, output=texts, input=st.none() | texts),
    st.builds(dict, prompt_ids=st.just([3, 4]), completion_ids=st.lists(st.integers(0, 9), min_size=1)),
)


@given(st.lists(shapes, min_size=1, max_size=4), st.sampled_from(["list", "DataFrame"]))
def test_mixed_shapes_equal_a_file(rows, kind):
    assert_same_as_file(COLLECTIONS[kind](rows), rows)


@pytest.mark.parametrize("kind", COLLECTIONS)
def test_keys_that_arrow_adds_to_calls_and_schemas_do_not_show(kind):
    def row(key):
        parameters = {"type": "object", "properties": {key: {"type": "string"}}}
        tool = TOOL | {"function": {"name": "weather", "parameters": parameters}}
        return {"messages": [*turns("Rain?"), calling({key: "Köln"})], "tools": [tool]}

    # Older Arrow sorts a struct's keys.
    rows = json.loads(json.dumps([row("city"), row("town")], sort_keys=True))
    assert_same_as_file(COLLECTIONS[kind](rows), rows)


@pytest.mark.parametrize("kind", ["list", "DataFrame"])
def test_a_null_argument_that_the_user_wrote_is_kept(kind):
    rows = [{"messages": [*turns("Rain?"), calling({"city": None, 7: 1.0})], "tools": [TOOL]}]
    assert_same_as_file(COLLECTIONS[kind](rows), rows)


def test_a_dataset_of_json_cells_keeps_mixed_types():
    arguments = [{"day": 1, "city": None}, {"city": "Köln", "day": "today"}]
    rows = [{"messages": [*turns("Rain?"), calling(each)], "tools": [TOOL]} for each in arguments]
    json_cells = datasets.List(datasets.Json())
    features = datasets.Features(messages=json_cells, tools=json_cells)
    assert_same_as_file(datasets.Dataset.from_list(rows, features), rows)
    assert_same_as_file(datasets.Dataset.from_list(rows, on_mixed_types="use_json"), rows)


def test_a_dataset_gives_the_rows_that_it_shows():
    rows = [row | {"context": "c"} for row in pairs(600)]
    whole = datasets.Dataset.from_list(rows)
    chosen = whole.shuffle(seed=0).filter(lambda row: row["prompt"].endswith("77")).select([4, 0, 0, 2])
    for form in (None, "torch", "numpy", "pandas", "arrow"):
        assert_same_as_file(chosen.with_format(form), list(chosen))
    assert_same_as_file(whole.select(range(3)).with_format("numpy", ["prompt", "completion"]), pairs(3))
    transformed = whole.select(range(2)).with_transform(lambda batch: {"text": batch["completion"]})
    assert_same_as_file(transformed, [{"text": "a0"}, {"text": "a1"}])
    assert [r.messages[1].content for r in read_records(save_records(whole, "x"))] == list(
        whole["completion"]
    )


@pytest.mark.parametrize(
    ("value", "written"),
    [
        (np.int64(7), 7),
        (np.float32(0.1), 0.1),
        (np.bool_(True), True),
        (np.str_("seven"), "seven"),
        (np.array([[1, 2]]), [[1, 2]]),
        (torch.tensor([1, 2]), [1, 2]),
        ({"a": (np.nan, pd.NA, pd.NaT, np.datetime64("NaT", "ns"))}, {"a": [None] * 4}),
        (pd.Timestamp("2031-01-02 03:04"), "2031-01-02 03:04:00"),
        (datetime(2031, 1, 2, 3, 4), "2031-01-02 03:04:00"),
        (np.array(["2031-01-02T03:04"], "M8[ns]"), ["2031-01-02 03:04:00"]),
        (Decimal("1.10"), "1.10"),
        ("Köln".encode(), "Köln"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_of_numpy_pandas_and_python_are_written_as_they_print(value, written):
    rows = [{"prompt": "q", "completion": value}]
    for records in (rows, pd.DataFrame(rows)):
        assert_same_as_file(records, [{"prompt": "q", "completion": written}])


def test_a_frames_columns_keep_their_types_and_its_missing_values_are_missing():
    frame = pd.DataFrame({"question": [1, 2], "answer": [0.5, 1.5], "context": [None, 3]}, index=[9, 9])
    rows = [{"question": 1, "answer": 0.5}, {"question": 2, "answer": 1.5, "context": 3}]
    assert_same_as_file(frame.convert_dtypes(), rows)
    assert_same_as_file(frame.convert_dtypes().set_index("question"), rows)
    assert_same_as_file(frame.convert_dtypes().astype("category").iloc[::-1], rows[::-1])
    columns = {"user": "0", "assistant": "1"}
    assert_same_as_file(pd.DataFrame([["q", "a"]]), [{"0": "q", "1": "a"}], columns=columns)


@pytest.mark.parametrize("use", [encode, saved])
@pytest.mark.parametrize(
    ("records", "said"),
    [
        (datasets.DatasetDict(train=datasets.Dataset.from_list(pairs(1))), r'dataset\["train"\]'),
        (datasets.Dataset.from_list(pairs(1)).to_iterable_dataset(), "IterableDataset.*\n.*take"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns named 'text'"),
        (pairs(1)[0], "is one dict"),
        ("chats.jsonl", "is of type str"),
        (None, "is of type NoneType"),
        ([*pairs(1), "hello"], r"(records|data\.source)\[1\] is of type str.*\n.*text"),
        ([turns("q", "a")], r"\[0\] is of type list.*\n.*messages"),
        ([*pairs(2), {"prompt": "q"}], r"^(records|data\.source)\[2\]: the record has prompt and no"),
        ([{"prompt": "q", "completion": object()}], r"\[0\]: the column completion .* type object"),
        (pd.DataFrame({"prompt": ["q", "q"], "completion": ["a", np.nan]}), r"\[1\]: completion is missing"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_is_no_collection_of_records_is_refused_by_name(use, records, said):
    with pytest.raises(DataError, match=said):
        use(records)


def test_an_unused_column_may_hold_anything():
    loop = []
    loop.append(loop)
    assert_same_as_file([pairs(1)[0] | {"env": object(), "loop": loop, "tags": {1, 2}}], pairs(1))


@pytest.mark.parametrize("kind", ["list", "Dataset", "DataFrame"])
def test_an_empty_collection_has_no_samples_and_cannot_be_a_source(kind):
    assert encode(COLLECTIONS[kind]([])).samples == []
    with pytest.raises(DataError, match=r"data\.source holds no records"):
        saved(COLLECTIONS[kind]([]))


def test_reports_name_the_key_and_not_the_cache():
    report = Report(saved([*pairs(1), {"prompt": "q"}], on_error="skip"), TOKENIZER)
    assert report.summary()[0].startswith("data.source: 2 records")
    assert report.as_json()["skipped"][0].startswith("data.source[1]: ")
    with pytest.raises(DataError, match=r"^data\.source\[0\]: the record has no target"):
        saved([{"text": " "}])


def test_the_address_follows_the_content_and_saving_again_repairs_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HP_CACHE", str(tmp_path))
    file = Path(save_records(pairs(3), "data.source"))
    assert (
        save_records(pd.DataFrame(pairs(3)), "data.source")
        == str(file)
        != save_records(pairs(2), "data.source")
    )
    whole = file.read_bytes()
    for damage in (lambda: file.write_bytes(b"".join(whole.splitlines(True)[:-2])), file.unlink):
        damage()
        with pytest.raises(DataError, match="from Python again"):
            load_dataset(str(file), TOKENIZER)
        assert Path(save_records(pairs(3), "data.source")).read_bytes() == whole
    with pytest.raises(DataError):
        save_records([{}, 1], "data.source")
    assert not list(tmp_path.rglob("*.draft"))
    monkeypatch.setenv("HP_CACHE", str(file))
    with pytest.raises(DataError, match="HP_CACHE"):
        save_records(pairs(3), "data.source")


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_processes_that_race_each_read_all_the_records():
    context = multiprocessing.get_context("fork")
    gate, results = context.Barrier(3), context.Queue()

    def racer():
        gate.wait()
        address = save_records(pairs(2000, "race"), "data.source")
        results.put((address, len(list(read_records(address)))))

    racers = [context.Process(target=racer) for _ in range(3)]
    for process in racers:
        process.start()
    ((_, count),) = {results.get(timeout=60) for _ in racers}
    assert count == 2000
    for process in racers:
        process.join()


SHORT, LONG = {"messages": turns("q", "a")}, {"messages": turns("q", "a", "q", "b " * 99)}


@pytest.mark.parametrize(
    ("record", "said"),
    [
        ({"messages": turns("q")}, "has no target"),
        ({"text": " "}, "has no target"),
        (LONG, "would lose targets"),
        ({"messages": turns("q " * 99, "a")}, "would lose targets"),
    ],
)
def test_encode_refuses_to_lose_a_record_unless_it_may_skip_it(record, said):
    with pytest.raises(DataError, match=rf"^records\[99\]: .*{said}"):
        encode([SHORT] * 99 + [record], max_seq_len=64)
    with pytest.warns(UserWarning, match=rf"^2 records were skipped \(first: records\[0\]: .*{said}") as seen:
        samples = encode([record, SHORT, record], max_seq_len=64, on_error="skip").samples
    assert ([sample.record for sample in samples], len(seen)) == ([1], 1)


@pytest.mark.parametrize(("policy", "fate", "kept"), [("cut", "cut", [0, 1, 2]), ("drop", "dropped", [0])])
def test_encode_counts_what_it_was_asked_to_cut_or_drop(policy, fate, kept):
    with pytest.warns(UserWarning, match=rf"^2 records were {fate} .*first: records\[1\]") as seen:
        samples = encode([SHORT, LONG, {"text": "b " * 99}], max_seq_len=64, too_long=policy).samples
    assert ([sample.record for sample in samples], len(seen)) == (kept, 1)
    with pytest.raises(DataError, match="has no target"):
        encode([{"messages": turns("q")}], too_long=policy)


@pytest.mark.filterwarnings("error")
def test_encode_is_silent_where_no_target_is_lost():
    rows = [{"text": "b " * 99}, {"messages": turns("q", "a", "q " * 99)}]
    assert_same_as_file(rows, rows, max_seq_len=64)
