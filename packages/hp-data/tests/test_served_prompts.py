"""An answer follows the prompt that serving gives, whatever the template writes before a finished turn."""

import json
import re

import pytest
from loading import TOOL, calling, learned, load, tokens_of, tool_chat, turns
from styles import styled, template, tokenizer_with

from hp_data import DataConfig, DataError, RecordEncoder, Report, adapt_tokenizer

CALL = " run {{ c.function.name }}{{ c.function.arguments | tojson }}"
CALLS = "{% for c in m.tool_calls or [] %}" + CALL + "{% endfor %}"
STRIPPED = "{{ m.content.split('</think>')[-1] }}"


def speaking(answer="{{ m.content }}", prompt="", other="{{ m.content }}</s>", end="</s>", after=""):
    """A template with this text for an answer, after the generation prompt, and for any other turn."""
    return tokenizer_with(
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}:"
        f"{{% if m.role == 'assistant' %}}{answer}{CALLS}{end}{{% else %}}{other}{{% endif %}}{{% endfor %}}"
        f"{after}{{% if add_generation_prompt %}}<|im_start|>assistant:{prompt}{{% endif %}}"
    )


def reasoned(form="field"):
    chat = turns("q1", "a1", "q2", "a2")
    for at, text in ((1, "r1"), (3, "r2")):
        inline = {"content": f"<think>\n{text}\n</think>\n\n{chat[at]['content']}"}
        chat[at] |= inline if form == "inline" else {"reasoning_content": text}
    return chat


def served_targets(tokenizer, chat, tools=None, **kwargs):
    """Return the answers' targets, having checked that each follows its served prompt, with no warning."""
    dataset = load([{"messages": chat, "tools": tools}], tokenizer, template_kwargs=kwargs)
    before = [
        tokenizer.decode(ids[:at])
        for ids, weights in tokens_of(dataset)
        for at in range(1, len(ids))
        if weights[at] and not weights[at - 1]
    ]
    options = {"tools": tools, "add_generation_prompt": True, "tokenize": False, **kwargs}
    answers = [at for at, turn in enumerate(chat) if turn["role"] == "assistant"]
    assert before == [tokenizer.apply_chat_template(chat[:at], **options) for at in answers]
    assert not warning(dataset, tokenizer)
    return [run for runs in learned(dataset, tokenizer) for run in runs]


def warning(dataset, tokenizer):
    return "".join(line for line in Report(dataset, tokenizer).warnings() if "serving" in line)


def advised(message):
    name, value = re.search(r"model\.chat_template_kwargs\.(\w+)=(\w+)", str(message)).groups()
    return {name: {"true": True, "false": False}.get(value, value)}


STRIPPING = {
    "the prompt opens a thought": (STRIPPED, "<think>\n", "r{0}\n</think>\n\na{0}</s>"),
    "the model opens it": (STRIPPED, "", "<think>\nr{0}\n</think>\n\na{0}</s>"),
    "answers get its end": ("</think>" + STRIPPED, "<think>", "r{0}</think>{1}a{0}</s>"),
    "answers get an empty one": ("<think>\n\n</think> " + STRIPPED, "<think>\n", "r{0}\n</think> a{0}</s>"),
    "and the model opens it": ("<think></think>" + STRIPPED, "", "<think>r{0}</think>a{0}</s>"),
}


@pytest.mark.parametrize("form", ["field", "inline"])
@pytest.mark.parametrize(("answer", "prompt", "target"), STRIPPING.values(), ids=STRIPPING)
def test_reasoning_that_a_template_strips_is_learned_after_the_served_prompt(answer, prompt, target, form):
    assert served_targets(speaking(answer, prompt), reasoned(form)) == [target.format(n, "") for n in (1, 2)]


@pytest.mark.parametrize("content", ["<plan>\nr\n</plan>\n\na", "<think>r</think>a", "r</plan>a"])
def test_a_templates_own_tags_go_around_the_reasoning(content):
    tokenizer = speaking("{{ m.content.split('</plan>')[-1] }}", "<plan>\n")
    assert served_targets(tokenizer, turns("q", content)) == ["r\n</plan>\n\na</s>"]


