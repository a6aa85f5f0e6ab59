"""Each answer follows the tokens that a server makes of its prompt, and its targets are its own."""

from datetime import date

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from loading import TOOL, chats, learned, load, plain_ids, samples_of, texts, tokens_of, tool_chat, turns
from packaging.version import Version
from styles import ENDS, KINDS, SPECIAL, STYLES, styled, template, tokenizer_with
from tokenizers import AddedToken
from transformers import ByT5Tokenizer

from hp_data import DataError, Report

EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
with_special_text = st.lists(texts | st.sampled_from(SPECIAL), min_size=1, max_size=3).map("".join)


def answers(chat, style):
    """What each style writes after its generation prompt."""
    written = [turn["content"] for turn in chat if turn["role"] == "assistant"]
    if style in ("llama3", "gemma", "mistral"):
        written = [" " * (style == "mistral") + text.strip() for text in written]
    if style == "qwen3":
        written[-1] = EMPTY_THOUGHT + written[-1]
    return [text + ENDS[style] for text in written]


def before_answers(dataset):
    return [
        ids[:at]
        for ids, weights in tokens_of(dataset)
        for at in range(1, len(ids))
        if weights[at] and not weights[at - 1]
    ]


def is_one_sample(chat, style):
    """Whether the template's own tokens hold each served prompt."""
    moves_system = style == "mistral" and chat[0]["role"] == "system" and len(chat) > 3
    return not moves_system and not any(t["content"][0].isspace() for t in chat if t["role"] == "assistant")


@pytest.mark.parametrize("markers", [False, True], ids=["unmarked", "marked"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=6)
@given(some=st.lists(chats(), min_size=2, max_size=3))
def test_the_targets_are_the_assistant_turns(style, kind, markers, some):
    tokenizer = styled(style, kind, markers)
    dataset = load(some, tokenizer)
    prompts = [chat[:at] for chat in some for at, turn in enumerate(chat) if turn["role"] == "assistant"]
    served = [plain_ids(tokenizer, prompt, add_generation_prompt=True) for prompt in prompts]
    assert list(map(tokenizer.decode, before_answers(dataset))) == list(map(tokenizer.decode, served))
    # A tokenizer may decode a text without its first space.
    same = str if kind == "bytes" else str.lstrip
    found = [same(run) for runs in learned(dataset, tokenizer) for run in runs]
    assert found == [same(answer) for chat in some for answer in answers(chat, style)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=6)
@given(data=st.data())
def test_targets_without_markers_are_those_that_markers_give(style, kind, data):
    if kind == "merging" and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("transformers' own mask loses a turn that begins with a merged space")
    chat = data.draw(chats().filter(lambda chat: is_one_sample(chat, style)))
    marked = styled(style, kind, True).apply_chat_template(chat, return_assistant_tokens_mask=True)
    assert tokens_of(load([chat], styled(style, kind))) == [(marked["input_ids"], marked["assistant_masks"])]


@pytest.mark.parametrize("kind", KINDS)
def test_no_token_spans_the_end_of_a_served_prompt(kind):
    tokenizer, chat = styled("chatml", kind), turns("q", "\n\nthe")
    assert before_answers(load([chat], tokenizer)) == [
        plain_ids(tokenizer, chat[:1], add_generation_prompt=True)
    ]


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=20)
@given(chat=chats(with_special_text))
def test_a_special_tokens_text_opens_no_turn_and_is_reported(style, chat):
    tokenizer = styled(style)
    dataset, harmless = (load([c], tokenizer) for c in (chat, [turn | {"content": "x"} for turn in chat]))
    markers = set(tokens_of(harmless)[-1][0]) & set(tokenizer.added_tokens_decoder) - {tokenizer.bos_token_id}
    found, expected = (
        [[i for i in ids if i in markers] for ids, _ in tokens_of(d)] for d in (dataset, harmless)
    )
    assert found == expected
    assert tokenizer.decode(tokens_of(dataset)[-1][0]) == tokenizer.apply_chat_template(chat, tokenize=False)
    assert [run for runs in learned(dataset, tokenizer) for run in runs] == answers(chat, style)
    holds = any(token in turn["content"] for turn in chat for token in SPECIAL)
    assert Report(dataset, tokenizer).as_json()["special_text"] == holds


