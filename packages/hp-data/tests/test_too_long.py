"""Records over `max_seq_len`, and what the report says of each record's fate."""

import pytest
from loading import learned, load, pairs, plain_ids, tokens_of, turns
from styles import styled

from hp_data import DataError, Report

CHATML = styled("chatml")
LONG = turns("q1", "a1", "q2", "x" * 40)
WHOLE = plain_ids(CHATML, LONG)
LIMIT = len(WHOLE) - 20


def fates(dataset):
    found = Report(dataset, CHATML).as_json()
    return found["records"], found["cut"], found["dropped"]


def test_auto_keeps_whole_answers_and_drops_a_record_that_has_none():
    dataset = load([LONG, turns("q", "x" * 99), *pairs(38)], max_seq_len=LIMIT)
    assert tokens_of(dataset)[0][0] == plain_ids(CHATML, LONG[:2])[:-1]
    assert learned(dataset)[:2] == [["a1<|im_end|>"], ["a0<|im_end|>"]]
    assert fates(dataset) == (40, 1, 1)
    cut, dropped = Report(dataset, CHATML).warnings()
    assert cut.startswith(f"1 record was cut to data.max_seq_len={LIMIT} (")
    assert dropped.startswith("1 record was dropped: over") and dropped.endswith("line 2)")


def test_auto_stops_above_a_twentieth_and_gives_the_length_that_fits():
    rows = [LONG, *pairs(18)]
    with pytest.raises(DataError, match=f"(?s)1 of 19 conversations.*line 1.*max_seq_len={len(WHOLE)} "):
        load(rows, max_seq_len=LIMIT)
    assert fates(load(rows, max_seq_len=len(WHOLE))) == (19, 0, 0)


def test_auto_does_not_stop_for_a_tail_that_holds_no_target():
    assert learned(load([LONG], max_seq_len=len(WHOLE) - 1)) == learned(load([LONG]))


def test_a_cut_answer_gains_no_end_token():
    dataset = load([LONG], max_seq_len=LIMIT, too_long="cut")
    assert tokens_of(dataset)[0][0] == WHOLE[:LIMIT]
    assert learned(dataset) == [["a1<|im_end|>", "x" * 22]]


@pytest.mark.parametrize("long", [LONG, {"text": "x" * 200}], ids=["conversation", "text"])
def test_cut_drop_and_error_do_as_they_say(long):
    rows = [*pairs(1), long]
    assert fates(load(rows, max_seq_len=LIMIT, too_long="cut")) == (2, 1, 0)
    assert fates(load(rows, max_seq_len=LIMIT, too_long="drop")) == (2, 0, 1)
    with pytest.raises(DataError, match=f"line 2: the record has .* over data.max_seq_len={LIMIT}"):
        load(rows, max_seq_len=LIMIT, too_long="error")


@pytest.mark.parametrize("limit", [2, 5, 13, 26, 27])
def test_split_text_learns_every_token_but_the_first_once(limit):
    text = "abcdefghijklmnopqrstuvwxyz"
    dataset = load([{"text": text}], max_seq_len=limit)
    assert "".join(run for runs in learned(dataset) for run in runs) == text[1:] + "</s>"
    assert dataset.longest == limit
    assert fates(dataset) == (1, 0, 0)


@pytest.mark.parametrize("too_long", ["auto", "cut", "drop"])
def test_no_target_left_at_all_names_the_limit(too_long):
    with pytest.raises(DataError, match="no record has a target left within data.max_seq_len=8"):
        load([LONG], max_seq_len=8, too_long=too_long)


@pytest.mark.parametrize(
    ("row", "said"),
    [
        (turns("q"), "has no target"),
        ({"text": " "}, "has no target"),
        (turns("q", "\u200b\n"), "turn 2 .* is blank"),
        (turns("q", "", "q2", "a2"), "turn 2 .* is blank"),
        (turns("q", "<think>Hm.</think> "), "has reasoning and a blank answer"),
    ],
)
def test_a_record_with_nothing_to_learn_is_a_bad_one(row, said):
    with pytest.raises(DataError, match=f"line 3: .*{said}"):
        load([*pairs(1) * 2, row])
    repeats, skipped = sorted(Report(load([*pairs(1) * 2, row], on_error="skip"), CHATML).warnings())
    assert repeats.startswith("1 record repeats an earlier one") and "line 3" in skipped


@pytest.mark.parametrize(
    ("question", "answer", "kept"), [(500, 9, (90, 10)), (9, 500, (46, 54)), (251, 599, (33, 67))]
)
def test_shorten_shares_the_limit_and_keeps_the_answers_opening(question, answer, kept):
    chat = turns("x" * question, "y" * answer)
    whole, prompt = plain_ids(CHATML, chat), plain_ids(CHATML, chat[:1], add_generation_prompt=True)
    dataset = load([chat], max_seq_len=100, too_long="shorten")
    ((ids, weights),), (before, targets) = tokens_of(dataset), kept
    assert weights == [0] * before + [1] * targets and fates(dataset) == (1, 1, 0)
    assert ids[:12] == prompt[:12] and ids[before - 12 :] == whole[len(prompt) - 12 : len(prompt) + targets]


def test_shorten_keeps_earlier_turns_whole_and_a_pairs_prompts_equal():
    dataset = load([turns("q", "a", "x" * 300, "b", "q", "c")], max_seq_len=100, too_long="shorten")
    assert learned(dataset) == [["a<|im_end|>", "b<|im_end|>"]] and dataset.longest == 100
    pair = {"prompt": "x" * 300, "chosen": "yes", "rejected": "n" * 20}
    dataset = load([pair], max_seq_len=100, too_long="shorten", learn_from="pairs")
    (chosen, _), (rejected, _) = tokens_of(dataset)
    assert learned(dataset) == [["yes<|im_end|>"], ["n" * 20 + "<|im_end|>"]] and chosen[:79] == rejected[:79]


def test_the_report_counts_and_shows_what_is_learned():
    dataset = load([turns("q"), turns("q", "a"), LONG], on_error="skip")
    report, (first, second) = Report(dataset, CHATML), tokens_of(dataset)
    found = report.as_json(show=1)
    assert (found["tokens"], found["supervised_tokens"]) == (len(first[0]) + len(second[0]), 2 + 3 + 41)
    assert found["samples"] == [{"record": 1, "input_ids": first[0], "weights": first[1]}]
    assert report.samples(1)[0].endswith("assistant\n[[a<|im_end|>]]\n")
    assert report.samples(1, colour=True)[0].endswith("assistant\n\x1b[32ma<|im_end|>\x1b[0m\n")
    assert [line.split()[:4] for line in report.histogram()[1:]] == [
        ["33", "-", "64", "1"],
        ["65", "-", "128", "1"],
    ]


@pytest.mark.parametrize("answer", ["Mood: {mood}", {"mood": "{mood}"}, {"is": "mood"}])
def test_an_answer_whose_only_cell_is_blank_is_a_bad_record(answer):
    with pytest.raises(DataError, match="line 2: mood is blank"):
        load(
            [{"q": "a", "mood": "glad"}, {"q": "b", "mood": " "}], columns={"user": "q", "assistant": answer}
        )
