"""What rewards and scores compare with, prefills, and files of questions alone."""

import json

import pytest
from hints import contents, first_record, followed
from loading import calling, turns, write

from hp_data import DataConfig, DataError, read_records

ASKED, WORKED = "Half of 14?", "Half of 14 is 7, since 2 x 7 = 14."
SUFFIXES = [".jsonl", ".csv", ".parquet"]


def rewarded(row, folder, suffix=".jsonl", **settings):
    record = first_record(row, folder, suffix, learn_from="prompts", **settings)
    return contents(record), record.prefill


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "row",
    [
        {"problem": ASKED, "solution": WORKED, "answer": 7},
        {"Question": ASKED, "Answer": WORKED, "Final Answer": "7"},
        {"instruction": ASKED, "output": WORKED, "answer": "7"},
        {"prompt": turns(ASKED), "completion": WORKED, "groundTruth": "7"},
        {"problem": ASKED, "generated_solution": WORKED, "expected_answer": "7"},
        {"query": ASKED, "response": WORKED, "solution": "7"},
        {"messages": turns(ASKED), "response": WORKED, "gold_answer": "7"},
        {"messages": turns(ASKED, WORKED), "answer": "7"},
        {"messages": turns(ASKED, r"So \boxed{8}"), "answer": "7"},
        {"problem": ASKED, "messages": turns(ASKED, "It must be seven."), "solution": WORKED, "answer": "7"},
        {"prompt": turns(ASKED), "reward_model": {"style": "rule", "ground_truth": "7"}},
    ],
)
def test_the_reference_is_the_final_answer_and_not_the_worked_one(row, suffix, tmp_path):
    assert rewarded(row, tmp_path, suffix) == ([ASKED, "7"], "")


def test_fine_tuning_and_older_runs_keep_the_worked_solution(tmp_path):
    row = {"problem": ASKED, "solution": WORKED, "answer": "7"}
    assert contents(first_record(row, tmp_path)) == [ASKED, WORKED]
    assert rewarded(row, tmp_path, reader_version=2) == ([ASKED, WORKED], "")
    assert rewarded(row, tmp_path, columns={"assistant": "solution"}) == ([ASKED, WORKED], "")


@pytest.mark.parametrize(
    ("row", "references"),
    [
        ({"problem": ASKED, "solution": WORKED, "target": "7"}, ["7", WORKED]),
        ({"question": ASKED, "answer": WORKED, "gold": "7"}, ["7", WORKED]),
        ({"question": ASKED, "short_answer": "7", "reference_answer": WORKED}, ["7", WORKED]),
    ],
)
def test_two_candidates_are_refused_with_the_keys_that_choose(row, references, tmp_path):
    records = followed(row, tmp_path, cause="may be the reference", learn_from="prompts")
    assert [contents(record) for record in records] == [[ASKED, text] for text in references]


@pytest.mark.parametrize("beside", [{"reference": "Euclid, book 7"}, {"label": 1}, {"target": "fr"}])
def test_a_citation_or_a_flag_is_no_reference(beside, tmp_path):
    for row in ({"question": ASKED, "response": WORKED}, {"messages": turns(ASKED, WORKED)}):
        assert rewarded(row | beside, tmp_path) == ([ASKED, WORKED], "")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("start", ["Step 7: ", "<think>\n", "Let me see.", "The answer is", "```python\n"])
@pytest.mark.parametrize(
    ("column", "reference", "columns"),
    [
        ("prompt", "answer", {}),
        ("prompt", "ground_truth", {}),
        ("messages", "solution", {}),
        ("messages", "target", {}),
        ("chat", "y", {"user": "chat", "assistant": "y"}),
        ("chat", "y", {"messages": "chat", "assistant": "y"}),
    ],
)
def test_a_begun_answer_is_a_prefill(column, reference, columns, start, suffix, tmp_path):
    row = {column: turns(ASKED, start), reference: "7"}
    assert rewarded(row, tmp_path, suffix, columns=columns) == ([ASKED, "7"], start)


