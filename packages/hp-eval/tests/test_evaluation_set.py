"""hp-eval without a model. The integration tests ask real ones, on published templates."""

import pytest

from hp_base import InputError
from hp_data import DataConfig, Message, Origin, Record
from hp_eval import EvaluationSet, PromptFormat, Question, WeightedScorer, outcome, read_lines
from hp_sampling import Completion, Scorer
from hp_testkit.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()


def questions(*pairs):
    form = PromptFormat(TOKENIZER, DataConfig())
    turns = ((Message("user", prompt), Message("assistant", answer)) for prompt, answer in pairs)
    return [Question.of(Record(Origin("sums"), "messages", own), form) for own in turns]


def scored(asked, texts, file):
    answers = [
        Completion(t, [], [], "stop", list(q.prompt.token_ids))
        for q, t in zip(asked.questions, texts, strict=True)
    ]
    return asked.score(answers, file, 0o600)


def test_a_prompt_is_the_chat_templates():
    (question,) = questions(("2+2?", "4"))
    expected = TOKENIZER.apply_chat_template(
        [{"role": "user", "content": "2+2?"}], add_generation_prompt=True
    )
    assert (list(question.prompt.token_ids), question.reference) == (expected["input_ids"], "4")


def test_answers_are_scored_written_and_compared_with_the_base(tmp_path):
    asked = EvaluationSet.of(questions(("a", "4"), ("b", "1/2"), ("c", "7")), Scorer(["number_match"]))
    lines = scored(asked, ["It is 4.", "0.5", "8"], tmp_path / "after")
    base = scored(asked, ["", "3/2", "7"], tmp_path / "before")
    assert [line["scores"]["number_match"] for line in lines] == [1, 1, 0]
    assert read_lines(tmp_path / "after") == lines
    found = outcome(lines, base, {"number_match": 1}, True, 0)
    assert (found["fixed"], found["broken"]) == (2, 1)


def test_a_function_that_fails_loses_no_answer(tmp_path):
    def broken(completions, **_):
        raise ValueError("no")

    with pytest.raises(InputError, match="The answers are kept"):
        scored(EvaluationSet.of(questions(("a", "4")), Scorer([broken])), ["5"], tmp_path / "answers")
    assert [line["answer"] for line in read_lines(tmp_path / "answers")] == ["5"]


def test_a_weighted_sum_leaves_out_what_was_not_scored():
    own = WeightedScorer("reward", Scorer(["chrf", "exact_match"]), {"chrf": 2, "exact_match": -1}, False, [])
    answers = [
        {"chrf": 0.25, "exact_match": 1},
        {"chrf": None, "exact_match": 1},
        {"chrf": None, "exact_match": None},
    ]
    assert own.metrics(answers) == {"reward": [-0.5, -1], "reward/chrf": [0.25], "reward/exact_match": [1, 1]}
    assert own.metric_signs == {"reward": 1, "reward/chrf": 1, "reward/exact_match": -1}
