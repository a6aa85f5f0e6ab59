"""What a template would drop is refused, and `adapt_tokenizer` gives the ways out."""

import pytest
from loading import TOOL, calling, learned, load, plain_ids, tokens_of, tool_chat, turns
from styles import ENDS, STYLES, styled, template, tokenizer_with
from transformers import AutoTokenizer

from hp_data import DataError, adapt_tokenizer
from hp_testkit.tiny import tiny_tokenizer

THOUGHT = {"role": "assistant", "content": "a", "reasoning_content": "r"}
DROPPED = {
    "the tool call of turn 2": {"messages": tool_chat()},
    "the list of tools": {"messages": turns("q", "a"), "tools": [TOOL]},
    "the reasoning of turn 2": {"messages": [*turns("q"), THOUGHT]},
    r"the text of turn 2 \(tool\)": {"messages": [*turns("q"), *tool_chat()[2:]]},
}


def hermes(style):
    tokenizer = tokenizer_with(template(style))
    adapt_tokenizer(tokenizer, tool_format="hermes")
    return tokenizer


@pytest.mark.parametrize("piece", DROPPED)
def test_dropped_content_names_its_record_and_the_ways_out(piece):
    message = rf"(?s)line 2: the chat template drops {piece}.*data.tool_format=hermes.*model.chat_template"
    with pytest.raises(DataError, match=message):
        load([turns("q", "a"), DROPPED[piece]])


@pytest.mark.parametrize("answer", ["before<think>r</think>a", "<think>r</think>between</think>a"])
def test_text_that_a_template_cuts_out_of_an_answer_is_refused(answer):
    with pytest.raises(DataError, match="line 2: the chat template drops"):
        load([turns("q", "<think>r</think>a"), turns("q", answer)], styled("qwen3"))


def test_text_beside_a_call_must_show_unless_it_is_blank():
    tokenizer = tokenizer_with(
        template("qwen3").replace("else m.content }}", "else m.content * (not m.tool_calls) }}")
    )
    assert len(load([[*turns("q"), calling({}, "\n")]], tokenizer).records) == 1
    with pytest.raises(DataError, match="drops the text of turn 2"):
        load([[*turns("q"), calling({}, "Let me look.")]], tokenizer)


def test_a_dropped_turn_after_the_last_answer_counts_where_it_is_learned():
    chat = [*turns("q", "a"), {"role": "tool", "content": "late"}]
    assert learned(load([chat])) == [["a<|im_end|>"]]
    with pytest.raises(DataError, match="drops the text of turn 3"):
        load([chat], train_on="all")


def test_a_templates_own_refusal_is_passed_on():
    with pytest.raises(DataError, match="line 1: the chat template refuses .* roles must alternate"):
        load([[*turns("q"), *turns("q", "a")]], styled("gemma"))


@pytest.mark.parametrize("style", STYLES)
def test_hermes_writes_tools_calls_results_and_reasoning(style, tmp_path):
    tokenizer, chat = hermes(style), tool_chat()
    chat[3]["reasoning_content"] = "It is sunny."
    dataset = load([{"messages": chat, "tools": [TOOL]}], tokenizer)
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>'
    expected = [call + ENDS[style], "<think>\nIt is sunny.\n</think>\n\nNo." + ENDS[style]]
    assert [run.lstrip() for runs in learned(dataset, tokenizer) for run in runs] == expected
    *earlier, (ids, _) = tokens_of(dataset)
    assert len(earlier) == (style == "mistral")  # There the tools move to the last user turn.
    assert '<tools>\n{"type": "function", "function": {"name": "weather"' in tokenizer.decode(ids)
    assert "<tool_response>\nsunny\n</tool_response>" in tokenizer.decode(ids)
    tokenizer.save_pretrained(tmp_path)
    assert plain_ids(AutoTokenizer.from_pretrained(tmp_path), chat, tools=[TOOL]) == ids


@pytest.mark.parametrize("style", STYLES)
def test_hermes_leaves_a_conversation_without_tools_as_it_was(style):
    rows = [turns("q1", "a1", "q2", "a2"), [{"role": "system", "content": "s"}, *turns("q", "a")]]
    assert tokens_of(load(rows, hermes(style))) == tokens_of(load(rows, styled(style)))


def test_hermes_does_not_wrap_a_result_twice():
    wrapped = tool_chat()
    wrapped[2]["content"] = "<tool_response>\nsunny\n</tool_response>\n"
    assert tokens_of(load([wrapped], hermes("chatml"))) == tokens_of(load([tool_chat()], hermes("chatml")))


def test_hermes_is_applied_once():
    tokenizer = hermes("chatml")
    adapt_tokenizer(tokenizer, tool_format="hermes")
    assert tokenizer.chat_template == hermes("chatml").chat_template


def test_a_base_model_is_told_the_fix_and_the_fix_works():
    tokenizer = tokenizer_with(None)
    with pytest.raises(DataError, match="(?s)no chat template.*model.chat_template=chatml"):
        load([turns("q", "a")], tokenizer, on_error="skip")
    adapt_tokenizer(tokenizer, chat_template="chatml")
    assert learned(load([turns("q", "a")], tokenizer), tokenizer) == [["a<|im_end|>"]]


def test_a_template_from_another_model_brings_its_tokens(tmp_path):
    styled("gemma").save_pretrained(tmp_path)
    tokenizer = tiny_tokenizer(None)
    adapt_tokenizer(tokenizer, chat_template=str(tmp_path))
    dataset = load([turns("q", "a")], tokenizer)
    assert tokenizer.convert_ids_to_tokens(dataset.end_tokens) == ["<end_of_turn>"]


def test_a_jinja_file_new_tokens_and_an_end_token_survive_saving(tmp_path):
    file, tokenizer = tmp_path / "own.jinja", tokenizer_with(None, "merging")
    file.write_text(template("llama3").replace("<|eot_id|>", "cat"))
    adapt_tokenizer(tokenizer, chat_template=str(file), new_tokens=["<sku>"], eos_token="cat")
    ((ids, weights),) = tokens_of(load([turns("q", "<sku> ")], tokenizer))
    assert tokenizer.convert_ids_to_tokens(ids[-2:]) == ["<sku>", "cat"]
    assert sum(weights) == 2
    tokenizer.save_pretrained(tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").encode("a cat") == tokenizer.encode("a cat")


@pytest.mark.parametrize(("text", "cause"), [(None, "cannot be read"), ("{% for %}", "not valid Jinja")])
def test_a_bad_template_file_is_named(text, cause, tmp_path):
    file = tmp_path / "own.jinja"
    if text:
        file.write_text(text)
    with pytest.raises(DataError, match=f"own.jinja.*{cause}"):
        adapt_tokenizer(tiny_tokenizer(), chat_template=str(file))
