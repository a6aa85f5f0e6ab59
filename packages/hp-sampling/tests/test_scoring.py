import asyncio

import numpy as np
import pytest
import torch

from hp_sampling import (
    BUILT_IN,
    Scorer,
    ScoringError,
    find_tool_calls,
    mean_with_interval,
    number_match,
    suitable_metrics,
)

CALL = '<tool_call>\n{"name": "f", "arguments": {"x": 1, "y": "a"}}\n</tool_call>'
OTHER_CALL = '<tool_call>{"name": "g", "arguments": {}}</tool_call>'


@pytest.mark.parametrize(
    ("name", "answer", "reference", "score"),
    [
        ("exact_match", " yes\n", "yes", 1),
        ("exact_match", "Yes", "yes", 0),
        ("exact_match", "<think>no</think>\n\nyes", "yes", 1),
        ("exact_match", "yes", None, None),
        ("json_valid", " [1] ", None, 1),
        ("json_valid", "```json\n{}\n```", None, 0),
        ("json_valid", '{"a": NaN}', None, 0),
        ("json_valid", "[" * 5000, None, 0),
        ("json_match", '{"b": [1.0], "a": null}', '{"a":null,"b":[1]}', 1),
        ("json_match", '{"a": true}', '{"a": 1}', 0),
        ("json_match", "[1, 2]", "[2, 1]", 0),
        ("json_match", "no", "no", None),
        ("json_fields", '{"a": 1, "b": 0, "c": 3}', '{"a": 1, "b": 2, "c": 3, "d": null}', 0.5),
        ("json_fields", "{", '{"a": 1}', 0),
        ("json_fields", "[1]", '{"a": 1}', 0),
        ("number_match", "5 boxes cost $1,200.00.", "3 * 400\n#### 1200", 1),
        ("number_match", "pages 3-4", "4", 0),
        ("number_match", "It is -4", "4", 0),
        ("number_match", "-$4", "-4", 1),
        ("number_match", "1,2,3", "3", 0),
        ("number_match", "about .5", "0.50", 1),
        ("number_match", "so...5", "5", 1),
        ("number_match", "none", "0", 0),
        ("number_match", "1", "one", None),
        ("tool_call_match", OTHER_CALL + CALL, CALL + OTHER_CALL, 1),
        ("tool_call_match", CALL + CALL, CALL, 0),
        ("tool_call_match", CALL.replace("1", "2"), CALL, 0),
        ("tool_call_match", CALL, "Hello", 0),
        ("tool_call_match", "Hi", "Hello", 1),
        # These are sacrebleu's sentence scores.
        ("chrf", "The cat sat on a mat.", "A cat is sitting on the mat.", 0.199056),
        ("chrf", "ab", "abc", 0.636364),
        ("chrf", "", "abc", 0),
    ],
)
def test_a_built_in_function_gives_its_score(name, answer, reference, score):
    completions = [answer, [{"role": "assistant", "content": answer}]]
    found = BUILT_IN[name](prompts=["", ""], completions=completions, references=[reference] * 2)
    assert found == [score if score is None else pytest.approx(score, abs=1e-5)] * 2


@pytest.mark.parametrize(
    "text",
    [
        CALL,
        '<|python_tag|>{"name": "f", "parameters": {"y": "a", "x": 1}}',
        '[TOOL_CALLS] [{"name": "f", "arguments": {"x": 1, "y": "a"}, "id": "abc"}]',
        '[TOOL_CALLS]f[ARGS]{"x": 1, "y": "a"}',
        '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x":1,"y":"a"}',
        "<function=f>\n<parameter=x>\n1\n</parameter>\n<parameter=y>\na\n</parameter>\n</function>",
        '{"type": "function", "function": {"name": "f", "arguments": "{\\"x\\": 1, \\"y\\": \\"a\\"}"}}',
    ],
)
def test_calls_are_found_in_each_form(text):
    assert find_tool_calls("I {will} look. " + text) == [("f", {"x": 1, "y": "a"})]


