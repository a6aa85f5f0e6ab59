"""Pairs in unusual shapes, the choice of method, and advice that must train the right thing."""

import pytest
from hints import contents, first_record, followed
from loading import calling, turns, write

from hp_data import DataConfig, DataError, preference_kind, read_records

EARLIER = ["Hi.", "Hello.", "Sky?"]
GOOD, BAD = turns(*EARLIER, "Blue."), turns(*EARLIER, "Green.")
SUFFIXES = [".jsonl", ".csv", ".parquet"]


def sides(record):
    return contents(record), contents(record.rejected)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "row",
    [
        {"messages": GOOD, "rejected_response": "Green."},
        {"messages": GOOD, "rejected_response": BAD[-1:]},
        {"messages": GOOD, "rejected_messages": BAD},
        {"query": "Sky?", "history": [EARLIER[:2]], "response": "Blue.", "rejected_response": "Green."},
        {"chosen": GOOD, "rejected": "Green."},
        {"chosen": {"messages": GOOD}, "rejected": {"messages": BAD}},
        {"chosen": {"id": 1, "Conversation": GOOD}, "rejected": {"id": 2, "Conversation": BAD}},
    ],
)
def test_a_pair_gives_two_conversations_of_which_only_the_last_answers_count(row, suffix, tmp_path):
    record = first_record(row, tmp_path, suffix, learn_from="pairs")
    assert sides(record) == ([*EARLIER, "Blue."], [*EARLIER, "Green."])
    assert [[turn.weight for turn in one.messages[1::2]] for one in (record, record.rejected)] == [[0, 1]] * 2
    assert preference_kind(str(tmp_path / f"d{suffix}"), DataConfig()) == "pairs"


def test_a_rejected_response_stands_for_all_that_follows_the_last_question(tmp_path):
    chosen = [
        *turns("Rain?"),
        calling({}),
        {"role": "tool", "content": "dry"},
        {"role": "assistant", "content": "No."},
    ]
    record = first_record({"messages": chosen, "rejected_response": "Yes."}, tmp_path, learn_from="pairs")
    assert sides(record) == (["Rain?", "", "dry", "No."], ["Rain?", "Yes."])


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", ["rejected", "Bad answer"])
def test_several_rejected_answers_are_refused_with_advice_that_works(name, suffix, tmp_path):
    row = {"prompt": "Sky?", "chosen": "Blue", name: ["Red", "Green"]}
    records = followed(row, tmp_path, suffix, cause="may hold several answers", learn_from="pairs")
    assert [one.rejected.answer.content for one in records] == ["Red", '["Red", "Green"]']
    old = first_record(row, tmp_path, suffix, learn_from="pairs", reader_version=2)
    assert old.rejected.answer.content == '["Red", "Green"]'


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"chosen": ["It is blue.", "Azure."], "rejected": ["Red.", "Green."]}, "chosen is a list"),
        ({"chosen": "Blue.", "rejected": [BAD, BAD]}, "rejected is a list"),
        ({"chosen": "Blue.", "rejected": BAD[1::2]}, "rejected holds 2 answers"),
        ({"chosen": {"text": "Blue."}, "rejected": {"text": "Red."}}, "structure that hp does not know"),
        ({"chosen": {"system": "Be brief.", "messages": GOOD}, "rejected": BAD}, "system of its own"),
        ({"response": "Blue.", "rejected_response": "Red.", "rejected_images": ["a.png"]}, "another prompt"),
    ],
)
def test_a_side_that_is_not_one_answer_is_refused(row, cause, tmp_path):
    with pytest.raises(DataError, match=cause):
        first_record({"prompt": "Sky?"} | row, tmp_path, learn_from="pairs")


@pytest.mark.parametrize(
    "texts", [('["red", "blue"]', '["red"]'), ('["red"]', "It is red."), ('{"hue": 1}', '["red"]')]
)
def test_answers_in_json_stay_answers(texts, tmp_path):
    record = first_record(
        {"prompt": "Hues?", "chosen": texts[0], "rejected": texts[1]}, tmp_path, learn_from="pairs"
    )
    assert (record.answer.content, record.rejected.answer.content) == texts


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prompt,chosen,rejected\n", "holds no records"),
        ("prompt,chosen,rejected\n,Blue.,Red.\n", "line 2: prompt is empty"),
        ("question;good answer;bad answer\n ;Blue.;Red.\n", "line 2: the prompt is empty"),
        ("prompt,chosen,rejected\nSky?,Blue.,Red.,Green.\n", "line 2: the row has 4 cells"),
        ("prompt,chosen,rejected\nSky?,Blue.\n", "line 2: rejected is missing"),
        ('{"prompt": "Sky?", "chosen": "Blue.", "rejected": "Red."\n', "line 1: the line is not valid JSON"),
        ('{"messages": [{"role": "x", "content": ""}], "label": true}\n', "line 1: .*unknown role"),
    ],
)
def test_the_choice_of_method_leads_to_the_records_own_fault(text, cause, tmp_path):
    (file := tmp_path / "d.csv").write_text(text)
    with pytest.raises(DataError, match=cause):
        list(read_records(str(file), DataConfig(learn_from=preference_kind(str(file), DataConfig()))))


@pytest.mark.parametrize(
    "row", [{"messages": GOOD}, {"a": "x", "b": "y", "c": "z"}, {"messages": GOOD, "rejected": 0}]
)
def test_other_data_has_no_pairs(row, tmp_path):
    assert preference_kind(write(tmp_path / "d.jsonl", [row]), DataConfig()) != "pairs"


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "answer",
    [
        {"ground_truth": GOOD[-1]},
        {"ideal": "Blue."},
        {"output_turns": GOOD[-1:]},
        {"best_reply": "Blue.", "x": "y"},
    ],
)
def test_the_advice_for_turns_that_end_on_a_question_maps_their_answer(answer, suffix, tmp_path):
    (record,) = followed({"dialog": GOOD[:-1], "id": 3} | answer, tmp_path, suffix, cause="no known shape")
    assert contents(record) == [*EARLIER, "Blue."]


def test_mapping_the_turns_alone_does_not_lose_their_answer(tmp_path):
    with pytest.raises(DataError, match="also set data.columns.assistant=truth"):
        first_record({"dialog": GOOD[:-1], "truth": "Blue."}, tmp_path, columns={"messages": "dialog"})
