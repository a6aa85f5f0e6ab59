import json
import socket

import pytest

from hp_sampling import Constraints, Prompt, Request, Sampler, SamplingError
from hp_testkit.tiny import VOCABULARY, tiny_model, tiny_tokenizer

WIDTH, STOPS, TOKENIZER = VOCABULARY + 61, [0, 2], tiny_tokenizer()
CONSTRAINTS = Constraints(TOKENIZER, WIDTH, STOPS)


@pytest.fixture(scope="module")
def sampler():
    return Sampler(tiny_model("llama", vocab_size=WIDTH), TOKENIZER, stop_token_ids=STOPS)


def after(constraint, text):
    matcher = constraint()
    for token in TOKENIZER.encode(text):
        matcher.accept(token)
    return matcher.allowed().nonzero()[:, 0].tolist()


def test_a_random_model_keeps_to_a_schema(sampler):
    items = {"type": "array", "items": {"type": "string", "maxLength": 3}, "minItems": 1, "maxItems": 2}
    schema = {"type": "object", "properties": {"é": items}, "required": ["é"], "additionalProperties": False}
    for one in sampler.sample([[5]], 12, 200, constraint=CONSTRAINTS.json(schema))[0]:
        ((key, texts),) = json.loads(one.text).items()
        assert key == "é" and len(texts) in (1, 2) and max(map(len, texts)) <= 3


def test_a_random_model_gives_each_choice_and_nothing_else(sampler):
    choices = ["a", "ab", '"\\\n\x7f', "🙂 /.*/"]
    (found,) = sampler.sample([[5]], 40, temperature=50, constraint=CONSTRAINTS.choice(choices))
    assert {one.text for one in found} == set(choices)


def test_stop_tokens_are_allowed_exactly_at_an_end():
    constraint, (b,) = CONSTRAINTS.choice(["a", "ab"]), TOKENIZER.encode("b")
    assert [after(constraint, text) for text in ("", "a", "ab")] == [
        TOKENIZER.encode("a"),
        [*STOPS, b],
        STOPS,
    ]
    assert b not in after(Constraints(TOKENIZER, WIDTH, [b]).json(), '{"')


def test_white_space_is_bounded():
    blanks = {*TOKENIZER.encode(" \n\t\r")}
    assert blanks & {*after(CONSTRAINTS.json(), "{\n  ")}
    assert not any(blanks & {*after(CONSTRAINTS.json(), text)} for text in ("{\n" + " " * 16, "{ ", "{}"))


def test_a_matcher_that_breaks_fails_only_its_own_request(sampler):
    def broken():
        (matcher := CONSTRAINTS.json()()).accept(TOKENIZER.encode("x")[0])
        return matcher

    good = CONSTRAINTS.choice(["yes"])
    (failed,), (other,) = (sampler.submit(Request(Prompt([5]), constraint=one)) for one in (broken, good))
    while sampler.unfinished:
        sampler.step()
    assert isinstance(failed.error, SamplingError) and other.completion().text == "yes"


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "colour"},
        {"type": "array", "uniqueItems": True},
        {"enum": []},
        {"$ref": "#"},
        {"a": {1}},
        [1],
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_at_once(schema):
    with pytest.raises(SamplingError, match="schema"):
        CONSTRAINTS.json(schema)


def test_a_reference_is_never_fetched(tmp_path):
    (file := tmp_path / "a.json").write_text('{"type": "null"}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for address in (file.as_uri(), f"http://127.0.0.1:{listener.getsockname()[1]}/a.json"):
            with pytest.raises(SamplingError, match="into the schema itself"):
                CONSTRAINTS.json({"$ref": address})
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