def test_an_end_token_in_stripped_reasoning_moves_no_target():
    chat = turns("q</s>", "<think>r</s>s</think>a</s>b")
    assert served_targets(speaking(STRIPPED, "<think>"), chat) == ["r</s>s</think>a</s>b</s>"]


def test_text_that_a_template_cuts_at_its_own_marker_is_refused():
    tokenizer = speaking("{{ m.content.split('FINAL:')[-1] }}")
    with pytest.raises(DataError, match="line 2: the chat template drops part of turn 2.*'FINAL'"):
        load([turns("q", "a"), turns("q", "draft FINAL: a")], tokenizer)


@pytest.mark.parametrize("form", ["field", "inline"])
@pytest.mark.parametrize("switch", ["enable_thinking", "reasoning_mode == 'high'"])
@pytest.mark.parametrize("shown", [True, False], ids=["shown", "stripped"])
def test_the_advice_to_turn_thinking_on_works(shown, switch, form):
    answer = f"<think>{{{{ m.reasoning_content if {switch} and {shown} }}}}</think>{{{{ m.content }}}}"
    tokenizer = speaking(answer, f"<think>{{{{ '' if {switch} else '</think>' }}}}")
    with pytest.raises(DataError, match="drops the reasoning of turn") as error:
        load([reasoned(form)], tokenizer)
    assert "hermes" not in str(error.value)
    dataset = load([reasoned(form)], tokenizer, template_kwargs=advised(error.value))
    assert [run for runs in learned(dataset, tokenizer) for run in runs] == [
        "r1</think>a1</s>",
        "r2</think>a2</s>",
    ]
    assert not warning(dataset, tokenizer)


def test_advice_names_the_record_where_its_own_variable_turns_thinking_off():
    tokenizer = speaking(STRIPPED, "<think>{{ '' if thinking else '</think>' }}")
    row = {"messages": reasoned(), "chat_template_kwargs": {"thinking": False}}
    with pytest.raises(DataError, match="in the record's chat_template_kwargs") as error:
        load([row], tokenizer)
    row["chat_template_kwargs"] = json.loads(re.search("{.*}", str(error.value))[0])
    assert len(learned(load([row], tokenizer), tokenizer)) == 2


def test_hermes_is_not_advised_where_it_would_fail_too():
    with pytest.raises(DataError, match="drops the reasoning") as error:
        load([reasoned()], speaking(STRIPPED, "<think></think>"))
    assert "hermes" not in str(error.value)


def test_hermes_uses_a_thought_that_the_template_writes_anyway():
    tokenizer = speaking("<think>{{ m.reasoning_content }}</think>{{ m.content }}", "<think>")
    adapt_tokenizer(tokenizer, tool_format="hermes")
    assert served_targets(tokenizer, reasoned()) == ["r1</think>a1</s>", "r2</think>a2</s>"]


@pytest.mark.parametrize(
    ("answer", "prompt", "lead"),
    [
        ("", "<mull>\n</mull>\n", ""),
        ("</think>\n", "<think></think>", "\n"),
        ("{{ '[quiet]' if loop.last }}", "[quiet]", ""),
    ],
    ids=["on no answer", "written otherwise", "on the last answer"],
)
def test_every_answer_follows_the_prompts_empty_thought(answer, prompt, lead):
    tokenizer = speaking(answer + "{{ m.content }}", prompt)
    assert served_targets(tokenizer, turns("q1", "a1", "q2", "<b>")) == [f"{lead}a1</s>", f"{lead}<b></s>"]


def test_a_system_message_that_only_the_prompt_has_is_kept():
    other = "{% if m.role == 'user' %}{{ messages[0].content if loop.last }}{{ m.content }}</s>{% endif %}"
    chat = [{"role": "system", "content": "Be brief."}, *turns("q1", "a1", "q2", "a2")]
    assert served_targets(speaking(other=other), chat) == ["a1</s>", "a2</s>"]


def test_an_answer_sees_the_reasoning_that_its_prompt_has():
    thought = "{{ m.reasoning_content if loop.last or messages[-1].role == 'tool' }}|{{ m.content }}"
    chat = tool_chat()
    chat[1]["reasoning_content"] = "Look it up."
    targets = ['Look it up.| run weather{"city": "Köln"}</s>', "|No.</s>"]
    assert served_targets(speaking(thought), chat, [TOOL]) == targets


