"""Whatever a record says is learned, named as left out, or stops the run."""

import json
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from loading import learned, load, samples_of, turns
from styles import styled, tokenizer_with

from hp_data import DataConfig, DataError, RecordEncoder, Report

QWEN = styled("qwen3")
CALL, ARGUMENTS = {"name": "@", "arguments": {"x": "@"}}, '{"x": "@"}'
SCHEMA = {"type": "object", "description": "@"}


def text(kind="text"):
    return {"type": kind, "text": "@"}


def user(content="@"):
    return {"role": "user", "content": content}


def answer(content="@", **more):
    return {"role": "assistant", "content": content, **more}


def gemini(role, *parts):
    return {"role": role, "parts": list(parts)}


# Each @ is a text field.
SHAPES = {
    "OpenAI": {
        "messages": [
            *({"role": "system", "content": "@"}, user([text(), text()])),
            answer(None, reasoning_content="@", tool_calls=[{"type": "function", "function": CALL}]),
            *({"role": "tool", "content": "@"}, answer()),
        ],
        "tools": [{"type": "function", "function": {"name": "@", "parameters": SCHEMA}}],
    },
    "OpenAI's log": {
        "request": {"model": "m", "messages": [user()]},
        "response": {"choices": [{"index": 0, "message": answer(), "finish_reason": "stop"}]},
    },
    "Responses": {
        "instructions": "@",
        "input": [
            user([text("input_text")]),
            {"type": "function_call", "call_id": "c", "name": "@", "arguments": ARGUMENTS},
            {"type": "function_call_output", "call_id": "c", "output": "@"},
        ],
        "output": [
            {"type": "reasoning", "summary": [text("summary_text")]},
            {"type": "message", **answer([text("output_text")])},
        ],
    },
    "Anthropic": {
        "system": [text(), text()],
        "tools": [{"name": "@", "input_schema": SCHEMA}],
        "messages": [
            user(),
            answer(
                [
                    {"type": "thinking", "thinking": "@"},
                    {"type": "tool_use", "name": "@", "input": {"x": "@"}},
                ]
            ),
            user([{"type": "tool_result", "content": [text()]}, text()]),
            answer([text()]),
        ],
    },
    "Gemini": {
        "system_instruction": {"parts": [{"text": "@"}]},
        "tools": [{"functionDeclarations": [{"name": "@", "parameters": SCHEMA}]}],
        "contents": [
            gemini("user", {"text": "@"}),
            gemini(
                "model", {"text": "@", "thought": True}, {"functionCall": {"name": "@", "args": {"x": "@"}}}
            ),
            gemini("user", {"functionResponse": {"name": "f", "response": {"y": "@"}}}),
            gemini("model", {"text": "@"}),
        ],
    },
    "Bedrock": {
        "system": [{"text": "@"}],
        "toolConfig": {"tools": [{"toolSpec": {"name": "@", "inputSchema": {"json": SCHEMA}}}]},
        "messages": [
            user([{"text": "@"}]),
            answer(
                [
                    {"reasoningContent": {"reasoningText": {"text": "@"}}},
                    {"toolUse": {"name": "@", "input": {}}},
                ]
            ),
            user([{"toolResult": {"content": [{"json": {"y": "@"}}]}}]),
            answer([{"text": "@"}]),
        ],
    },
    "ShareGPT": {
        "system": "@",
        "conversations": [{"from": "human", "value": "@"}, {"from": "gpt", "value": "@"}],
    },
    "Firefly": {"conversation": [{"human": "@", "assistant": "@"}, {"input": "@", "output": "@"}]},
    "Alpaca": {"instruction": "@", "input": "@", "context": "@", "output": "@", "history": [["@", "@"]]},
    "TRL": {"prompt": [user()], "completion": [answer()]},
    "a quiz": {"passage": "@", "question": "@", "options": ["@", "@"], "rationale": "@", "answer": "@"},
    "turns and a reply": {"messages": [user()], "completion": "@"},
    "text": {"text": "@"},
}
NAMES = st.sampled_from(
    """
    uid source title notes hint context input body options choices system instruction question prompt answer
    output response solution reasoning thinking explanation text content label chosen rejected score history
    name Metadata value refusal summary parts
    """.split()  # noqa: SIM905
)
VALUES = st.sampled_from(["@", "@ is what this field says", ["@", "@"], {"inner": "@"}])


