"""Streams and constraints keep to each template's own markup."""

import random
import re

import pytest

from hp_sampling import Call, Constraints, Reply, ReplyStream, SamplingError
from hp_testkit.tiny import tiny_tokenizer
from test_replies import CALLS, REASONING, SEND, TOOLS, ask, template, written

THINKS = "{% if r %}<think>\n{{ r }}\n</think>\n\n{% endif %}{{ m.content }}"
TEMPLATES = {
    **REASONING,
    **CALLS,
    "plain": template("{{ m.content }}"),
    "may stay open": template(
        "<think>\n{% if r %}{{ r }}</think>{% endif %}{{ m.content }}", "<think>\n{{ '' }}"
    ),
    "both": CALLS["json"].replace("{{ m.content }}", THINKS, 1),
}
TEXT = 'a < b, [so] {"it"} is\n\nteal, and that is all that there is to it'


def opened(name, tokenizer=None):
    """A question, the reader of its replies, and replies that the template can write."""
    calls = name in (*CALLS, "both")
    question = ask(TEMPLATES[name], Reply("x"), tokenizer, **({"tools": TOOLS} if calls else {}))
    prompt = question.prompt_format.tokenizer.decode(question.prompt.token_ids)
    replies = [Reply(TEXT)]
    if name not in (*CALLS, "plain"):
        replies.append(Reply(TEXT, "Is it < 7?\nNo."))
    if calls:
        replies += [Reply(calls=(SEND,)), Reply("On it.", calls=(SEND, Call("clock", {})))]
    stream = ReplyStream(question.prompt_format.reader(question.record), prompt, question.record.tools)
    return question, stream, replies


def assert_is_never_revised(stream, text):
    """Wherever the text ends, all that was sent before begins its reading."""
    content = reasoning = ""
    for end in range(len(text) + 1):
        so_far = stream.so_far(text[:end])
        for sent, now in ((content, so_far.content), (reasoning, so_far.reasoning)):
            assert now.startswith(sent) or sent.startswith(now), text[:end]
        content, reasoning = max(content, so_far.content, key=len), max(reasoning, so_far.reasoning, key=len)
        for cut in (False, True):
            whole = stream.whole(text[:end], cut=cut)
            assert whole.content.startswith(content) and whole.reasoning.startswith(reasoning), text[:end]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_reply_streams_before_its_end_and_reads_as_it_was_written(name):
    question, stream, replies = opened(name)
    for reply in replies:
        assert_is_never_revised(stream, text := written(question, reply))
        assert stream.whole(text, cut=False) == reply
        if not reply.calls and (reply.reasoning or name != "may stay open"):
            assert stream.so_far(text) == reply


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("count", [15, pytest.param(200, marks=pytest.mark.slow)])
def test_markup_in_any_order_is_never_revised(name, count):
    question, stream, replies = opened(name)
    texts, draw = [written(question, reply) for reply in replies], random.Random(0)
    tags = sorted({*re.findall(r"<[^<>\s]+>|\[/?[A-Z]+\]", "".join(texts)), "<think>", "</think>"})
    pieces = [*tags, *texts[1:], "<|im_start|>", "a", "b c", " ", "\n", "<", "[", "{"]
    for _ in range(count):
        assert_is_never_revised(stream, "".join(draw.choices(pieces, k=6)))


def allows(constraint, tokenizer, text):
    matcher = constraint()
    for token in [*tokenizer.encode(text), tokenizer.eos_token_id]:
        if not matcher.allowed()[token]:
            return False
        matcher.accept(token)
    return True


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("tags_are_tokens", [False, True])
def test_a_constraint_allows_what_the_template_writes_for_a_fitting_reply(name, tags_are_tokens):
    tokenizer = tiny_tokenizer()
    if tags_are_tokens:
        tokenizer.add_tokens(sorted({*re.findall(r"<[\w|/]+>|\[/?[A-Z]+\]", TEMPLATES[name])}))
    question, stream, replies = opened(name, tokenizer)
    constraints, layout = Constraints(tokenizer, len(tokenizer), [tokenizer.eos_token_id]), stream.layout

    def fits(constraint, reply):
        return allows(constraint, tokenizer, written(question, reply))

    thought, constraint = replies[-1].reasoning, constraints.json(None, layout)
    assert fits(constraint, Reply('{"a": 1}', thought)) and not fits(constraint, Reply("[1]", thought))
    if name in ("tags", "python"):
        with pytest.raises(SamplingError, match="no call can be enforced"):
            constraints.call(TOOLS, layout)
    elif question.record.tools:
        right, wrong = (Reply(calls=(call,)) for call in (SEND, Call("send", {"zip": 1})))
        either, free = constraints.json(None, layout, TOOLS), constraints.text_or_calls(TOOLS, layout)
        for constraint in (constraints.call(TOOLS, layout), either, free):
            assert fits(constraint, right) and not fits(constraint, wrong)
        assert (
            fits(either, Reply("{}")) and fits(free, Reply(TEXT)) and fits(free, Reply("So.", calls=(SEND,)))
        )
