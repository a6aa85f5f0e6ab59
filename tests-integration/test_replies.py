"""Replies are read as their template writes them. The templates are model-written, with real ones' traits."""

import json
from dataclasses import replace

import pytest

from hp_data import DataConfig, Origin, RecordEncoder
from hp_eval import PromptFormat, Question, columns_of
from hp_sampling import Call, Completion, Reply
from hp_testkit.tiny import tiny_tokenizer


def template(assistant, header=""):
    """`assistant` writes the turn `m`, whose reasoning is `r`, and `header` ends the prompt."""
    return (
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}{% set r = m.reasoning_content or '' %}<|im_start|>{{ m.role }}:"
        "{% if m.role == 'assistant' %}"
        + assistant
        + "{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant:" + header + "{% endif %}"
    )


def calling(call, before="", between="", after=""):
    return template(
        "{{ m.content }}{% if m.tool_calls %}" + before + "{% for c in m.tool_calls %}"
        "{% set f = c.function %}" + call + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}"
        + after + "{% endif %}"
    )  # fmt: skip


def each(argument, between=""):
    return (
        "{% for k, v in f.arguments.items() %}"
        + argument
        + "{% if not loop.last %}"
        + between
        + "{% endif %}{% endfor %}"
    )


REASONING = {
    "lanes": template(
        "{% if r %}<|lane|>notes<|say|>{{ r }}<|stop|>assistant{% endif %}<|lane|>reply<|say|>{{ m.content }}"
    ),
    "brackets": template("{% if r %}[PONDER]{{ r }}[/PONDER]{% endif %}{{ m.content }}"),
    "opened": template("<muse>\n{{ r }}\n</muse>\n{{ m.content }}", "<muse>\n{{ '' }}"),
    "wrapped": template("<|MULL|>{{ r }}<|DONE|><|OUT|>{{ m.content }}<|FIN|>"),
}
CALLS = {
    "json": calling(
        '<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}</tool_call>'
    ),
    "array": calling(
        '{"id": "{{ loop.index }}", "tool": "{{ f.name }}", "with": {{ f.arguments | tojson }}}',
        "[CALLS][",
        ", ",
        "]",
    ),
    "named": calling(
        "<|go|>fn.{{ f.name }}:{{ loop.index0 }}<|args|>{{ f.arguments | tojson }}<|went|>", "<|all|>"
    ),
    "tags": calling('<use tool="{{ f.name }}">' + each('<arg name="{{ k }}">{{ v }}</arg>') + "</use>"),
    "python": calling("{{ f.name }}(" + each("{{ k }}={{ v | tojson }}", ", ") + ")", "<|py|>[", ", ", "]"),
}
PROPERTIES = {"zip": {"type": "string"}, "rush": {"type": "boolean"}, "boxes": {"type": "integer"}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "send", "parameters": {"type": "object", "properties": PROPERTIES}},
    },
    {"type": "function", "function": {"name": "clock", "parameters": {"type": "object", "properties": {}}}},
]
SEND = Call("send", {"zip": "01067", "rush": False, "boxes": 12})
NESTED = Call("send", {"zip": "a, b=(c)", "items": [1, {"x": "y"}]})


def ask(chat_template, answer, tokenizer=None, **row):
    tokenizer = tokenizer or tiny_tokenizer()
    tokenizer.chat_template = chat_template
    settings = DataConfig()
    row = {"messages": [{"role": "user", "content": "Well?"}, answer.turn], **row}
    return Question.of(
        RecordEncoder(tokenizer, settings).question(row, Origin("x")), PromptFormat(tokenizer, settings, None)
    )


def written(question, reply):
    """What plain transformers has the model write for a reply."""
    apply, asked = (
        question.prompt_format.tokenizer.apply_chat_template,
        [{"role": "user", "content": "Well?"}],
    )
    options = {"tools": list(question.record.tools) or None, "tokenize": False}
    prompt, whole = (
        apply(asked, add_generation_prompt=True, **options),
        apply([*asked, reply.turn], **options),
    )
    assert whole.startswith(prompt)
    return whole.removeprefix(prompt).removesuffix("<|im_end|>")


def read(question, text, reason="stop"):
    return question.read(Completion(text, [], [], reason, list(question.prompt.token_ids)))


@pytest.mark.parametrize("name", REASONING)
def test_reasoning_and_the_markup_around_an_answer_are_no_part_of_it(name):
    question = ask(REASONING[name], Reply("teal"))
    for reply in (Reply("teal"), Reply("a < b,\nso teal", "Is it 7?\nNo.")):
        assert read(question, written(question, reply)) == reply
    cut = written(question, Reply("teal", "Is it 7? No.")).partition(" No.")[0]
    for reason in ("length", "stop"):
        assert read(question, cut, reason) == Reply(reasoning="Is it 7?", unfinished=True)


