"""No prompt is on both sides of the split, and none that training sees is evaluated."""

import copy
import random
from datetime import date

import numpy as np
import pytest
from loading import load, pairs, turns, write
from styles import styled

from hp_data import DataConfig, DataError, Message, Origin, Record, Report, Source, load_dataset, read_records

CHATML = styled("chatml")


def respelled(text, rng):
    return rng.choice([text, text, text.upper(), f" {text}\n", text.replace(" ", "  ")])


def random_row(rng, learn_from):
    """A row, and the prompts that it has a loss on or sees, in a plain spelling of the test's own."""
    if learn_from == "answers" and (kind := rng.random()) < 0.2:
        number = rng.randrange(8)
        if kind < 0.1:
            return {"text": respelled(f"some text {number}", rng)}, [("text", number)], 1
        return {"prompt_ids": [5, 6 + number], "completion_ids": [rng.randrange(5, 9)]}, [("ids", number)], 1
    said = [f"topic {rng.randrange(24)}"]
    while rng.random() < 0.45:
        said += [f"reply {rng.randrange(2)}", f"more {rng.randrange(2)}"]
    prompts = [tuple(said[:end]) for end in range(1, len(said) + 1, 2)]
    prompt = turns(*(respelled(text, rng) for text in said))
    prompt = [{"role": "system", "content": "Be brief."}, *prompt] if rng.random() < 0.3 else prompt
    good, bad = ([{"role": "assistant", "content": f"{w} {rng.randrange(2)}"}] for w in ("reply", "wrong"))
    row = {
        "answers": {"messages": prompt + good},
        "pairs": {"prompt": prompt, "chosen": good, "rejected": bad},
        "labels": {"prompt": prompt, "completion": good, "label": rng.random() < 0.5},
        "prompts": {"prompt": prompt},
    }[learn_from]
    return row, prompts, len(prompts) if learn_from == "answers" else 1


@pytest.mark.parametrize("learn_from", ["answers", "pairs", "labels", "prompts"])
@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 30), marks=pytest.mark.slow)])
def test_no_prompt_is_on_both_sides_of_a_random_split(learn_from, seeds, tmp_path):
    for seed in seeds:
        rng, made, sources = random.Random(f"{learn_from} {seed}"), [], []
        for number in range(rng.randint(1, 3)):
            own = [random_row(rng, learn_from) for _ in range(rng.randint(12, 24))]
            own += rng.choices(own + made, k=6)
            sources.append(Source(write(tmp_path / f"{seed}_{number}.jsonl", [row for row, _, _ in own])))
            made += own
        for draw, fraction in enumerate([0.05, 0.2, 0.4, 0.6]):
            config = DataConfig(learn_from=learn_from, eval_fraction=fraction, seed=draw)
            dataset = load_dataset(sources, CHATML, config)
            trained, held = dataset.order.take(0, len(made)).tolist(), dataset.eval_split.tolist()
            assert held and sorted(trained + held) == list(range(len(made)))
            seen = {prompt for record in trained for prompt in made[record][1]}
            asked = {prompt for record in held for prompt in made[record][1][-made[record][2] :]}
            assert not seen & asked
            assert (dataset.trained_on, dataset.held_out) == (0, True)
            # A resumed run knows its own prompts, and must come to the same split.
            again = load_dataset(sources, CHATML, config, trained_before=dataset.trained_prompts)
            assert again.eval_split.tolist() == held


def test_the_split_depends_on_no_template_date_or_order_of_the_file():
    rows = pairs(30)

    def held(rows, tokenizer=None, **settings):
        return {rows[n]["prompt"] for n in load(rows, tokenizer, eval_fraction=0.2, **settings).eval_split}

    dated = copy.deepcopy(CHATML)
    dated.chat_template = "{{ strftime_now('%d') }}" + CHATML.chat_template
    assert len(held(rows)) == 6
    assert held(rows) == held(rows[::-1]) == held(rows, dated, today=date(2001, 2, 3), system="Be kind.")


def test_the_digests_that_runs_store_never_change():
    dataset = load([[{"role": "system", "content": "Be brief."}, *turns("Hi", "Hello", "Why?", "So.")]])
    found = [*dataset.trained_prompts.table.tolist(), int(dataset.corpus.records["content"][0])]
    assert found == [
        (18221997328847968029, 7533104773067878684),
        (4137226015983529091, 7533104773067878684),
        13063797869182108604,
    ]


def test_copies_are_held_out_whole_and_evaluated_once():
    dataset = load(pairs(8) * 25, eval_fraction=0.05)
    assert (len(dataset.eval_split), len(dataset.eval_records), len(dataset.records)) == (25, 1, 175)
    assert (
        "25 records are held out where data.eval_fraction asks for 10"
        in Report(dataset, CHATML).warnings()[-1]
    )


