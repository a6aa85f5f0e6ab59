"""Every way to write a conversation gives the same tokens."""

import json

import pytest
from hypothesis import given, settings
from loading import TOOL, calling, chats, learned, load, plain_ids, said, tokens_of, tool_chat, turns, write
from styles import styled

from hp_data import DataError, Report, read_records

FORMATS = [".jsonl", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather"]
SHAREGPT = {"system": "system", "user": "human", "assistant": "gpt"}


def in_parts(chat):
    def halves(text):
        return [{"type": "text", "text": half} for half in (text[:2], text[2:])]

    return {"messages": [turn | {"content": halves(turn["content"])} for turn in chat]}


def alpaca(chat):
    texts = [turn["content"] for turn in chat]
    system = texts.pop(0) if len(texts) % 2 else None
    first, _, rest = texts[-2].partition("\n")
    instruction, extra = (first, rest) if first and rest else (texts[-2], "")
    history = [texts[at : at + 2] for at in range(0, len(texts) - 2, 2)]
    return {
        "system": system,
        "instruction": instruction,
        "input": extra,
        "output": texts[-1],
        "history": history,
    }


def pair(user, answer):
    def shape(chat):
        system = chat[0]["content"] if len(chat) == 3 else None
        return {user: chat[-2]["content"], answer: chat[-1]["content"], "system": system}

    return shape


# How to write a conversation, and how many exchanges that holds.
SHAPES = {
    "messages": (lambda chat: {"messages": chat}, 3),
    "parts": (in_parts, 3),
    "string": (lambda chat: {"Messages": json.dumps([t | {"role": t["role"].upper()} for t in chat])}, 3),
    "sharegpt": (
        lambda c: {"conversations": [{"from": SHAREGPT[t["role"]], "value": t["content"]} for t in c]},
        3,
    ),
    "alpaca": (alpaca, 3),
    "completion": (pair("prompt", "completion"), 1),
    "answer": (pair("Question", "ANSWER"), 1),
    "turn lists": (lambda chat: {"prompt": chat[:-1], "completion": chat[-1:]}, 1),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_in_each_format_gives_the_templates_tokens(shape):
    written, most = SHAPES[shape]

    @settings(max_examples=8)
    @given(chats(most=most), chats(most=most))
    def check(first, second):
        both = (first, second)
        for suffix in FORMATS:
            dataset = load(list(map(written, both)), suffix=suffix)
            assert [ids for ids, _ in tokens_of(dataset)] == [
                plain_ids(styled("chatml"), chat) for chat in both
            ]
            assert learned(dataset) == [
                [turn["content"] + "<|im_end|>" for turn in chat if turn["role"] == "assistant"]
                for chat in both
            ]

    check()


CALL = json.dumps({"name": "weather", "arguments": {"city": "Köln"}})
ASKED, _, RESULT, ANSWER = tool_chat()
CALLS = {
    "arguments as a string": calling('{"city": "K\\u00f6ln"}') | {"content": None},
    "function_call": {"role": "assistant", "tool_calls": [], "function_call": json.loads(CALL)},
    "args": {"role": "assistant", "tool_calls": [{"name": "weather", "args": {"city": "Köln"}}]},
    "a turn of its own": {"from": "function_call", "value": CALL},
    "a typed part": {"role": "assistant", "content": [{"type": "tool_call", "value": CALL}]},
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_each_way_to_write_a_call_gives_the_same_tokens(call):
    row = {
        "messages": [ASKED, call, RESULT | {"role": "observation"}, ANSWER],
        "tools": json.dumps([TOOL["function"]]),
    }
    assert tokens_of(load([row], styled("qwen3")))[0][0] == plain_ids(
        styled("qwen3"), tool_chat(), tools=[TOOL]
    )


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_call_gains_no_keys_from_its_neighbours(suffix):
    some = [[ASKED, calling({"city": "Köln"})], [ASKED, calling({"days": 3})]]
    found = tokens_of(load(some, styled("qwen3"), suffix))
    assert [ids for ids, _ in found] == [plain_ids(styled("qwen3"), chat) for chat in some]


THOUGHTS = [
    [{"role": "assistant", "content": "a", "reasoning_content": "", "thinking": "r"}],
    [{"role": "assistant", "content": [{"type": "reasoning", "value": "r"}, {"text": "a"}]}],
    [{"from": "gpt", "value": "a"}, {"from": "function_call", "value": CALL, "reasoning": "r"}],
]


@pytest.mark.parametrize("answer", THOUGHTS)
def test_reasoning_is_found_wherever_it_stands(answer, tmp_path):
    (record,) = read_records(write(tmp_path / "d.jsonl", [{"messages": [ASKED, *answer]}]))
    assert [(m.content, m.reasoning) for m in record.messages[1:]] == [("a", "r")]


def test_turns_that_pandas_printed_into_a_cell_are_turns():
    chat = turns("It's", 'a "b"')
    rows = [{"messages": repr(chat)}, {"prompt": repr(chat[:1]), "completion": repr(chat[1:])}]
    assert tokens_of(load(rows)) == tokens_of(load([chat, chat]))


def test_a_prompts_own_answers_are_context():
    chat = turns("q1", "a1", "q2", "a2")
    assert learned(load([{"prompt": chat[:3], "completion": chat[3:]}])) == [["a2<|im_end|>"]]


def test_the_shape_and_the_unused_columns_are_named():
    rows = [{"instruction": "q", "output": "a", "id": 1}, {"instruction": "r", "output": "b", "id": [None]}]
    assert (
        Report(load(rows), styled("chatml"))
        .summary()[0]
        .endswith("2 records, shape Alpaca; columns not used: id")
    )


def test_columns_take_names_and_patterns_and_write_objects_as_json(tmp_path):
    file = write(tmp_path / "d.jsonl", [{"Subject": "Hi", "body": None, "label": {"é": [1, True]}}])
    columns = {"system": "{{ {subject} }}", "user": "{subject}: {body}", "assistant": "Label"}
    assert said(file, columns=columns) == [["{ Hi }", "Hi: ", '{"é": [1, true]}']]


def test_data_system_serves_records_without_one(tmp_path):
    own = {"role": "system", "content": "own"}
    rows = [{"prompt": "q", "completion": "a", "system": system} for system in ("", None, "own")]
    file = write(tmp_path / "d.jsonl", [*rows, {"messages": [own, *turns("q", "a")]}])
    assert [contents[0] for contents in said(file, system="usual")] == ["usual", "usual", "own", "own"]


def test_an_optional_column_may_be_missing_from_some_records_but_not_from_all():
    rows = [{"prompt": "q", "completion": "a"}, {"prompt": "q", "completion": "a", "persona": "s"}]
    expected = load([turns("q", "a"), [{"role": "system", "content": "s"}, *turns("q", "a")]])
    assert tokens_of(load(rows, columns={"system": "persona"})) == tokens_of(expected)
    with pytest.raises(DataError, match="(?s)'personna', which no record has.*persona"):
        load(rows, columns={"system": "personna"})


def test_an_unknown_shape_lists_its_columns_and_a_mapping():
    message = "(?s)columns id, ticket, reply.*data.columns.user=ticket data.columns.assistant=reply"
    with pytest.raises(DataError, match=message):
        load([{"id": 1, "ticket": "It is broken", "reply": "Restart it"}])


@pytest.mark.parametrize("columns", [{"user": "q"}, {"text": "t", "system": "s"}, {"prompt": "q"}])
def test_a_mapping_that_makes_no_record_is_refused(columns):
    with pytest.raises(DataError, match="^data.columns"):
        load([{"q": "q", "t": "t", "s": "s"}], columns=columns)