def test_tags_that_the_template_does_not_know_reach_a_reward_and_control_tokens_do_not():
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<shade>"]})
    question, text = ask(tokenizer.chat_template, Reply("x"), tokenizer), "<think>a</think><shade>b"
    assert read(question, f"<|im_start|>{text}<|im_end|>") == Reply(text)


def test_a_call_in_a_thought_is_no_call():
    local = ask(CALLS["json"], Reply("No call."), tools=TOOLS)
    call = written(local, Reply(calls=(SEND,)))
    for question in (local, replace(local, served=True)):
        assert not read(question, f"<think>Maybe {call}, or", "length").calls
        assert read(question, f"<think>Maybe {call}</think>{call}").calls == (SEND,)


def test_a_thought_is_known_though_thinking_is_off():
    off = template("{% if r and enable_thinking %}<|mull>so\n{{ r }}<mull|>{% endif %}{{ m.content }}")
    assert read(ask(off, Reply("8")), "<|mull>so\n7?<mull|>8") == Reply("8", "7?")


def test_a_reference_loses_its_own_reasoning():
    assert ask(REASONING["brackets"], Reply("[PONDER]Is it 7?[/PONDER]8")).reference == "8"


def test_thinking_that_is_off_leaves_the_reply_outside_the_reasoning():
    switched = template(
        "<muse>{{ r }}</muse>{{ m.content }}", "<muse>{% if deep is false %}</muse>{% endif %}"
    )
    assert read(ask(switched, Reply("8"), chat_template_kwargs={"deep": False}), "8") == Reply("8")
    assert read(ask(switched, Reply("8")), "8").unfinished


@pytest.mark.parametrize("name", CALLS)
def test_calls_are_read_with_their_types(name):
    question = ask(CALLS[name], Reply("No call."), tools=TOOLS)
    for calls in [(SEND,), (NESTED,), (Call("clock", {}),), (SEND, Call("clock", {}), SEND)]:
        for reply in (Reply(calls=calls), Reply("On it.", calls=calls)):
            found = read(question, written(question, reply))
            assert found == reply and found.text == reply.text
    text = '{"name": "Ada", "boxes": [f(x)]}'
    assert read(question, text) == Reply(text)
    broken = read(question, written(question, Reply(calls=(SEND,))).partition("rush")[0], "length")
    assert not broken.calls and broken.broken_call.startswith("<tool_call>")


def test_without_a_schema_the_records_own_call_gives_the_types():
    own = Reply(calls=(Call("send", {"zip": "1067", "boxes": 12}),))
    question = ask(CALLS["tags"], own)
    other = Reply(calls=(Call("send", {"boxes": 13, "zip": "1067"}),))
    assert question.reference == own.text and read(question, written(question, other)) == other


@pytest.mark.parametrize("name", CALLS)
def test_a_reply_that_repeats_itself_holds_no_call(name):
    question = ask(CALLS[name], Reply("No call."), tools=TOOLS)
    start = written(question, Reply(calls=(SEND,))).partition("01067")[0]
    for text in (start * 8000, start + " " * 400_000):
        assert not read(question, text).calls


def test_a_tokenizers_response_template_is_used_while_it_fits_the_chat_template():
    tokenizer = tiny_tokenizer()
    fields = {"thinking": {"open": ["[PONDER]", "[HMM]"], "close": "[/PONDER]"}, "content": {}}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant:", "fields": fields}
    assert read(ask(REASONING["brackets"], Reply("8"), tokenizer), "So [HMM]7?[/PONDER]8").reasoning == "7?"
    assert read(ask(REASONING["lanes"], Reply("8"), tokenizer), "<|lane|>reply<|say|>8") == Reply("8")


def test_functions_get_the_parts_as_a_turn_or_as_text():
    question = ask(REASONING["brackets"], Reply("8"))
    completion = Completion("[PONDER]7?[/PONDER]8", [1], [], "stop", list(question.prompt.token_ids))
    turns, texts = (
        columns_of([question], [(completion, question.read(completion))], t, []) for t in (True, False)
    )
    assert turns["completions"] == [[{"role": "assistant", "content": "8", "reasoning_content": "7?"}]]
    assert (texts["completions"], texts["raw_completions"]) == (["8"], [completion.text])


@pytest.mark.parametrize(
    ("prefill", "reference", "text", "expected"),
    [
        ("First,", "8", " it is 8", Reply(" it is 8")),
        ('{"n', json.dumps({"n": 8}), '": 8}', Reply('{"n": 8}')),
        ("[PONDER]Say", "8", " 8", Reply(reasoning="Say 8", unfinished=True)),
    ],
)
def test_a_prefill_may_open_the_reasoning_or_begin_the_answer(prefill, reference, text, expected):
    tokenizer, settings = tiny_tokenizer(), DataConfig(learn_from="prompts")
    tokenizer.chat_template = REASONING["brackets"]
    turns = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": prefill}]
    record = RecordEncoder(tokenizer, settings).question({"prompt": turns, "answer": reference}, Origin("x"))
    assert read(Question.of(record, PromptFormat(tokenizer, settings, None)), text) == expected
