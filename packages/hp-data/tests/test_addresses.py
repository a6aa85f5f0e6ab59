"""Folders, globs and URLs."""

import os
import shlex
from http.server import SimpleHTTPRequestHandler

import datasets
import pytest
from loading import learned, pairs, said, write
from styles import styled

from hp_data import DataError, Report, load_dataset, pin_source


def answers(address):
    return [
        runs[0].removesuffix("<|im_end|>") for runs in learned(load_dataset(str(address), styled("chatml")))
    ]


def fill(folder, *names):
    """Each file's one answer is its name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write(folder / name, [{"prompt": "q", "completion": name}])


def test_a_folder_and_a_glob_give_their_data_files_in_natural_order(tmp_path):
    fill(tmp_path, "p10.csv", "p2.jsonl", "sub/p1.parquet", ".hidden/p.jsonl", "dataset_info.json")
    (tmp_path / "README.md").write_text("About")
    assert answers(tmp_path) == ["p2.jsonl", "p10.csv", "sub/p1.parquet"]
    assert answers(tmp_path / "p*") == ["p2.jsonl", "p10.csv"]


def test_a_folders_test_split_is_never_trained_on_and_that_is_said(tmp_path):
    fill(tmp_path, "train-0.jsonl", "test-0.jsonl")
    dataset = load_dataset(str(tmp_path), styled("chatml"), eval_sources=str(tmp_path))
    assert dataset.corpus.stores[0].part_names == [str(tmp_path / "train-0.jsonl")]
    assert dataset.eval_corpus.stores[0].part_names == [str(tmp_path / "test-0.jsonl")]
    warning = Report(dataset, styled("chatml")).warnings()[0]
    assert warning == "1 file named for another split was left out of the records: test-0.jsonl"


@pytest.mark.parametrize(
    ("name", "cause"),
    [("gone.jsonl", "no such file"), ("*.csv", "no such file"), ("", "holds no data files")],
)
def test_an_address_without_data_is_refused(name, cause, tmp_path):
    with pytest.raises(DataError, match=cause):
        said(tmp_path / name)


@pytest.mark.parametrize("name", ["d.jsonl", "d.parquet"])
def test_a_url_gives_what_it_holds_now(name, server, tmp_path):
    address = f"http://{server}/{name}?signature=1"
    fill(tmp_path, name)
    assert answers(pin_source(address)) == [name]
    write(tmp_path / name, pairs(2))
    assert answers(address) == ["a0", "a1"]


@pytest.mark.parametrize("name", ["missing.jsonl", "bad.jsonl"])
def test_messages_name_a_url_without_its_secrets(name, server, tmp_path):
    write(tmp_path / "bad.jsonl", [{"prompt": "q"}])
    with pytest.raises(DataError, match=f"^http://{server}/{name}") as caught:
        said(f"http://me:hunter2@{server}/{name}?signature=hunter2%2F")
    assert "hunter2" not in str(caught.value)


def test_any_file_system_gives_files_folders_and_globs(memory, tmp_path):
    fill(tmp_path, "p10.csv", "p2.jsonl")
    memory.put(f"{tmp_path}/", "/set", recursive=True)
    assert answers("memory://set/p10.csv") == answers("memory://set/*.csv") == ["p10.csv"]
    assert answers("memory://set") == answers(tmp_path.as_uri()) == ["p2.jsonl", "p10.csv"]
    with pytest.raises(DataError, match="memory://gone.csv cannot be fetched"):
        said("memory://gone.csv")


def test_a_password_for_any_file_system_stays_out_of_a_records_origin(memory):
    memory.pipe("/me:hunter@2@host/bad.jsonl", b'{"prompt": "q"}')
    with pytest.raises(DataError, match="^memory://host/bad.jsonl, line 1"):
        said("memory://me:hunter@2@host/bad.jsonl")


@pytest.fixture
def hub(hub_folder, commits, tmp_path):
    """A data set me/set, whose newest commit is the last in the list."""
    fill(tmp_path, "en/train-0.parquet", "en/test-0.parquet", "de/train-0.parquet")
    hub_folder(tmp_path)
    return commits


def test_a_hub_data_set_gives_one_subsets_training_split(hub, memory, tmp_path):
    assert answers("hf://me/set/en") == answers("hf://datasets/me/set/en") == ["en/train-0.parquet"]
    assert (
        answers("hf://datasets/me/set") == answers("me/set") == ["de/train-0.parquet", "en/train-0.parquet"]
    )
    for language in ("de", "en"):
        memory.put(f"{tmp_path}/{language}/", f"/datasets/me/set@{hub[0]}/all/{language}", recursive=True)
    with pytest.raises(DataError, match="(?s)several subsets.*me/set/all/de, .*me/set/all/en"):
        answers("hf://datasets/me/set/all")


def test_a_hub_data_set_is_pinned_and_is_read_again_offline(hub, memory):
    pinned = pin_source("hf://me/set/en")
    assert pinned == f"hf://datasets/me/set@{hub[0]}/en" and answers(pinned) == ["en/train-0.parquet"]
    hub.clear()
    memory.store.clear()
    assert answers("hf://me/set/en") == ["en/train-0.parquet"]
    hub.append("b" * 40)
    assert pin_source("hf://me/set/en") != pin_source(pinned) == pinned


def test_a_file_that_has_a_version_is_fetched_once(server, tmp_path, monkeypatch):
    fill(tmp_path, "d.jsonl")
    os.utime(tmp_path / "d.jsonl", (1e9, 1e9))
    real, fetched = SimpleHTTPRequestHandler.do_GET, []
    monkeypatch.setattr(
        SimpleHTTPRequestHandler, "do_GET", lambda handler: fetched.append(1) or real(handler)
    )
    assert answers(f"http://{server}/d.jsonl") == answers(f"http://{server}/d.jsonl") == ["d.jsonl"]
    assert len(fetched) == 1
    write(tmp_path / "d.jsonl", pairs(1))
    assert answers(f"http://{server}/d.jsonl") == ["a0"]


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [("training.csv", "evaluation.csv"), ("qa_trainset.csv", "qa_testset.csv"), ("train/a.csv", "dev/a.csv")],
)
def test_splits_are_known_by_their_usual_names(trained, held_out, tmp_path):
    fill(tmp_path, trained, held_out)
    assert answers(tmp_path) == [trained]
    assert said(tmp_path) == [["q", held_out]]


def test_linked_folders_are_followed_once_and_runs_are_not_data(tmp_path):
    fill(tmp_path, "data/a.csv", "elsewhere/b.csv", "data/out/metrics.jsonl", "data/out/checkpoints/x.json")
    (tmp_path / "data/out/run.json").write_text('{"format_version": 1}')
    (tmp_path / "data/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    assert answers(tmp_path / "data") == ["data/a.csv", "elsewhere/b.csv"]
    with pytest.raises(DataError, match="no such file"):
        answers(tmp_path / "data/*/*.jsonl")
    with pytest.raises(DataError, match="A run's folder is not data"):
        answers(tmp_path / "data/out")


def test_a_saved_data_set_is_read_without_its_caches(tmp_path):
    datasets.Dataset.from_list(pairs(2)).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda _: {"completion": "mapped"})
    assert list(tmp_path.glob("cache-*.arrow")) and answers(tmp_path) == ["a0", "a1"]


def test_documents_are_whole_and_every_other_file_is_named(tmp_path):
    for name, text in {"a.markdown": "# A\n\nb, c\n", "b.txt": "d\ne\n", "c.pdf": "%PDF"}.items():
        (tmp_path / name).write_text(text)
    assert said(tmp_path) == ["# A\n\nb, c\n", "d", "e"]
    assert "c.pdf" in Report(load_dataset(str(tmp_path), styled("chatml")), styled("chatml")).warnings()[0]


def test_stray_text_beside_conversations_is_refused_with_a_glob_that_works(tmp_path):
    fill(tmp_path, "train.jsonl", "test.jsonl")
    (tmp_path / "todo.txt").write_text("Buy milk")
    with pytest.raises(DataError, match="may not be data: todo.txt") as error:
        answers(tmp_path)
    assert answers(shlex.split(str(error.value).split("data.source=")[1].splitlines()[0])[0]) == [
        "train.jsonl"
    ]


CARD = """---
configs:
- config_name: main
  default: true
  data_files:
  - {split: train_sft, path: data/train_sft-*}
  - {split: train, path: [a.jsonl, more/b.jsonl]}
  - {split: test, path: data/test-*}
