"""Cards and shards give the records that `datasets.load_dataset` gives, in its order."""

import json
import shlex
import shutil
import subprocess
import sys

import datasets
import fsspec
import pytest
from loading import write
from styles import styled

from hp_data import DataConfig, DataError, load_dataset
from hp_data.parsing.reading import source_rows
from hp_data.sources.locate import locate

SHARD = "data/train-00000-of-00001.jsonl"
LANGUAGES = [
    {"config_name": "en", "data_dir": "data/en", "default": True},
    {"config_name": "fr", "data_dir": "data/fr"},
]
LISTED = [{"split": "train", "path": ["z.jsonl", "./p/**"]}, {"split": "dev", "path": "d.jsonl"}]
# Each has a card's configs, the files, and the subset and split to read.
LAYOUTS = {
    "a default among folders": (LANGUAGES, ["data/en/a.jsonl", "data/fr/a.jsonl"], None, "train"),
    "another folder": (
        LANGUAGES,
        ["data/en/a.jsonl", "data/fr/train.jsonl", "data/fr/val.jsonl"],
        "fr",
        "validation",
    ),
    "one folder": (
        [{"config_name": "x", "data_dir": "clean"}],
        ["clean/a.jsonl", "train_raw.jsonl"],
        None,
        "train",
    ),
    "a shard and a file": (None, [SHARD, "train.jsonl"], None, "train"),
    "parts": (None, ["part-00000-of-00002.jsonl", "part-00001-of-00002.jsonl"], None, "train"),
    "a shard and raw data": (None, [SHARD, "raw/train.jsonl"], None, "train"),
    "two folders": (None, ["a/x.jsonl", "b/y.jsonl"], None, "train"),
    "two formats": (None, [SHARD, SHARD.replace("jsonl", "parquet")], None, "train"),
    "a shard's own split": (None, [SHARD, SHARD.replace("train", "train_sft")], None, "train_sft"),
    "a card's order": (
        [{"config_name": "default", "data_files": LISTED}],
        ["z.jsonl", "p/10.jsonl", "p/2.jsonl", "p/q/test.jsonl", "d.jsonl"],
        None,
        "train",
    ),
    "files in a folder": (
        [
            {"config_name": "a", "data_dir": "v2", "data_files": "*.jsonl"},
            {"config_name": "b", "data_files": "*.jsonl"},
        ],
        ["old.jsonl", "v2/new.jsonl", "v2/deep/other.jsonl"],
        "a",
        "train",
    ),
}


