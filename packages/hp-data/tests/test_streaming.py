"""Streams: each record once, in an order that no rank and no resume changes."""

import gzip
import json
import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from loading import pairs, turns, write
from streamed import TOKENIZER, draws, in_files, number_of, numbered, numbers_in, opened

from hp_data import DataConfig, DataError, Dealer, SavedStream, Source, load_dataset
from hp_data.sources import limits
from hp_data.streaming import files, head, shards


@pytest.fixture(autouse=True)
def _small_and_quick(monkeypatch):
    monkeypatch.setattr(shards, "_LINE_BYTES", 700)
    monkeypatch.setattr(shards, "_PARQUET_BYTES", 900)
    monkeypatch.setattr(files.time, "sleep", lambda _: None)


def stored(draw):
    return json.loads(json.dumps(vars(draw.position)))


def resumed(dataset, tmp_path):
    (tmp_path / "stream").write_text(dataset.as_json())
    return SavedStream.read(tmp_path / "stream")


FORMS = [".jsonl", ".parquet", ".json.gz", ".jsonl.zst", ".json", ".arrow"]


@pytest.mark.parametrize("suffix", FORMS)
def test_a_pass_has_each_record_once_and_resumes_at_any_step(suffix, tmp_path):
    dataset = opened(in_files(tmp_path / "data", numbered(range(150)), suffix))
    steps = list(draws(dataset, epochs=2))
    first, second = numbers_in(steps)[:150], numbers_in(steps)[150:]
    assert sorted(first) == sorted(second) == list(range(150))
    assert sorted(first) != first != second
    assert [len(draw.records) for draw in steps] == 2 * ([7] * 21 + [3])
    for at in (0, 5, 20, 21, 30):
        rest = list(draws(dataset, stored(steps[at]), epochs=2))
        assert numbers_in(rest) == numbers_in(steps[at + 1 :])
        assert list(map(stored, rest)) == list(map(stored, steps[at + 1 :]))


def test_the_order_follows_the_seed_and_not_the_steps_size(tmp_path):
    source = in_files(tmp_path / "data", numbered(range(150)))
    order = numbers_in(draws(opened(source)))
    assert numbers_in(draws(opened(source), size=32)) == order
    assert numbers_in(draws(opened(source, seed=1))) != order
    assert numbers_in(draws(opened(source, buffer=5))) != order
    assert numbers_in(draws(opened(source, shuffle=False))) == list(range(150))


def test_samples_are_those_of_a_whole_data_set_and_long_texts_lose_nothing(tmp_path):
    rows = [*pairs(20), {"text": "one two three " * 40}, {"messages": turns("a", "b", "c", "d")}]
    source = write(tmp_path / "data.jsonl", rows)
    whole = load_dataset(source, TOKENIZER, DataConfig(max_seq_len=50))
    found = [
        s for draw in draws(opened(source, max_seq_len=50)) for _, one in draw.records for s in one.samples
    ]

    def plain(samples):
        return sorted((one.input_ids.tolist(), one.weights.tolist()) for one in samples)

    assert plain(found) == plain(whole.corpus.samples(whole.records))
    assert len(found) > len(rows)


class Threads:
    """One of several ranks, each in a thread."""

    def __init__(self, rank, barrier, results):
        self.rank, self.size, self.barrier, self.results = rank, barrier.parties, barrier, results

    def on_each_rank(self, work):
        self.results[self.rank] = work()
        self.barrier.wait(10)
        results = list(self.results)
        self.barrier.wait(10)
        return results

    def exchange(self, outgoing):
        return [theirs[self.rank] for theirs in self.on_each_rank(lambda: outgoing) if self.rank in theirs]