@pytest.mark.parametrize("style", STYLES)
def test_an_answer_that_repeats_the_question_is_learned_once(style):
    chat = turns("user", "user", "user", "user")
    assert learned(load([chat], styled(style)), styled(style)) == [answers(chat, style)]


@pytest.mark.parametrize("inline", [False, True], ids=["field", "inline"])
def test_reasoning_that_history_drops_gets_a_sample_of_its_own(inline):
    chat, tokenizer = turns("q1", "a1", "q2", "a2"), styled("qwen3")
    for at, thought in ((1, "r1"), (3, "r2")):
        tagged = f"<think>\n{thought}\n</think>\n\n{chat[at]['content']}"
        chat[at] |= {"content": tagged} if inline else {"reasoning_content": thought}
    dataset = load([chat], tokenizer)
    assert [ids for ids, _ in tokens_of(dataset)] == [plain_ids(tokenizer, c) for c in (chat[:2], chat)]
    assert learned(dataset, tokenizer) == [[f"<think>\nr{n}\n</think>\n\na{n}<|im_end|>"] for n in (1, 2)]


def test_calls_are_targets_and_results_are_not():
    tokenizer = styled("qwen3")
    dataset = load([{"messages": tool_chat(), "tools": [TOOL]}], tokenizer)
    assert tokens_of(dataset)[0][0] == plain_ids(tokenizer, tool_chat(), tools=[TOOL])
    call = '<call>weather {"city": "Köln"}</call><|im_end|>'
    assert learned(dataset, tokenizer) == [[call, EMPTY_THOUGHT + "No.<|im_end|>"]]


def test_a_records_template_variables_win_over_the_runs():
    chat, tokenizer = turns("q1", "<b>", "q2", "a2"), styled("qwen3")
    rows = [{"messages": chat}, {"messages": chat, "chat_template_kwargs": {"enable_thinking": True}}]
    assert learned(load(rows, tokenizer, template_kwargs={"enable_thinking": False}), tokenizer) == [
        ["<b><|im_end|>"],
        ["a2<|im_end|>"],
        ["<b><|im_end|>", EMPTY_THOUGHT + "a2<|im_end|>"],
    ]


def each(body, prompt="<|assistant|>", after=""):
    return (
        "{% for m in messages %}<|{{ m.role }}|>" + body + "{% endfor %}"
        "{% if add_generation_prompt %}" + prompt + "{% else %}" + after + "{% endif %}"
    )


ODD_ENDS = {
    "the next header": (each("{{ m.content }}"), [["a1<|user|>", "a2<|user|>"]]),
    "one more end token at the very end": (
        each("{{ m.content }}</s> ", after="</s>"),
        [["a1</s>", "a2</s>"]],
    ),
    "another token at the very end": (
        each("{{ m.content }}<|eot_id|>", after="</s>"),
        [["a1<|eot_id|>", "a2<|eot_id|>"]],
    ),
    "only the last turn": (
        "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt else eos_token }}",
        [["a1;</s>"], ["a2;</s>"]],
    ),
    "a last end that differs": (
        each("{{ m.content }}{{ '</s>' if loop.last and m.role != 'user' else '<|im_end|>' }}"),
        [["a1<|im_end|>", "a2</s>"]],
    ),
    "an earlier end that generation would run past": (
        each("{{ m.content }}{{ '</s>' if loop.last and m.role != 'user' else '<|eot_id|>' }}"),
        [["a1</s>"], ["a2</s>"]],
    ),
    "a prompt that opens a thought": (
        each("{{ '</think>' if m.role != 'user' }}{{ m.content }}", prompt="<|assistant|><think>"),
        [["</think>a1<|user|>"], ["</think>a2<|user|>"]],
    ),
}


