"""Calls and reasoning reach a template in the form that it reads, in training and in `template_messages`."""

import re

import pytest
from loading import TOOL, calling, learned, load, plain_ids, tokens_of, turns, write
from styles import tokenizer_with

from hp_data import DataError, read_records, template_messages

NAME, JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"


def writing(call=NAME + JSON, text="{{ m.content }}", result=""):
    return tokenizer_with(
        "{% for m in messages %}<|im_start|>{{ m.role }}:"
        f"{{% if m.role == 'tool' %}}{result}{{% endif %}}{text}"
        f"{{% for c in m.tool_calls or [] %}}({call}){{% endfor %}}</s>{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )


def two_calls(*ids):
    """Two calls in one turn. With ids, their results come in the other order."""
    calls = [calling({"at": city})["tool_calls"][0] for city in ("Köln", "Ulm")]
    results = [{"role": "tool", "content": text} for text in ("wet", "dry")]
    for call, result, call_id in zip(calls, results, ids, strict=False):
        call["id"] = result["tool_call_id"] = call_id
    asking = {"role": "assistant", "content": "", "tool_calls": calls}
    return [*turns("q"), asking, *(results[::-1] if ids else results), {"role": "assistant", "content": "a"}]


def trained_text(chat, tokenizer, folder):
    """Return the one sample's text, having checked that `template_messages` gives the same tokens."""
    ((ids, _),) = tokens_of(load([chat], tokenizer))
    (record,) = read_records(write(folder / "chat.jsonl", [{"messages": chat}]))
    assert plain_ids(tokenizer, template_messages(tokenizer, record.messages)) == ids
    return tokenizer.decode(ids)


@pytest.mark.parametrize("arguments", ["{{ '' + c.function.arguments }}", "{{ c.function.arguments }}", JSON])
def test_arguments_are_learned_as_json_whichever_form_the_template_takes(arguments, tmp_path):
    text = trained_text(two_calls(), writing(NAME + arguments), tmp_path)
    assert '(weather{"at": "Köln"})(weather{"at": "Ulm"})</s>' in text


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ((), ("functions.weather:0", "functions.weather:1")),
        (("c7", "c8"), ("functions.weather:0", "functions.weather:1")),
        (("weather#7", "weather#8"), ("weather#7", "weather#8")),
    ],
)
def test_an_id_that_stands_for_the_name_holds_it(given, written, tmp_path):
    tokenizer = writing("{{ c.id }}" + JSON, result="{{ m.tool_call_id }}=")
    text = trained_text(two_calls(*given), tokenizer, tmp_path)
    assert f'({written[0]}{{"at": "Köln"}})({written[1]}{{"at": "Ulm"}})' in text
    assert f"{written[0]}=wet" in text
    assert f"{written[1]}=dry" in text


@pytest.mark.parametrize("given", [(), ("call_first_one", "call_second_one"), ("abcdefgh1", "abcdefgh2")])
def test_ids_and_names_that_a_template_insists_on_are_made_up(given, tmp_path):
    call = "{{ raise_exception('bad id') if c.id | length != 9 }}{{ c.id }} " + NAME + JSON
    tokenizer = writing(call, result="{{ m.name + ' ' + m.tool_call_id }}=")
    text = trained_text(two_calls(*given), tokenizer, tmp_path)
    first, second = re.findall(r"\((\w{9}) weather", text)
    assert first != second
    assert f"weather {first}=wet" in text
    assert f"weather {second}=dry" in text
    assert ((first, second) == given) == ("abcdefgh1" in given)


PARTS = "{% for p in m.content %}{{ '~' + p.thinking + '~' if p.thinking else p.text }}{% endfor %}"


@pytest.mark.parametrize(
    "text",
    [
        "{{ '~' + m.thought + '~' if m.thought }}{{ m.content }}",
        "{% if m.content is string %}{{ m.content }}{% else %}" + PARTS + "{% endif %}",
        PARTS,
    ],
    ids=["another field", "a part", "parts only"],
)
def test_reasoning_goes_where_the_template_reads_it(text, tmp_path):
    chat = turns("q1", "a1", "q2", "a2")
    chat[1]["reasoning_content"] = "r"
    assert "user:q1</s><|im_start|>assistant:~r~a1</s>" in trained_text(chat, writing(text=text), tmp_path)


def test_the_advice_for_a_template_without_a_list_of_tools_works():
    tokenizer, chat = writing(), [*turns("q"), calling({})]
    with pytest.raises(DataError, match="(?s)drops the list of tools.*describe the tools in the system"):
        load([{"messages": chat, "tools": [TOOL]}], tokenizer)
    dataset = load([[{"role": "system", "content": str(TOOL)}, *chat]], tokenizer)
    assert learned(dataset, tokenizer) == [["(weather{})</s>"]]