def test_with_a_dealer_a_rank_gets_only_its_groups_records(tmp_path):
    dataset = opened(in_files(tmp_path / "data", numbered(range(90))))
    shared = threading.Barrier(3), [None] * 3
    dealer = Dealer([[0, 2], [1]], lambda tokens, _: [at % 2 for at in range(len(tokens))])

    def first_step(rank):
        with closing(dataset.reader(dataset.position(None), ranks=Threads(rank, *shared))) as reader:
            return [number_of(one) for (one,) in dataset.numbered(reader.take(20, dealer), 0)]

    whole = numbers_in([next(draws(dataset, size=20))])
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(first_step, range(3))) == [whole[::2], whole[1::2], whole[::2]]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_ranks_get_the_same_records_and_each_reads_its_share(suffix, tmp_path, monkeypatch):
    dataset = opened(in_files(tmp_path / "data", numbered(range(600)), suffix))
    alone, read, plain = list(draws(dataset)), Counter(), shards.Lane.read
    ranks = [Threads(rank, *shared) for shared in [(threading.Barrier(3), [None] * 3)] for rank in range(3)]
    owners = {}

    def counting(lane, *sizes):
        read[owners[lane]] += len(rows := plain(lane, *sizes))
        return rows

    def noting(lane, *arguments, init=shards.Lane.__init__):
        owners[lane] = threading.get_ident()
        init(lane, *arguments)

    monkeypatch.setattr(shards.Lane, "read", counting)
    monkeypatch.setattr(shards.Lane, "__init__", noting)
    with ThreadPoolExecutor(3) as pool:
        for steps in pool.map(lambda one: list(draws(dataset, ranks=one)), ranks):
            assert numbers_in(steps) == numbers_in(alone)
            assert list(map(stored, steps)) == list(map(stored, alone))
    assert read.total() == 600
    assert len(read) == 3
    assert max(read.values()) < 300


def test_a_resume_reads_only_its_window_again(tmp_path, monkeypatch):
    source = in_files(tmp_path / "data", numbered(range(900)))
    steps, parsed, plain = list(draws(dataset := opened(source))), [], shards._row
    monkeypatch.setattr(shards, "_row", lambda *arguments: parsed.append(1) or plain(*arguments))
    again = opened(source, saved=resumed(dataset, tmp_path))
    rest = numbers_in(draws(again, stored(steps[-10])))
    assert rest == numbers_in(steps[-9:])
    assert len(parsed) <= len(rest) + 40 + 16