def test_a_prompt_column_needs_no_reference_for_a_prefill(tmp_path):
    assert rewarded({"prompt": turns(ASKED, "Well.")}, tmp_path) == ([ASKED], "Well.")
    assert rewarded({"messages": turns(ASKED, "Well:")}, tmp_path) == ([ASKED, "Well:"], "")
    with pytest.raises(DataError, match="cannot continue"):
        rewarded({"prompt": [*turns(ASKED), calling({})], "answer": "7"}, tmp_path)


def test_a_turn_that_may_be_a_prefill_or_an_answer_is_refused_with_a_key_for_each(tmp_path):
    row = {"messages": turns(ASKED, "Seven."), "solution": "7"}
    records = followed(row, tmp_path, cause="may be the reference too", learn_from="prompts")
    assert [(contents(record)[1:], record.prefill) for record in records] == [
        (["7"], "Seven."),
        (["7"], ""),
        (["Seven."], ""),
    ]


@pytest.mark.parametrize("learn_from", ["answers", "pairs", "labels", "prompts"])
@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("q.csv", "question\nWhy?\nHow?\n", {}),
        ("q.csv", "id;Prompt;answer\n1;Why?;\n2;How?; \n", {}),
        ("q.tsv", "User Questions\tquestion_id\nWhy?\t1\nHow?\t2\n", {}),
        ("q.csv", "Frage\nWhy?\nHow?\n", {"user": "Frage"}),
        ("q.csv", "Frage\nWhy?\nHow?\n", {"user": "Frage", "assistant": "Antwort"}),
        ("q.json", '["Why?", "How?"]', {}),
        ("q.json", '{"questions": ["Why?", "How?"]}', {}),
        ("q.jsonl", '{"instruction": "Why?", "input": ""}\n{"problem": "How?", "level": 2}\n', {}),
        ("q.jsonl", "\n".join(json.dumps({"prompt": turns(text)}) for text in ("Why?", "How?")), {}),
    ],
)
def test_questions_alone_can_be_answered(name, text, columns, learn_from, tmp_path):
    (tmp_path / name).write_text(text)
    records = read_records(
        str(tmp_path / name), DataConfig(columns=columns, learn_from=learn_from), to_learn=False
    )
    assert list(map(contents, records)) == [["Why?"], ["How?"]]


def test_questions_alone_cannot_be_learned_and_an_unreadable_answer_is_no_question(tmp_path):
    with pytest.raises(DataError, match="question and no answer"):
        first_record({"question": "Why?"}, tmp_path)
    with pytest.raises(DataError, match="several answers"):
        first_record({"question": "Why?", "answers": ["So.", "Thus."]}, tmp_path, to_learn=False)


def test_a_first_question_is_not_taken_for_a_header(tmp_path):
    (file := tmp_path / "q.csv").write_text("Any questions?\nWhy?\n")
    with pytest.raises(DataError, match="no known shape"):
        list(read_records(str(file), to_learn=False))


def test_a_list_of_patterns_takes_the_first_that_is_filled(tmp_path):
    rows = [{"task": "Add", "given": given, "out": "3"} for given in ("1 2", "")]
    config = DataConfig(columns={"user": ["{task}: {given}", "{task}."], "assistant": "out"})
    records = read_records(write(tmp_path / "d.csv", rows), config)
    assert [contents(record)[0] for record in records] == ["Add: 1 2", "Add."]


def test_reasoning_is_stripped_from_both_sides_on_request(tmp_path):
    rejected = [{"role": "assistant", "content": "8", "reasoning_content": "Hm."}]
    row = {"prompt": ASKED, "chosen": "<think>\nHm.</think>\n7", "rejected": rejected}
    record = first_record(row, tmp_path, learn_from="pairs", strip_reasoning=True)
    assert [(one.answer.content, one.answer.reasoning) for one in (record, record.rejected)] == [
        ("7", ""),
        ("8", ""),
    ]