def test_records_that_all_share_a_prompt_are_refused():
    with pytest.raises(DataError, match=r"(?s)can hold nothing out.*line 1.*data.eval_source"):
        load([turns("Tell a joke.", f"Joke {n}") for n in range(20)], eval_fraction=0.2)


def test_a_common_greeting_is_trained_on_and_not_evaluated():
    rows = [turns("Hi", "Hello!"), *(turns("Hi", "Hello!", f"q{n}", f"a{n}") for n in range(19))]
    for seed in range(8):
        dataset = load(rows, eval_fraction=0.25, seed=seed)
        assert len(dataset.eval_records) == 5 and 0 in dataset.records
    for record in dataset.eval_records.tolist():
        (sample,) = dataset.eval_samples(record)
        assert CHATML.decode(sample.input_ids[sample.weights > 0]) == f"a{record - 1}<|im_end|>"


def test_shared_examples_and_a_shared_question_under_other_documents_do_not_make_one_group():
    shots = [{"prompt": turns("1+1?", "2", f"{n}+2?")} for n in range(8)]
    assert len(load(shots, learn_from="prompts", eval_fraction=0.25).eval_records) == 2
    documents = [[{"role": "system", "content": f"Text {n}"}, *turns("Sum it up.", "Ok")] for n in range(8)]
    assert len(load(documents, eval_fraction=0.25).eval_records) == 2


def test_pairs_of_texts_stay_together_by_what_they_begin_with():
    endings = [("red", "wet"), ("very blue", "very dry")]
    rows = [
        {"chosen": f"Sky {n} is {a}", "rejected": f"Sky {n} is {b}"} for n in range(10) for a, b in endings
    ]
    for seed in range(4):
        held = load(rows, learn_from="pairs", eval_fraction=0.3, seed=seed).eval_split
        assert set(np.bincount(held // 2)) == {0, 2}


def test_evaluation_data_loses_its_trained_prompts_and_its_copies(tmp_path):
    config = DataConfig(system="Be brief.")
    known = [
        {"prompt": "Q1 ", "completion": "other"},
        {"prompt": "q2", "completion": "a2", "system": "Other."},
    ]
    train, test = (
        write(tmp_path / "a.jsonl", pairs(4)),
        write(tmp_path / "b.jsonl", known + pairs(2, "new") * 2),
    )
    dataset = load_dataset(train, CHATML, config, eval_sources=test)
    assert (dataset.eval_records.tolist(), dataset.trained_on, dataset.held_out) == ([2, 3], 2, True)
    assert [dataset.was_trained(record) for record in read_records(test)] == [True] * 2 + [False] * 4
    same = load_dataset(train, CHATML, config, eval_sources=train)
    assert (len(same.eval_records), same.trained_on, same.held_out) == (4, 4, False)
    assert "not held out" in Report(same, CHATML).summary()[-1]


def test_prompts_that_the_model_was_trained_on_before_are_not_held_out(tmp_path):
    file, config = write(tmp_path / "a.jsonl", pairs(20)), DataConfig(eval_fraction=0.2)
    dataset = load_dataset(file, CHATML, config, trained_before=load(pairs(15)).trained_prompts)
    assert len(dataset.eval_records) == 4 and dataset.eval_records.min() >= 15
    dataset = load_dataset(file, CHATML, config, trained_before=load(pairs(20)).trained_prompts)
    assert (len(dataset.eval_records), dataset.held_out) == (4, False)


def test_deduplicate_keeps_the_first_copy_over_all_sources(tmp_path):
    files = [Source(write(tmp_path / f"{n}.jsonl", pairs(n) * 2)) for n in (2, 3)]
    dataset = load_dataset(files, CHATML, DataConfig(deduplicate=True))
    assert sorted(dataset.order.take(0, 10)) == [0, 1, 6]
    assert Report(dataset, CHATML).as_json()["duplicates"] == 7
    with pytest.raises(DataError, match="leaves none to draw"):
        load_dataset([Source(files[1].address, 2), files[0]], CHATML, DataConfig(deduplicate=True))


@pytest.mark.parametrize("style", ["chatml", "llama3", "gemma", "mistral"])
def test_a_rendered_record_shares_its_prompt_with_the_plain_one(style):
    tokenizer, chat = styled(style), turns("Why?", "Because.")
    prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, tokenize=False)
    text = {"text": tokenizer.apply_chat_template(chat, tokenize=False)}
    for dataset in (load([text], tokenizer), load([{"prompt": prompt}], tokenizer, learn_from="prompts")):
        asked = (
            Record(Origin("."), "messages", (Message("user", question),)) for question in ("Why?", "How?")
        )
        assert list(map(dataset.was_trained, asked)) == [True, False]


def test_a_few_conversations_with_one_greeting_can_be_split():
    assert (
        len(load([turns("Hi", "Hello", f"q{n}", "a") for n in range(5)], eval_fraction=0.2).eval_records) == 1
    )