def marked(value, markers, names=()):
    """Replace each @ with a marker, which is noted with the names of the fields around it."""
    if isinstance(value, dict):
        return {key: marked(item, markers, (*names, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [marked(item, markers, names) for item in value]
    if isinstance(value, str) and "@" in value:
        markers[marker := next(m for n in count() if (m := f"mk{n}z") not in markers)] = names
        return value.replace("@", marker)
    return value


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(item)


def shown(dataset):
    return "".join(QWEN.decode(sample.input_ids) for sample in samples_of(dataset))


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_field_of_a_known_shape_is_in_the_sample_and_none_as_its_json(shape, suffix):
    text = shown(load([marked(SHAPES[shape], markers := {})], QWEN, suffix))
    assert [names for marker, names in markers.items() if marker not in text] == []
    assert not any(f'"{key}"' in text for key in ("text", "role", "parts", "toolUse", "content"))


@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=25)
@given(data=st.data())
def test_each_marker_is_in_the_sample_or_its_field_is_named(shape, data):
    row = json.loads(json.dumps(SHAPES[shape]))
    for _ in range(data.draw(st.integers(1, 3))):
        holder = data.draw(st.just(row) | st.sampled_from(list(objects_in(row))))
        holder.setdefault(data.draw(NAMES), json.loads(json.dumps(data.draw(VALUES))))
    try:
        dataset = load([marked(row, markers := {})], QWEN)
    except DataError as error:
        assert "line 1" in str(error) and len(str(error).splitlines()) < 8
        return
    text, ignored = shown(dataset), Report(dataset, QWEN).as_json()["ignored_columns"]
    named = {name.rpartition(".")[2] for name in ignored}
    assert {
        marker: names for marker, names in markers.items() if marker not in text and not named & {*names}
    } == {}


def test_bookkeeping_and_repeats_get_a_note_and_no_more():
    row = {"instruction": "Name a tree.", "output": "An oak is one."}
    more = {"text": "### Task\nName a tree.\n### Reply\nAn oak is one.", "category": "open_qa", "row_id": 4}
    more |= {"created_at": "2024-01-02", "source": "a wiki", "original_response": row["output"]}
    dataset = load([row | more])
    assert learned(dataset) == learned(load([row]))
    assert Report(dataset, QWEN).as_json()["ignored_columns"] == sorted(more)


@pytest.mark.parametrize(
    "flag",
    [
        {"train": False},
        {"Loss": 0},
        {"masked": True},
        {"loss_mask": "false"},
        {"weight": 0},
        {"label": "bad"},
    ],
    ids=str,
)
def test_a_flagged_turn_is_context(flag):
    chat = turns("q1", "a1", "q2", "a2")
    chat[1] |= flag
    assert learned(load([chat])) == [["a2<|im_end|>"]]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "response": {"kind": "reply", "message": {"body": "a"}}},
        {"messages": [user("q"), answer([{"blob": {"x": "a"}}])]},
        {"messages": [user("q"), answer({"content_type": "text", "parts": ["a"]})]},
        {"question": "q", "answers": ["a", "b"]},
        {"text": [{"span": "a"}]},
        {"conversation_id": 1, "speaker": "Ann", "text": "Hello"},
    ],
)
def test_an_unknown_structure_is_not_learned_as_json(row):
    with pytest.raises(DataError, match="line 1"):
        load([row])


def test_a_column_of_reasoning_is_learned_where_the_template_has_no_place_for_it():
    dataset = load([{"Question": "q", "Complex_CoT": "r", "Response": "a"}])
    assert learned(dataset) == [["<think>\nr\n</think>\n\na<|im_end|>"]]
    assert "<think> tags" in Report(dataset, QWEN).warnings()[0]


def test_a_result_in_its_tags_is_not_nested_in_the_templates():
    tokenizer = tokenizer_with("")
    tokenizer.chat_template = QWEN.chat_template.replace(
        "{% else %}{{ m.content }}", "{% else %}{{ '<tool_response>' if m.role == 'tool' }}{{ m.content }}"
    )
    result = {"role": "tool", "content": "<tool_response>\nwet\n</tool_response>"}
    assert shown(load([[*turns("q", "a"), result, answer("b")]], tokenizer)).count("<tool_response>") == 1


def test_records_in_memory_are_judged_as_a_files_are():
    rows = [
        {"prompt": "q", "completion": "bad", "label": False},
        {"prompt": "q", "completion": "a", "label": True},
    ]
    with pytest.raises(DataError, match=r"records\[0\]: this is labelled data"):
        RecordEncoder(QWEN, DataConfig(on_error="skip")).encode(rows)
    with pytest.warns(UserWarning, match="1 record was left out for being labelled bad"):
        encoded = RecordEncoder(QWEN, DataConfig(columns={"label": "label"}, train_on="all")).encode(rows)
    assert [sample.record for sample in encoded.samples] == [1]


def test_control_characters_are_shown_escaped():
    dataset = load([{"prompt": "\x1b]0;x\x07", "completion": "\x9b2J\r", "id\x1b[1m": 1}])
    report = Report(dataset, styled("chatml"))
    assert "".join([*report.summary(), *report.samples(1)]).replace("\n", "").isprintable()
    with pytest.raises(DataError, match=r"a\\x08") as error:
        load([{f"a\b{number}": "b" for number in range(300)}])
    assert len(str(error.value)) < 500
