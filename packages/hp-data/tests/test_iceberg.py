"""Tables in a real SQLite catalog."""

from contextlib import closing

import pyarrow as pa
import pytest
from loading import calling, load, said, tokens_of, turns
from pyiceberg import catalog as catalogs
from pyiceberg.utils.config import Config
from styles import styled

from hp_data import DataConfig, DataError, SavedStream, load_dataset, load_stream, pin_source

ADDRESS = "iceberg://lake/sft.chats"


@pytest.fixture
def catalog(tmp_path, monkeypatch):
    monkeypatch.setenv("PYICEBERG_CATALOG__LAKE__URI", f"sqlite:///{tmp_path}/catalog.db")
    monkeypatch.setenv("PYICEBERG_CATALOG__LAKE__WAREHOUSE", tmp_path.as_uri())
    # pyiceberg reads the environment once, as it is imported.
    monkeypatch.setattr(catalogs, "_ENV_CONFIG", Config())
    with catalogs.load_catalog("lake") as opened:
        opened.create_namespace("sft")
        yield opened


def rows(*numbers):
    return pa.Table.from_pylist([{"n": n, "prompt": "q", "completion": str(n)} for n in numbers])


def table_of(catalog, *commits, **properties):
    table = catalog.create_table("sft.chats", commits[0].schema, properties=properties)
    for commit in commits:
        table.append(commit)
    return table


def numbers(address):
    return [int(answer) for _, answer in said(address)]


@pytest.mark.parametrize("version", ["1", "2"])
@pytest.mark.parametrize("merged", ["false", "true"])
def test_rows_come_oldest_commit_first(version, merged, catalog):
    merging = {"commit.manifest-merge.enabled": merged, "commit.manifest.min-count-to-merge": "2"}
    table_of(catalog, rows(5, 6), rows(1), rows(9, 3), rows(4), **{"format-version": version}, **merging)
    assert numbers(ADDRESS) == [5, 6, 1, 9, 3, 4]


def test_a_pinned_address_does_not_see_later_commits(catalog):
    table = table_of(catalog, rows(1, 2))
    pinned = pin_source(ADDRESS)
    before = tokens_of(load_dataset(ADDRESS, styled("chatml")))
    table.append(rows(3))
    table.delete("n = 1")
    assert (numbers(pinned), sorted(numbers(ADDRESS)), pin_source(pinned)) == ([1, 2], [2, 3], pinned)
    assert tokens_of(load_dataset(pinned, styled("chatml"))) == before
    assert tokens_of(load_dataset(ADDRESS, styled("chatml"))) != before


def test_a_filter_chooses_rows_and_has_its_own_tokens(catalog):
    table_of(catalog, rows(1, 2), rows(3, 4))
    filtered = pin_source(f"{ADDRESS}?filter=n > 1 and completion != '3'")
    assert numbers(filtered) == [2, 4]
    assert [len(load_dataset(a, styled("chatml")).records) for a in (ADDRESS, filtered)] == [4, 2]


def test_nested_turns_give_the_files_tokens(catalog):
    some = [{"messages": [*turns("q"), calling(arguments)]} for arguments in ({"city": "Köln"}, {"days": 3})]
    table_of(catalog, pa.Table.from_pylist(some))
    assert tokens_of(load_dataset(ADDRESS, styled("qwen3"))) == tokens_of(load(some, styled("qwen3")))


def test_each_fault_is_named(catalog):
    table_of(catalog, rows(1))
    catalog.create_table("sft.empty", rows(1).schema)
    faults = {
        "iceberg://lake/chats": "not a table's address",
        "iceberg://pond/sft.chats": "PYICEBERG_CATALOG__POND__URI",
        "iceberg://lake/sft.gone": "Check the namespace",
        "iceberg://lake/sft.empty": "no rows yet",
        f"{ADDRESS}?snapshot=1": "no snapshot 1",
        f"{ADDRESS}?filter=m > 1": "Check the filter",
        f"{ADDRESS}?filter=n > 1": "holds no records",
    }
    for address, cause in faults.items():
        with pytest.raises(DataError, match=cause):
            load_dataset(address, styled("chatml"))


def streamed(address, **options):
    dataset, tokenizer = load_stream(address, styled("chatml"), DataConfig(), **options), styled("chatml")
    with closing(dataset.reader(dataset.position(None))) as reader:
        while not reader.position.epoch:
            for _, one in reader.take(5).records:
                (sample,) = one.samples
                yield int(tokenizer.decode(sample.input_ids[sample.weights > 0][:-1])), one.origin


def test_a_stream_keeps_its_snapshot_while_the_table_is_appended_to(catalog):
    groups = {"write.parquet.row-group-limit": "7"}
    table = table_of(catalog, rows(*range(30)), rows(*range(30, 45)), **groups)
    found = [next(stream := streamed(pin_source(ADDRESS), shuffle_buffer=4))]
    table.append(rows(99))
    assert sorted(number for number, _ in [*found, *stream]) == list(range(45))


def test_a_stream_that_resumes_with_another_filter_has_other_data(catalog, tmp_path):
    table_of(catalog, rows(*range(9)))

    def opened(least, saved=None):
        return load_stream(f"{ADDRESS}?filter=n >= {least}", styled("chatml"), DataConfig(), saved=saved)

    (file := tmp_path / "stream").write_text((first := opened(2)).as_json())
    same, other = (opened(least, SavedStream.read(file)) for least in (2, 5))
    assert first.identity == same.identity != other.identity
    assert other.epoch_size == 4


@pytest.mark.parametrize("in_pieces", [True, False], ids=["plain", "as-with-deletes"])
def test_a_stream_follows_filters_partitions_and_renamed_columns(in_pieces, catalog, monkeypatch):
    monkeypatch.setattr("hp_data.sources.iceberg.IcebergSnapshot.is_plain", lambda *_: in_pieces)

    def old(*numbers):
        return rows(*numbers).rename_columns(["n", "prompt", "old"])

    table = table_of(catalog, old(*range(20)))
    with table.update_schema() as schema:
        schema.rename_column("old", "completion")
    with table.update_spec() as spec:
        spec.add_identity("n")
    table.append(rows(20, 21, 3))
    found = list(streamed(address := f"{ADDRESS}?filter=n >= 15 or n = 3"))
    assert sorted(n for n, _ in found) == sorted(numbers(address)) == [3, 3, 15, 16, 17, 18, 19, 20, 21]
    assert dict(found)[17].row == 18 or not in_pieces