def make(folder, configs, names):
    """Each file's one record is its name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write(folder / name, [{"text": name}])
    if configs:
        (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n# About\n")
    return folder


def read(address, *, evaluation=False, **settings):
    config = DataConfig(**settings)
    with locate(str(address), evaluation=evaluation, old_rules=config.old_rules) as found:
        return [row.value["text"] for _, _, row in source_rows(found, config)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_folder_an_archive_and_the_hub_give_what_datasets_loads(layout, hub_folder, tmp_path):
    configs, names, subset, split = LAYOUTS[layout]
    folder = make(tmp_path / "set", configs, names)
    want = list(datasets.load_dataset(str(folder), subset, split=split, cache_dir=tmp_path / "cache")["text"])
    archive = shutil.make_archive(tmp_path / "packed", "zip", folder)
    hub = hub_folder(folder)
    queries = (
        [f"?subset={subset}&split={split}"]
        if subset
        else [f"?split={split}", *([""] if split == "train" else [])]
    )
    for place in (shutil.copytree(folder, tmp_path / "set [v2]"), archive, hub, f"hf://datasets/{hub}"):
        assert [read(f"{place}{query}") for query in queries] == [want] * len(queries)
    with locate(f"{folder}{queries[0]}") as found:
        assert {name for some in found.left_out.values() for name in some} - {"README.md"} == set(
            names
        ) - set(want)
    assert not any("set" not in path for path in fsspec.filesystem("memory").store)


@pytest.mark.parametrize("held_out", ["Test.jsonl", "held_out.jsonl", "training_data/test.jsonl"])
def test_held_out_files_that_datasets_would_train_on_stay_held_out(held_out, tmp_path):
    make(tmp_path, None, [trained := "training_data/all.jsonl" if "/" in held_out else "all.jsonl", held_out])
    assert read(f"{tmp_path}?split=train") == [trained]
    assert read(f"{tmp_path}?subset=default", evaluation=True) == [held_out]


def test_names_that_datasets_does_not_know_still_choose_files(tmp_path):
    make(tmp_path, None, ["de/a.csv", "de/extra.csv", "en/a.csv"])
    assert read(f"{tmp_path}?subset=de") == ["de/a.csv", "de/extra.csv"]
    assert read(f"{tmp_path}?split=extra") == ["de/extra.csv"]
    (notes := tmp_path / "notes").mkdir()
    for name in "ab":
        (notes / f"{name}.md").write_text(name)
    assert read(f"{notes}?split=train[1:]") == ["b"]


def test_evaluation_gets_a_cards_held_out_split_and_a_lone_split_needs_no_name(tmp_path):
    assert read(make(tmp_path / "a", *LAYOUTS["a card's order"][:2]), evaluation=True) == ["d.jsonl"]
    assert read(make(tmp_path / "b", None, [name := SHARD.replace("train", "part")])) == [name]


def test_subsets_without_a_default_are_refused_with_an_address_that_works(tmp_path):
    folder = make(tmp_path / "Ann's set", *LAYOUTS["files in a folder"][:2])
    with pytest.raises(DataError, match="no subset default, but a, b") as caught:
        read(folder)
    assert read(*shlex.split(str(caught.value).partition("as in ")[2])) == ["v2/new.jsonl"]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"data_files": ["a.jsonl", "gone.jsonl"]}, "gone.jsonl"),
        ({"data_files": "../outside.jsonl"}, "outside the data set"),
        ({"data_files": "/outside.jsonl"}, "outside the data set"),
        ({"data_files": "http://127.0.0.1:9/a.jsonl"}, "outside the data set"),
        ({"data_files": "*.csv"}, "no data files for the split train"),
        ({"data_files": 3}, "give no splits"),
        ({"data_files": "a.jsonl", "nrows": 5}, "chooses rows with nrows"),
    ],
)
def test_a_card_that_cannot_be_followed_is_refused(entry, cause, tmp_path):
    with pytest.raises(DataError, match=cause):
        read(make(tmp_path, [{"config_name": "default"} | entry], ["a.jsonl"]))


@pytest.mark.parametrize("query", ["", "?split=train"])
def test_an_older_run_keeps_its_files(query, tmp_path):
    for layout in ("a default among folders", "a shard and a file"):
        configs, names, *_ = LAYOUTS[layout]
        address = f"{make(tmp_path / layout, configs, names)}{query}"
        assert read(address, reader_version=2) == names
        (store,) = load_dataset(address, styled("chatml"), DataConfig(reader_version=2)).corpus.stores
        assert store.part_names == [str(tmp_path / layout / name) for name in names]


def test_a_sample_is_the_same_each_time_and_repeats_records_evenly(tmp_path):
    file = write(tmp_path / "d.jsonl", [{"text": str(number)} for number in range(40)])
    drawn = read(f"{file}?sample=10")
    assert drawn == read(f"{file}?sample=25%") != read(f"{file}?split=train[:10]") and len(set(drawn)) == 10
    repeated = read(f"{file}?split=train[:4]&sample=10")
    assert sorted(map(repeated.count, "0123")) == [2, 2, 3, 3]
    with pytest.raises(DataError, match="Draw from 1 to 40,000"):
        read(f"{file}?sample=99999999")


@pytest.mark.slow
def test_datasets_is_imported_only_for_a_card_and_is_quiet(tmp_path):
    plain, carded = make(tmp_path / "a", None, ["a.jsonl"]), make(tmp_path / "b", *LAYOUTS["one folder"][:2])
    code = (
        "import sys, hp_data\n"
        "for address in sys.argv[1:]:\n"
        "    list(hp_data.read_records(address)), print('datasets' in sys.modules)"
    )
    (home := tmp_path / "home").mkdir()
    addresses = [plain / "a.jsonl", f"{plain}/a.jsonl?split=train[:50%]", plain, carded]
    done = subprocess.run(
        [sys.executable, "-c", code, *addresses],
        capture_output=True,
        text=True,
        env={"HOME": str(home)},
        check=True,
    )
    assert (done.stdout.split(), done.stderr, list(home.iterdir())) == (["False"] * 3 + ["True"], "", [])