- config_name: extra
  data_files: more/*
---
"""


@pytest.fixture
def carded(hub, memory, tmp_path):
    """The data set me/card, whose README says which files make which split."""
    names = ("a.jsonl", "more/b.jsonl", "more/c.jsonl", "data/train_sft-0.jsonl", "data/test-0.jsonl")
    fill(tmp_path, *names)
    for name in names:
        memory.put(str(tmp_path / name), f"/datasets/me/card@{hub[0]}/{name}")
    memory.pipe(f"/datasets/me/card@{hub[0]}/README.md", CARD.encode())


@pytest.mark.parametrize(
    ("address", "files"),
    [
        ("me/card", ["a.jsonl", "more/b.jsonl"]),
        ("me/card?split=train_sft", ["data/train_sft-0.jsonl"]),
        ("me/card?split=test", ["data/test-0.jsonl"]),
        ("hf://datasets/me/card?subset=extra&split=train[1:]", ["more/c.jsonl"]),
        ("me/set?subset=de", ["de/train-0.parquet"]),
        ("me/set?subset=en&split=test", ["en/test-0.parquet"]),
    ],
)
def test_a_hub_id_reads_its_subset_and_split(carded, address, files):
    assert answers(address) == answers(pin_source(address)) == files
    assert pin_source(address).startswith("hf://datasets/me/") and "@aaaa" in pin_source(address)


def test_a_hub_id_gives_its_held_out_split_for_evaluation(carded):
    data = load_dataset("me/card", styled("chatml"), eval_sources="me/card")
    assert data.eval_corpus.origin(0).file.endswith("test-0.jsonl") and len(data.eval_records) == 1


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("me/set?subset=fr", "no subset fr, but de.*en.*'hf://datasets/me/set.subset=de'"),
        ("me/card?split=dev", "no split dev, but train_sft.*card.split=train_sft'"),
        ("me/card?split=train+test", "list each as a source"),
        ("me/card?config=main", "subset=NAME&split=NAME"),
        ("me/card:main", "'hf://datasets/me/card.subset=SUBSET&split=SPLIT'"),
        ("me/gone", "cannot be fetched.*If you meant a folder"),
        ("me/set.jsonl", "no such file"),
    ],
)
def test_a_wrong_hub_id_gets_the_spelling(carded, address, message):
    with pytest.raises(DataError, match=f"(?s){message}"):
        answers(address)


def test_a_folder_of_this_machine_wins_over_a_hub_id(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fill(tmp_path / "me/set", "own.jsonl")
    assert answers("me/set") == ["own.jsonl"] and pin_source("me/set") == "me/set"
    with pytest.raises(DataError, match="no such file"):
        answers("me/card")


@pytest.mark.parametrize("rows", ["[:20%]", "[3:9]", "[35%:75%]", "[-4:]", "[:-10%]", "[5:100]", ""])
def test_a_slice_has_the_rows_that_datasets_gives(rows, tmp_path):
    write(file := tmp_path / "d.jsonl", [{"prompt": "q", "completion": f"a{n}"} for n in range(30)])
    want = datasets.load_dataset("json", data_files=str(file), split=f"train{rows}", cache_dir=tmp_path / "c")
    assert len(answers(file)) == 30
    assert answers(f"{file}?split=train{rows}") == list(want["completion"])


def test_the_files_that_a_split_leaves_out_are_named(tmp_path):
    fill(tmp_path, "train.jsonl", "extra.jsonl")
    data = load_dataset(f"{tmp_path}?split=train", tokenizer := styled("chatml"))
    assert len(data.records) == 1
    assert any(
        "outside the subset" in text and "extra.jsonl" in text for text in Report(data, tokenizer).warnings()
    )


def test_a_file_has_no_other_split(tmp_path):
    fill(tmp_path, "d.jsonl")
    with pytest.raises(DataError, match="one split is train"):
        answers(f"{tmp_path}/d.jsonl?split=test")