@pytest.mark.parametrize(
    ("references", "kind"),
    [
        (['{"name": "Ada"}', "[1]"], "JSON"),
        ([CALL, "Hello"], "tool calls"),
        (["42", "Add both.\n#### 1,200", "The answer is 7."], "numbers"),
        (["positive", "very negative", "3 stars"], "short labels"),
        (["We have opened every morning since the spring of 1999."], "prose"),
    ],
)
def test_metrics_are_chosen_by_the_references(references, kind):
    assert suitable_metrics(references)[0] == kind


def test_intervals_are_wilsons_or_near_the_normal_ones():
    assert mean_with_interval([0.0] * 10) == pytest.approx((0, 0, 0.2775), abs=1e-4)
    assert mean_with_interval([1.0] * 81 + [0.0] * 182) == pytest.approx((0.308, 0.2553, 0.3662), abs=1e-4)
    scores = np.random.default_rng(1).normal(5, 2, 400)
    half = 1.96 * scores.std() / 20
    assert mean_with_interval(scores.tolist()) == pytest.approx(
        scores.mean() + np.array([0, -half, half]), abs=0.02
    )


def test_functions_load_by_name_and_async_ones_run_together(tmp_path, monkeypatch):
    (tmp_path / "beside.py").write_text("def two(completions, **_): return [2] * len(completions)")
    (tmp_path / "mine.py").write_text(
        "import asyncio, beside\nmet = asyncio.Barrier(2)\n"
        "async def first(level, **_):\n await asyncio.wait_for(met.wait(), 5); return level\n"
        "async def second(**_):\n await asyncio.wait_for(met.wait(), 5); return [None, True]\n"
    )
    monkeypatch.chdir(tmp_path)
    scorer = Scorer(["mine.py:first", f"{tmp_path}/mine.py:second", "beside:two", lambda **_: torch.ones(2)])

    async def as_in_a_notebook():
        return scorer({"completions": ["a", "b"], "level": [3, 4]})

    expected = {"first": [3, 4], "second": [None, 1], "two": [2, 2], "<lambda>": [1, 1]}
    assert asyncio.run(as_in_a_notebook()) == asyncio.run(as_in_a_notebook()) == expected


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda completions, **_: [1 / len(c) for c in completions], "raised ZeroDivisionError on line 2"),
        (lambda **_: [1.0], "1 scores for the 3 completions from line 1 to line 3"),
        (lambda **_: [1, 1, float("nan")], "NaN for line 3"),
        (lambda **_: [1, "1", 1], "'1' for line 2"),
        (lambda **_: 0.5, "a float"),
    ],
)
def test_a_faulty_function_is_named_with_the_record(function, said):
    with pytest.raises(ScoringError, match=f"<lambda> .*{said}"):
        Scorer([function])({"completions": ["a", "", "c"]}, ["line 1", "line 2", "line 3"])


@pytest.mark.parametrize(
    ("names", "said"),
    [
        (["exact"], "Did you mean exact_match"),
        (["missing.py:f"], "FileNotFoundError"),
        (["math:pi"], "cannot be called"),
        (["chrf", "hp_sampling:chrf"], "two scoring functions"),
        ([lambda completions: []], r"\*\*kwargs"),
    ],
)
def test_a_function_that_cannot_serve_is_refused(names, said):
    with pytest.raises(ScoringError, match=said):
        Scorer(names).check_arguments(["completions", "references"])


@pytest.mark.parametrize(
    ("references", "first"),
    [
        ([f"The mood of this short review is {mood}." for mood in ("good", "bad")] * 3, "accuracy"),
        (
            [f"She has {n} pens and buys 2, so she has {n} + 2 = {n + 2} pens." for n in range(6)],
            "number_match",
        ),
        (["We open at nine on all the days of the week.", "Returns are free for thirty days."] * 3, "chrf"),
    ],
)
def test_sentences_that_differ_only_in_their_result_are_right_or_wrong(references, first):
    assert suitable_metrics(references)[1][0] == first


def test_a_number_inside_a_call_is_no_answer():
    call = {"id": "call00003", "type": "function", "function": {"name": "add", "arguments": {"a": 3}}}
    turns = [[{"role": "assistant", "content": text, "tool_calls": [call]}] for text in ("", "It is 3.")]
    assert number_match(turns, ["3", "3"]) == [0, 1]