def test_a_call_sees_the_tools_where_they_move_to_the_latest_question():
    tokenizer = speaking(
        other="{{ tools | tojson if m == (messages | selectattr('role', 'eq', 'user') | list)[-1] }}"
    )
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ tools | tojson if tools }}", "").replace(
        "{% else %}", "{% else %}{{ m.content }}"
    )
    assert served_targets(tokenizer, [*tool_chat(), *turns("q", "a")], [TOOL])[1:] == ["No.</s>", "a</s>"]


def test_an_answer_follows_what_only_the_generation_prompt_writes():
    assert served_targets(speaking(prompt="Let me see:"), turns("q", "a", "q2", "b")) == ["a</s>", "b</s>"]


def test_a_resumed_run_keeps_its_other_prompts_and_the_warnings_advice_works():
    tokenizer, chat = speaking(prompt="{{ '' if skip_thinking else 'Let me see:' }}"), turns("q", "a")
    text = warning(load([chat, turns("q2", "a")], tokenizer, reader_version=2), tokenizer)
    assert re.search(r"2 records.*line 1\)\n.*assistant:Let me see:'\n.*assistant:'\n", text)
    assert not warning(load([chat], tokenizer, reader_version=2, template_kwargs=advised(text)), tokenizer)
    with pytest.warns(UserWarning, match=r"(?s)records\[0\].*Let me see:"):
        RecordEncoder(tokenizer, DataConfig(reader_version=2)).encode([{"messages": chat}])


def test_each_answer_sees_a_system_message_that_moves():
    chat = [{"role": "system", "content": "Be brief."}, *turns("q1", "a1", "q2", "a2")]
    assert served_targets(styled("mistral"), chat) == [" a1</s>", " a2</s>"]


def test_a_token_does_not_take_the_prompts_last_space():
    tokenizer = tokenizer_with(template("chatml").replace("\n", " "), "merging")
    assert served_targets(tokenizer, turns("q", "cat")) == ["cat<|im_end|>"]


@pytest.mark.parametrize(
    "last",
    [
        "{{ '' if loop.last else ' ' }}</s>",
        "{{ '.' if loop.last }}</s>",
        "{{ '  ' if loop.last else '      ' }}<|eot_id|>{{ '\n' if loop.last }}",
    ],
)
def test_targets_start_at_the_answer_where_a_result_ends_differently_as_the_last_turn(last):
    tokenizer = speaking(
        other="{{ m.content }}{% if m.role == 'tool' %}" + last + "{% else %}</s>{% endif %}"
    )
    assert served_targets(tokenizer, tool_chat()) == [' run weather{"city": "Köln"}</s>', "No.</s>"]


def test_a_template_that_writes_only_a_calls_id_gets_the_name_in_it():
    tokenizer = speaking(other="{{ m.tool_call_id + ':' if m.role == 'tool' }}{{ m.content }}</s>")
    tokenizer.chat_template = tokenizer.chat_template.replace("c.function.name", "c.id")
    dataset = load([{"messages": tool_chat(), "tools": [TOOL]}], tokenizer)
    assert learned(dataset, tokenizer) == [[' run functions.weather:0{"city": "Köln"}</s>', "No.</s>"]]


def test_an_open_call_is_closed_without_the_probes_text():
    end = "{% if not loop.last %}{{ ' as ' + m.tool_calls[0].get('id', '') if m.tool_calls }}</s>{% endif %}"
    tokenizer = speaking(end=end)
    assert served_targets(tokenizer, [*turns("q"), calling({})]) == [" run weather{}</s>"]


def test_a_closing_instruction_is_no_target():
    after = "<|im_start|>note:Pick a function next.</s>"
    tokenizer = speaking(end="{{ '' if m.tool_calls else '</s>' }}", after=after)
    assert served_targets(tokenizer, tool_chat()) == [' run weather{"city": "Köln"}</s>', "No.</s>"]


def test_a_token_between_two_calls_does_not_end_the_turn():
    tokenizer = speaking(end="{{ '' if m.tool_calls else '</s>' }}")
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "tojson }}{% endfor", "tojson }}<|eot_id|>{% endfor"
    )
    assert load([[*turns("q"), calling({})]], tokenizer).end_tokens == [tokenizer.eos_token_id]
