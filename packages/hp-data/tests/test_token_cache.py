"""Tokens are made once, and never served stale or damaged."""

import multiprocessing
import os
import shutil
import signal
import sys
import tracemalloc
from datetime import date
from pathlib import Path

import pytest
from filelock import FileLock
from loading import learned, load, pairs, tokens_of, turns, write
from styles import styled, template, tokenizer_with

import hp_data
from hp_data import DataConfig, DataError, load_dataset, read_records
from hp_data.dataset import cache, tokenizing
from hp_data.sources import cache as source_cache

forks = pytest.mark.skipif(sys.platform != "linux", reason="forks")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("HP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokens"


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """How often a source was tokenized, by any process."""
    (log := tmp_path / "builds").touch()

    def logged(*arguments):
        with log.open("a") as file:
            file.write("x")
        return tokenizing.tokenize(*arguments)

    monkeypatch.setattr(cache, "tokenize", logged)
    return lambda: len(log.read_text())


@pytest.fixture
def two_workers(monkeypatch):
    monkeypatch.setattr(tokenizing, "_ROWS_PER_CHUNK", 3)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})


def test_the_same_content_is_tokenized_once_under_any_path_seed_or_day(builds):
    first = load(pairs(5))
    again = load(pairs(5), tokenizer_with(template("chatml")), seed=1, shuffle=False, today=date(2031, 1, 1))
    assert (builds(), tokens_of(again)) == (1, tokens_of(first))
    assert again.corpus.origin(0).file != first.corpus.origin(0).file


def test_whatever_decides_the_tokens_is_in_the_key(builds):
    rows, grown, ended = [turns("q", "a")], *(tokenizer_with(template("chatml")) for _ in range(2))
    grown.add_tokens(["kind"])
    ended.eos_token = "<|im_end|>"
    dated = tokenizer_with("{{ strftime_now('%Y') }}" + template("chatml"))
    changes = [
        {},
        {"rows": [turns("q", "b")]},
        *({"tokenizer": t} for t in (styled("gemma"), styled("chatml", "merging"), grown, ended, dated)),
        {"tokenizer": dated, "today": date(2001, 1, 1)},
        *(
            {"max_seq_len": 99},
            {"too_long": "cut"},
            {"on_error": "skip"},
            {"train_on": "all"},
            {"system": "s"},
        ),
        *({"columns": {"messages": "messages"}}, {"template_kwargs": {"x": 1}}, {"stop_token_ids": (1,)}),
    ]
    for count, change in enumerate(changes, 1):
        load(**{"rows": rows} | change)
        assert builds() == count, change


def test_a_tokenizer_that_came_with_truncation_cuts_nothing(builds):
    tokenizer = tokenizer_with(template("chatml"))
    tokenizer.backend_tokenizer.enable_truncation(4)
    assert learned(load(pairs(1), tokenizer)) == learned(load(pairs(1), tokenizer)) == [["a0<|im_end|>"]]
    assert builds() == 1


def test_a_remembered_digest_does_not_hide_an_edit_that_keeps_size_and_time(tmp_path, monkeypatch):
    monkeypatch.setattr(source_cache, "_WORTH_REMEMBERING", 0)
    monkeypatch.setattr(source_cache, "SETTLED_SECONDS", -1)
    (file := tmp_path / "d.txt").write_text("one")
    before, status = source_cache.file_digest(file), file.stat()
    with monkeypatch.context() as patch:
        patch.delattr("hashlib.file_digest")
        assert source_cache.file_digest(file) == before
    while file.stat().st_ctime_ns == status.st_ctime_ns:
        file.write_text("two")
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert source_cache.file_digest(file) != before


def flip(file):
    data = bytearray(file.read_bytes())
    data[-3] ^= 1
    file.write_bytes(data)


DAMAGE = {"gone": os.remove, "empty": lambda file: file.write_bytes(b""), "flipped": flip}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["summary", *(name for name in tokenizing.ARRAYS if "media" not in name)])
def test_a_damaged_cache_is_made_anew(name, damage, root):
    expected = tokens_of(load(pairs(3)))
    DAMAGE[damage](*root.glob(f"*/{name}"))
    if damage == "flipped" and name in ("tokens", "weights"):
        with pytest.raises(DataError, match="is damaged"):
            tokens_of(load(pairs(3)))
    assert tokens_of(load(pairs(3))) == expected


def test_a_failure_leaves_no_entry(root):
    with pytest.raises(DataError, match="line 2"):
        load([*pairs(1), {"prompt": "q"}])
    assert not [path for path in root.iterdir() if path.is_dir()]


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path, monkeypatch):
    def appending(*arguments):
        yield from tokenizing.tokenize(*arguments)
        write(tmp_path / "d.jsonl", pairs(3))

    monkeypatch.setattr(cache, "tokenize", appending)
    with pytest.raises(DataError, match="changed while it was read"):
        load_dataset(write(tmp_path / "d.jsonl", pairs(2)), styled("chatml"))


def test_a_cache_that_cannot_be_written_names_the_variable(tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(DataError, match="HP_CACHE"):
        load(pairs(1))


@forks
def test_workers_keep_the_order_of_the_file(two_workers):
    assert learned(load(pairs(100))) == [[f"a{number}<|im_end|>"] for number in range(100)]


@forks
def test_processes_that_race_tokenize_once_and_agree(builds, tmp_path):
    context, file = multiprocessing.get_context("fork"), write(tmp_path / "d.jsonl", pairs(200))
    gate, results = context.Barrier(3), context.Queue()

    def digest():
        dataset = load_dataset(file, styled("chatml"))
        return dataset.corpus.digest(dataset.records)

    def racer():
        gate.wait()
        results.put(digest())

    racers = [context.Process(target=racer) for _ in range(3)]
    for process in racers:
        process.start()
    assert [results.get(timeout=120) for _ in racers] == [digest()] * 3
    assert builds() == 1
    for process in racers:
        process.join()


@forks
def test_a_killed_run_leaves_neither_workers_nor_a_lock_nor_half_an_entry(two_workers, root, monkeypatch):
    def dying(*arguments):
        for number, chunk in enumerate(tokenizing.tokenize(*arguments)):
            if number == 5:
                os.kill(os.getpid(), signal.SIGKILL)
            yield chunk

    # The pipe closes once the victim and all its workers are gone.
    watching, held = multiprocessing.Pipe(duplex=False)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "tokenize", dying)
        victim = multiprocessing.get_context("fork").Process(target=load, args=(pairs(100),))
        victim.start()
    held.close()
    assert watching.poll(60)
    victim.join()
    (draft,) = root.glob("*.draft")
    with FileLock(root / f"{draft.stem.lstrip('.')}.lock", timeout=60):
        assert victim.exitcode == -signal.SIGKILL
    assert len(tokens_of(load(pairs(100)))) == 100


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".csv"])
def test_reading_holds_little_of_a_big_file(suffix, tmp_path):
    file = write(tmp_path / f"d{suffix}", [{"text": "x" * 40_000}] * 500)
    tracemalloc.start()
    count = sum(1 for _ in read_records(file, DataConfig()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 500
    assert peak < 6e6


def test_a_change_to_the_code_in_any_folder_voids_the_cache(builds, tmp_path, monkeypatch):
    package = Path(hp_data.__file__).parent
    copy = shutil.copytree(package, tmp_path / "hp_data", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(cache, "__file__", str(copy / Path(cache.__file__).relative_to(package)))
    load(pairs(1))
    for count, file in enumerate(copy.rglob("__init__.py"), 2):
        file.write_text("# changed")
        load(pairs(1))
        assert builds() == count, file
