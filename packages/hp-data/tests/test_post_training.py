"""Pairs, labelled answers and prompts, in the shapes that other tools write."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from loading import learned, load, plain_ids, samples_of, tokens_of, turns, write
from styles import STYLES, styled

from hp_data import (
    DataConfig,
    DataError,
    Packing,
    Report,
    Sample,
    fit_together,
    pack,
    preference_kind,
    read_records,
)

END = "<|im_end|>"
ASKED, EARLIER = turns("Sky?"), turns("Hi.", "Hello.", "Sky?")
BLUE, GREEN = ([{"role": "assistant", "content": text}] for text in ("Blue.", "Green."))
SIDES = {"chosen": "Blue.", "rejected": "Green."}
TRANSCRIPT = "\n\nHuman: Hi.\n\nAssistant: Hello.\n\nHuman: Sky?\n\nAssistant:"
SHAREGPT = [{"from": ("human", "gpt")[at % 2], "value": turn["content"]} for at, turn in enumerate(EARLIER)]
PAIRS = {
    "strings": (ASKED, {"prompt": "Sky?"} | SIDES),
    "turns": (EARLIER, {"prompt": EARLIER, "chosen": BLUE, "rejected": GREEN}),
    "the prompt inside": (EARLIER, {"chosen": EARLIER + BLUE, "rejected": EARLIER + GREEN}),
    "UltraFeedback": (
        ASKED,
        {
            "prompt": "Sky?",
            "chosen": ASKED + BLUE,
            "rejected": ASKED + GREEN,
            "messages": ASKED + BLUE,
            "score_chosen": 9,
        },
    ),
    "messages that end on the chosen": (ASKED, {"messages": ASKED + BLUE} | SIDES),
    "transcripts": (EARLIER, {side: f"{TRANSCRIPT} {text}" for side, text in SIDES.items()}),
    "a transcript for a prompt": (EARLIER, {"prompt": TRANSCRIPT} | SIDES),
    "ShareGPT": (
        EARLIER,
        {"conversations": SHAREGPT} | {k: {"from": "gpt", "value": v} for k, v in SIDES.items()},
    ),
    "Alpaca": (EARLIER, {"instruction": "Sky?", "input": "", "history": [["Hi.", "Hello."]]} | SIDES),
    "OpenAI": (
        ASKED,
        {"input": {"messages": ASKED}, "preferred_output": BLUE, "non_preferred_output": GREEN},
    ),
    "a sheet": (
        ASKED,
        {"Customer wrote": "Sky?", "Good answer": "Blue.", "Bad answer": "Green.", "rating": 3},
    ),
}


def as_context(prompt):
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize("shape", PAIRS)
def test_a_pair_gives_its_chosen_and_then_its_rejected_conversation(shape, suffix, tmp_path):
    prompt, row = PAIRS[shape]
    dataset = load([row], suffix=suffix, learn_from="pairs")
    assert tokens_of(dataset) == tokens_of(load([as_context(prompt) + answer for answer in (BLUE, GREEN)]))
    assert [sample.label for sample in samples_of(dataset)] == [True, False]
    assert preference_kind(write(tmp_path / f"pairs{suffix}", [row]), DataConfig()) == "pairs"


def test_columns_name_a_pair_and_a_system_message_reaches_both_sides():
    row, columns = {"q": "Sky", "a": "Blue.", "b": "Green."}, {"user": "{q}?", "chosen": "a", "rejected": "b"}
    dataset = load([row], learn_from="pairs", columns=columns, system="Be brief.")
    assert tokens_of(dataset) == tokens_of(load([ASKED + BLUE, ASKED + GREEN], system="Be brief."))
    alone = load([{"q": "Sky?", "z": "Not this."} | SIDES], learn_from="pairs", columns={"user": "q"})
    assert tokens_of(alone) == tokens_of(load([ASKED + BLUE, ASKED + GREEN]))


def test_plain_texts_are_compared_from_where_they_differ():
    dataset = load([{"chosen": "Sky is blue", "rejected": "Sky is green"}], learn_from="pairs")
    (blue,), (green,) = learned(dataset)
    assert (blue.strip(), green.strip()) == ("blue</s>", "green</s>")


def test_an_empty_rejected_answer_is_an_answer():
    assert learned(load([{"prompt": "Sky?", "chosen": "Blue.", "rejected": ""}], learn_from="pairs"))[1] == [
        END
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": EARLIER, "completion": GREEN, "label": False},
        {"messages": EARLIER + GREEN, "label": 0, "rating": 2},
        {"instruction": "Sky?", "history": [["Hi.", "Hello."]], "output": "Green.", "kto_tag": "false"},
        {"messages": EARLIER + GREEN, "thumbs": "down"},
    ],
)
def test_a_bad_answer_is_kept_with_its_label(row, tmp_path):
    dataset = load([row, {"prompt": "Sky?"} | SIDES], learn_from="labels")
    assert tokens_of(dataset)[0] == tokens_of(load([as_context(EARLIER) + GREEN]))[0]
    assert [sample.label for sample in samples_of(dataset)] == [False, True, False]
    assert dataset.label_counts == (1, 2)
    assert preference_kind(write(tmp_path / "labels.jsonl", [row]), DataConfig()) == "labels"


def test_a_label_is_part_of_what_a_resume_compares():
    good, bad = (load([{"messages": ASKED + BLUE, "label": label}], learn_from="labels") for label in (1, 0))
    assert good.corpus.digest(good.records) != bad.corpus.digest(bad.records)


def test_equal_answers_are_counted_and_left_out():
    rows = [{"prompt": "Sky?", "chosen": "Blue.", "rejected": other} for other in ("Blue.", "Green.")]
    report = Report(load(rows, learn_from="pairs"), styled("chatml"))
    found = report.as_json(show=1)
    assert (found["dropped"], found["equal_pairs"], [s["record"] for s in found["samples"]]) == (1, 1, [1, 1])
    assert [line.partition(" (")[0] for line in report.warnings()] == [
        "1 record was left out: the two answers are equal"
    ]
    assert ["chosen" in shown for shown in report.samples(1)] == [True, False]


@pytest.mark.parametrize(("too_long", "kept"), [("drop", [0]), ("cut", [0, 1])])
def test_a_pair_is_cut_or_dropped_as_one(too_long, kept):
    long = "x" * 80
    rows = [
        {"prompt": "Sky?"} | SIDES,
        {"prompt": "Sky?", "chosen": "Blue.", "rejected": long},
        {"prompt": "Sky?", "chosen": f"{long}a", "rejected": f"{long}b"},
        {"prompt": long} | SIDES,
    ]
    dataset = load(rows, learn_from="pairs", max_seq_len=50, too_long=too_long)
    assert [sample.record for sample in samples_of(dataset)] == [record for record in kept for _ in SIDES]
    with pytest.raises(DataError, match="3 of 4 conversations would lose targets"):
        load(rows, learn_from="pairs", max_seq_len=50)


@pytest.mark.parametrize(
    ("learn_from", "row", "cause"),
    [
        (
            "pairs",
            {"chosen": ASKED + BLUE, "rejected": turns("Sea?") + GREEN},
            "differ before their last answers",
        ),
        ("pairs", {"prompt": ASKED + GREEN} | SIDES, "prompt ends on an assistant turn"),
        ("pairs", SIDES, "have no prompt"),
        ("pairs", {"prompt": "Sky?", "chosen": "Blue.", "rejected": None}, "rejected is missing"),
        ("pairs", {"prompt": "Sky?", "completion": "Blue.", "label": True}, "set method=kto"),
        (
            "pairs",
            {"prompt": "Sky?", "rationale": "The first is what most people see."} | SIDES,
            "is not used",
        ),
        ("pairs", {"prompt": ASKED, "chosen": [BLUE[0] | {"weight": 2}], "rejected": GREEN}, "has a weight"),
        ("pairs", {"prompt": "Sky?", "chosen": "Blue.", "rejected": "Blue."}, "every pair are equal"),
        ("labels", {"prompt": "Sky?", "completion": "Blue.", "label": "maybe"}, "no column says whether"),
        (
            "labels",
            {"prompt": "Sky?", "completion": "Blue.", "good": True, "safe": False},
            "columns.label=good",
        ),
        ("labels", {"text": "Sky", "label": 1}, "no prompt with an answer"),
    ],
)
def test_what_cannot_be_compared_is_refused_with_its_cause(learn_from, row, cause):
    with pytest.raises(DataError, match=cause):
        load([row], learn_from=learn_from)


@given(
    st.lists(st.tuples(*[st.integers(1, 30)] * 3), min_size=1, max_size=9),
    st.integers(1, 3),
    st.builds(
        Packing,
        group_size=st.just(2),
        max_tokens=st.none() | st.integers(20, 120),
        max_samples=st.none() | st.integers(1, 5),
        alone_above=st.none() | st.just(40),
        min_shared=st.none() | st.sampled_from([1, 16]),
        equal_lengths=st.booleans(),
        min_count=st.integers(0, 3),
    ),
)
def test_a_group_that_fits_stays_in_one_micro_batch(lengths, ranks, packing):
    samples = [
        Sample(ids := np.array([at] * prompt + [20 + side] * n, np.int32), (ids >= 20).astype(np.float32), at)
        for at, (prompt, *answers) in enumerate(lengths)
        for side, n in enumerate(answers)
    ]
    batches = [batch for rank in range(ranks) for batch in pack(samples, packing, rank=rank, ranks=ranks)]
    place = {id(sample): at for at, batch in enumerate(batches) for sample in batch.samples}
    assert sum(len(batch.samples) for batch in batches) == len(place) == len(samples)
    for pair in zip(samples[::2], samples[1::2], strict=True):
        assert not fit_together(pair, packing) or place[id(pair[0])] == place[id(pair[1])]
    for batch in (batch for batch in batches if len(batch.samples) > 1):
        assert len(batch.samples) <= (packing.max_samples or 99)
        assert batch.bounds[batch.documents] <= (packing.max_tokens or 999)


@pytest.mark.parametrize(
    ("row", "reference"),
    [
        ({"prompt": "Sky?", "score": 3, "label": False, "tests": ["assert the sky is blue"]}, None),
        ({"prompt": ASKED, "ground_truth": "Blue by day."}, "Blue by day."),
        ({"question": "Sky?", "answers": ["Blue.", "Azure."]}, None),
        ({"problem": "Sky?", "answer": None}, None),
        ({"question": "Sky?", "answer": 7, "why": "It is a question of the light."}, "7"),
        ({"messages": ASKED + BLUE}, "Blue."),
    ],
)
def test_a_prompt_needs_no_answer_and_keeps_every_column(row, reference, tmp_path):
    prompt = plain_ids(styled("chatml"), ASKED, add_generation_prompt=True)
    assert tokens_of(load([row], learn_from="prompts")) == [(prompt, [0] * len(prompt))]
    (record,) = read_records(write(tmp_path / "prompts.jsonl", [row]), DataConfig(learn_from="prompts"))
    assert (record.columns, record.answer and record.answer.content) == (row, reference)


def test_a_prompt_in_another_column_is_named_and_a_long_one_is_never_cut():
    rows = [{"task": "Sky?", "level": 1}, {"task": "x" * 80, "level": 2}]
    with pytest.raises(DataError, match="Name it in data.columns.user"):
        load(rows, learn_from="prompts")
    dataset = load(rows, learn_from="prompts", columns={"user": "task"}, max_seq_len=50, too_long="cut")
    assert tokens_of(dataset) == tokens_of(load([ASKED], learn_from="prompts"))


@pytest.mark.parametrize("learn_from", ["answers", "prompts"])
def test_a_record_that_asks_nothing_is_bad(learn_from):
    rows = [{"question": " ", "answer": "-"}, turns("Hi.", "Hello.", "", "Still there?")]
    with pytest.raises(DataError, match="line 1: the prompt is empty"):
        load(rows, learn_from=learn_from, system="Be brief.")
    assert load(rows, learn_from=learn_from, on_error="skip").records.tolist() == [1]
    assert load(rows, learn_from=learn_from, reader_version=2).records.tolist() == [0, 1]


@pytest.mark.parametrize("style", STYLES)
def test_a_reward_models_sample_is_the_whole_rendering_up_to_its_padding(style):
    tokenizer = styled(style)
    rows, pad = [{"prompt": EARLIER, "chosen": BLUE, "rejected": GREEN}], tokenizer.eos_token_id
    samples = samples_of(load(rows, tokenizer, learn_from="pairs", scored_before=pad))
    for sample, answer in zip(samples, (BLUE, GREEN), strict=True):
        whole = plain_ids(tokenizer, EARLIER + answer)
        last = max(at for at, token in enumerate(whole) if token != pad)
        assert sample.input_ids.tolist() == [*whole[: last + 1], pad]
        assert np.flatnonzero(sample.weights).tolist() == [last + 1]


@pytest.mark.parametrize(("policy", "kept"), [("drop", 1), ("cut", 2), ("shorten", 2)])
def test_a_reward_models_samples_keep_the_limit(policy, kept):
    rows = [{"prompt": "Sky?", **SIDES}, {"prompt": "Sea?", "chosen": "x y z " * 30, "rejected": "No."}]
    dataset = load(rows, learn_from="pairs", scored_before=0, max_seq_len=60, too_long=policy)
    assert len(dataset.records) == kept
    assert dataset.longest == 60 or policy == "drop"
    assert all(np.flatnonzero(one.weights).tolist() == [len(one) - 1] for one in samples_of(dataset))