@pytest.mark.parametrize(("text", "expected"), ODD_ENDS.values(), ids=ODD_ENDS)
def test_every_answer_is_learned_through_a_token_that_stops_generation(text, expected):
    tokenizer = tokenizer_with(text)
    stops = (tokenizer.convert_tokens_to_ids("<|im_end|>"),)
    dataset = load([turns("q1", "a1", "q2", "a2")], tokenizer, stop_token_ids=stops)
    assert learned(dataset, tokenizer) == expected
    assert set(dataset.end_tokens) == {tokenizer.encode(run)[-1] for runs in expected for run in runs}


def test_a_header_that_swallows_spaces_is_no_target():
    tokenizer = tokenizer_with(each("{{ m.content }}</s>").replace("<|", "<<").replace("|>", ">>"))
    tokenizer.add_tokens([AddedToken("<<assistant>>", rstrip=True)])
    assert learned(load([turns("q", "  a")], tokenizer), tokenizer) == [["a</s>"]]


def test_an_end_token_that_swallows_spaces_is_learned_after_an_empty_answer():
    tokenizer = tokenizer_with(template("llama3").replace("<|eot_id|>", "<stop>"))
    tokenizer.add_tokens([AddedToken("<stop>", lstrip=True, special=True)])
    bad = {"prompt": "q", "completion": "", "label": False}
    assert learned(load([bad], tokenizer, learn_from="labels"), tokenizer) == [["<stop>"]]


def test_a_tokenizer_without_offsets_gives_the_same_targets():
    tokenizer = ByT5Tokenizer(extra_ids=0, chat_template=each("{{ m.content }}</s>"))
    assert learned(load([turns("q1", "é1", "q2", "a2")], tokenizer), tokenizer) == [["é1</s>", "a2</s>"]]


def test_a_template_that_prints_the_date_gets_the_runs():
    tokenizer = tokenizer_with("{{ strftime_now('%-d %b %Y') }}" + template("llama3"))
    (sample,) = samples_of(load([turns("q", "a")], tokenizer, today=date(2031, 3, 4)))
    assert tokenizer.decode(sample.input_ids).startswith("4 Mar 2031<s>")


@pytest.mark.parametrize("kind", KINDS)
def test_plain_text_is_the_usual_encoding_and_one_end_token(kind):
    tokenizer = tokenizer_with(None, kind)
    ids = [*tokenizer.encode("the cat sat"), tokenizer.eos_token_id]
    dataset = load([{"text": "the cat sat"}, {"text": "the cat sat</s>"}], tokenizer)
    assert tokens_of(dataset) == [(ids, [0] + [1] * (len(ids) - 1))] * 2
    assert (ids[0] == tokenizer.bos_token_id) == (kind == "metaspace")


def test_weights_scale_their_turns():
    chat = turns("q", "a", "q", "bb", "q", "ccc")
    chat[1]["weight"], chat[3]["loss_weight"], chat[5]["weight"] = 0.5, 2, 0
    ((_, weights),) = tokens_of(load([chat]))
    assert [weight for weight in weights if weight] == [0.5] * 2 + [2] * 3


def test_train_on_chooses_the_last_turn_or_everything():
    chat = turns("q1", "a1", "q2", "a2")
    assert learned(load([chat], train_on="last_turn")) == [["a2<|im_end|>"]]
    ((ids, weights),) = tokens_of(load([chat], train_on="all"))
    assert (ids, weights) == (plain_ids(styled("chatml"), chat), [0] + [1] * (len(ids) - 1))


@pytest.mark.parametrize("turn", [0, 1])
def test_a_weight_that_train_on_all_cannot_apply_is_refused(turn):
    chat = turns("q1", "a1", "q2", "a2")
    chat[1]["reasoning_content"], chat[turn]["weight"] = "r", 0
    with pytest.raises(DataError, match="train_on=all cannot apply"):
        load([chat], styled("qwen3"), train_on="all")
