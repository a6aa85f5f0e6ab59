"""A template with defaults, against the same template when it is given those values."""

import random

import pytest

from hp_models import PromptDefaults
from hp_testkit.tiny import CHATML, tiny_tokenizer

PIECES = [
    *"\"'\\\n\r\t {}%#-é😀\0\x1b\x7f\x85\u2028\ufeff`",
    *("{{ 1 }}", "{% endif %}", "-%}", "\\n", "\\u0041", "{#- hp: end of the defaults #}\n", "---\n"),
]
VARIABLES = "{{ mood }}|{{ more | tojson if more is defined }}|{{ documents }}|{{ eos_token }}|"
USER = [{"role": "user", "content": "Hi"}]


def texts(count):
    draw = random.Random(0)
    return ["".join(draw.choices(PIECES, k=8)) for _ in range(count)]


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


def rendered(tokenizer, template, chat, **variables):
    return tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False, **variables)


@pytest.mark.parametrize("opening", ["", "\n  spaces first", "  {% if true %}{% endif %}"])
def test_any_text_stays_text_and_is_read_back(opening, tokenizer):
    template = opening + VARIABLES + CHATML
    for text in texts(15):
        more = {text: [1, -2.5e-9, 1e22, None, {"on": True}]}
        defaults = PromptDefaults(text, {"mood": text, "more": more, "documents": [{}], "eos_token": "."})
        exported = defaults.put_into(template, tokenizer)
        chat = [{"role": "system", "content": text}, *USER]
        assert rendered(tokenizer, exported, USER) == rendered(
            tokenizer, template, chat, **defaults.variables
        )
        assert PromptDefaults.split(exported) == (defaults, template)


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_callers_own_values_win(role, tokenizer):
    template, chat = VARIABLES + CHATML, [{"role": role, "content": ""}, *USER]
    exported = PromptDefaults("Be brief.", {"mood": "calm", "no name": 1}).put_into(template, tokenizer)
    assert rendered(tokenizer, exported, chat, mood=None) == rendered(tokenizer, template, chat, mood=None)


def test_new_defaults_take_the_place_of_earlier_ones(tokenizer):
    first, second = PromptDefaults("One", {"mood": "calm"}).put_into(CHATML, tokenizer), PromptDefaults("Two")
    assert second.put_into(first, tokenizer) == second.put_into(CHATML, tokenizer)
    assert PromptDefaults().put_into(first, tokenizer) == CHATML


def test_defaults_that_were_edited_into_code_are_not_run(tokenizer):
    edited = PromptDefaults("One").put_into(CHATML, tokenizer).replace('"One"', "9 ** 9 ** 9")
    assert PromptDefaults.split(edited) == (PromptDefaults(), edited)


@pytest.mark.parametrize(
    "content",
    [
        "{% for part in m.content %}{{ part.text }}{% endfor %}",
        "{{ m.content if m.content is string else '(' + m.content[0].text + ')' }}",
    ],
)
def test_a_template_that_reads_parts_gets_the_system_prompt_as_one(content, tokenizer):
    template = "{% for m in messages %}{{ m.role }}: " + content + "\n{% endfor %}"
    chat = [{"role": role, "content": [{"type": "text", "text": role * 2}]} for role in ("system", "user")]
    exported = PromptDefaults("systemsystem").put_into(template, tokenizer)
    assert rendered(tokenizer, exported, chat[1:]) == rendered(tokenizer, template, chat)