@pytest.mark.parametrize("suffix", FORMS[:4])
def test_the_epochs_size_is_estimated_well_all_along(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(head, "_ROWS", 300)
    dataset = opened(in_files(tmp_path / "data", numbered(range(1500)), suffix, count=30), buffer=300)
    sizes = [draw.position.epoch_size for draw in draws(dataset, size=50)]
    assert sizes[-1] == 1500
    assert all(1350 < size < 1650 for size in [dataset.epoch_size, *sizes]), (dataset.epoch_size, sizes)


def test_weights_are_shares_and_a_source_that_runs_out_starts_again(tmp_path):
    small, large = (
        in_files(tmp_path / "a", numbered(range(30))),
        in_files(tmp_path / "b", numbered(range(30, 200))),
    )
    steps = list(draws(dataset := opened([Source(small, 3), Source(large, 1)]), size=8, epochs=2))
    assert all([source for source, _ in draw.records].count(0) == 6 for draw in steps)
    counts = Counter(numbers_in(steps))
    assert {counts[n] for n in range(30)} == {10}
    assert {counts[n] for n in range(30, 200)} == {0, 1}
    assert numbers_in(draws(dataset, stored(steps[30]), size=8, epochs=2)) == numbers_in(steps[31:])


def test_new_weights_hold_from_the_next_step(tmp_path):
    a, b = (in_files(tmp_path / str(at), numbered(range(at, at + 100))) for at in (0, 100))
    place = stored(list(draws(opened([Source(a, 3), Source(b, 1)]), size=8))[15])
    step = next(draws(opened([Source(a, 1), Source(b, 1)]), place, size=8))
    assert sum(n < 100 for n in numbers_in([step])) == 4


def test_without_weights_sources_are_spread_over_one_pass(tmp_path):
    small, large = (
        in_files(tmp_path / "a", numbered(range(30))),
        in_files(tmp_path / "b", numbered(range(30, 200))),
    )
    order = numbers_in(draws(opened([Source(small), Source(large)])))
    assert sorted(order) == list(range(200))
    assert sum(n < 30 for n in order[:100]) == 15


def test_held_out_records_go_by_their_prompt_alone(tmp_path):
    rows = numbered(range(400))
    dataset = opened(in_files(tmp_path / "a", rows), eval_fraction=0.1)
    held, trained = (
        set(map(number_of, dataset.corpus.samples(dataset.eval_records))),
        numbers_in(draws(dataset)),
    )
    assert 25 < len(held) < 55
    assert sorted([*held, *trained]) == list(range(400))
    again = [row | {"completion_ids": [8]} for row in rows[::-1]]
    other = opened(in_files(tmp_path / "b", again + rows, ".parquet", 2), eval_fraction=0.1)
    assert Counter(numbers_in(draws(other))) == Counter(2 * trained)


def test_no_later_record_teaches_an_evaluated_prompt(tmp_path, monkeypatch):
    monkeypatch.setattr(head, "_ROWS", 1)
    rows = [{"messages": turns(f"q{n}", "a", "more", "b")} for n in range(30)]
    evaluated = write(tmp_path / "eval.jsonl", pairs(10))
    dataset = opened(in_files(tmp_path / "data", rows), eval_sources=evaluated)
    prompts = {f"q{n}" for n in dataset.eval_records}
    texts = [TOKENIZER.decode(one.samples[0].input_ids) for draw in draws(dataset) for _, one in draw.records]
    assert len(prompts) >= 9
    assert len(texts) == 30 - len(prompts)
    assert not any(f"{prompt}<" in text for prompt in prompts for text in texts)


def test_a_bad_record_is_named_in_its_turn_or_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(head, "_ROWS", 1)
    lines = [json.dumps(row) for row in numbered(range(60))]
    lines[4], lines[50] = '{"prompt_ids": [1], "completion_ids": [7], ', "{]"
    (file := tmp_path / "data.jsonl").write_text("\n".join(lines))
    steps = draws(opened(str(file), shuffle=False), size=2)
    assert numbers_in([next(steps), next(steps)]) == [0, 1, 2, 3]
    with pytest.raises(DataError, match=r"data.jsonl, line 5: the line is not valid JSON"):
        next(steps)
    steps = list(draws(opened(str(file), shuffle=False, on_error="skip")))
    assert numbers_in(steps) == [n for n in range(60) if n not in (4, 50)]
    places = [f"{file}, line 5", f"{file}, the line at byte {file.read_text().index('{]')}"]
    assert [str(one.origin) for draw in steps for one in draw.left_out] == places
    assert steps[-1].position.fates == {"skipped": 2}


def test_a_resume_that_skips_the_last_record_goes_on_to_the_next_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(head, "_ROWS", 1)
    (file := tmp_path / "data.jsonl").write_text("\n".join([*map(json.dumps, numbered(range(4))), "{]"]))
    place = stored(next(draws(opened(str(file), shuffle=False), size=4)))
    (step,) = draws(opened(str(file), shuffle=False, on_error="skip"), place, size=3)
    assert (numbers_in([step]), step.position.epoch, len(step.left_out)) == ([0, 1, 2], 1, 1)


def test_a_json_array_may_lie_beside_json_lines(tmp_path):
    source = in_files(tmp_path / "data", numbered(range(90)))
    (tmp_path / "data" / "p3.json").write_text(json.dumps(numbered([90, 91]), indent=1))
    assert sorted(numbers_in(draws(opened(source)))) == list(range(92))


def test_a_compressed_file_must_be_named_as_one(tmp_path):
    text = "\n".join(map(json.dumps, numbered(range(900))))
    (file := tmp_path / "data.jsonl").write_bytes(gzip.compress(text.encode()))
    with pytest.raises(DataError, match=r"(?s)data.jsonl is compressed.*\.gz"):
        opened(str(file), on_error="skip")
    assert sorted(numbers_in(draws(opened(str(file.rename(f"{file}.gz")))))) == list(range(900))


def test_a_resume_in_a_changed_compressed_file_starts_at_a_line(tmp_path):
    rows = numbered(range(100))
    source = in_files(tmp_path / "data", rows, ".json.gz", 1)
    place = stored(list(draws(opened(source, shuffle=False), size=10))[5])
    in_files(tmp_path / "data", [rows[0] | {"completion_ids": [7, 7]}, *rows[1:]], ".json.gz", 1)
    assert numbers_in(draws(opened(source, shuffle=False), place)) == list(range(60, 100))


def test_a_resume_at_a_wider_address_has_other_data(tmp_path, monkeypatch):
    source = in_files(tmp_path / "data", numbered(range(90)))
    saved = resumed(dataset := opened(f"{source}/p[01].jsonl"), tmp_path)
    wider = opened(source, saved=saved)
    assert wider.identity != dataset.identity
    assert sorted(numbers_in(draws(wider))) == list(range(90))
    monkeypatch.chdir(tmp_path)
    saved = resumed(wider, tmp_path)
    write(tmp_path / "data" / "p9.jsonl", numbered([999]))
    assert opened("data/", saved=saved).identity == wider.identity


def test_files_are_pinned(tmp_path):
    source = in_files(tmp_path / "data", numbered(range(90)))
    saved = resumed(dataset := opened(source, shuffle=False), tmp_path)
    write(tmp_path / "data" / "p9.jsonl", numbered([999]))
    assert sorted(numbers_in(draws(opened(source, saved=saved)))) == list(range(90))
    next(steps := draws(dataset))
    (last := tmp_path / "data" / "p2.jsonl").write_text(last.read_text().replace("[7]", "[8]"))
    os.utime(last, (1, 1))
    for go_on in (lambda: list(steps), lambda: opened(source, saved=saved)):
        with pytest.raises(DataError, match=r"p2.jsonl has changed since the run began"):
            go_on()
    last.unlink()
    with pytest.raises(DataError, match=r"p2.jsonl is gone"):
        list(draws(opened(source, saved=saved)))


@pytest.mark.parametrize("suffix", FORMS[:3])
@pytest.mark.parametrize("fault", ["raises", "ends early"])
def test_a_read_that_fails_is_tried_again(fault, suffix, tmp_path, memory, monkeypatch):
    source = in_files(tmp_path / "data", numbered(range(150)), suffix)
    memory.put(f"{source}/", "/data", recursive=True)
    dataset, plain, calls = opened("memory://data"), files.Store.open, iter(range(10**6))
    expected, faults = numbers_in(draws(opened(source))), []

    def flaky(store, file):
        raw = files.io.BytesIO(memory.cat(file.path))
        if next(calls) % 3:
            return files.io.BufferedReader(raw)
        faults.append(file)
        if fault == "raises":
            raise ConnectionResetError
        return files.io.BufferedReader(files.io.BytesIO(raw.read(file.size // 2)))

    monkeypatch.setattr(files.Store, "open", flaky)
    assert numbers_in(draws(dataset)) == expected
    assert faults
    monkeypatch.setattr(files.Store, "open", lambda *_: plain(None, None))
    with pytest.raises(DataError, match=r"p\d\.\S+ cannot be read, in several tries"):
        list(draws(dataset))


@pytest.mark.parametrize(
    ("query", "settings", "said"),
    [
        ("?split=train[:5]", {}, "a slice or a sample needs"),
        ("", {"max_records": 3}, "data.max_records needs"),
        ("", {"deduplicate": True}, "data.deduplicate needs"),
        ("", {"eval_fraction": 1e-9}, "holds out none"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(query, settings, said, tmp_path):
    with pytest.raises(DataError, match=said):
        opened(write(tmp_path / "data.jsonl", pairs(9)) + query, **settings)


def test_a_source_too_large_to_tokenize_ahead_is_refused_unread(tmp_path):
    with (tmp_path / "data.jsonl").open("wb") as file:
        file.truncate(2 * limits._free(tmp_path) + (1 << 40))
    with pytest.raises(DataError, match=r"(?s)too large to tokenize ahead.*data.streaming=true"):
        load_dataset(file.name, TOKENIZER)
