"""`serve`, as OpenAI's own client sees it. Tokens and log-probabilities are plain transformers'."""

import base64
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

import hp_vlm_sft
from hp_testkit import oracle, vision
from runs import command, train
from served import DOUBLE, GREETING, PARAMETERS, THOUGHT, server_of, user, wait_until

# The client deprecates /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
IDS = {"extra_body": {"return_token_ids": True}}
SCHEMA = {
    "type": "object",
    "properties": {"mood": {"enum": ["glad", "müde"]}, "part": {"$ref": "#/$defs/part"}},
    "required": ["mood", "part"],
    "additionalProperties": False,
    "$defs": {"part": PARAMETERS},
}


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.fixture(scope="module")
def server(taught):
    with server_of(taught, "generation.batch_size=4", "generation.max_new_tokens=200") as running:
        yield running


@pytest.fixture(scope="module")
def plain(taught):
    return oracle.load(taught), AutoTokenizer.from_pretrained(taught)


def greedy(model, ids, count, **inputs):
    found = model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False, **inputs)
    return found[0, len(ids) :].tolist()


def logprobs_of(model, prompt, ids):
    with torch.no_grad():
        return model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)


def parts_of(choice):
    message = choice.message
    calls = [(one.function.name, json.loads(one.function.arguments)) for one in message.tool_calls or ()]
    return message.content or "", getattr(message, "reasoning_content", ""), calls, choice.finish_reason


def streamed(server, messages, **options):
    """What the client's own accumulator makes of a stream."""
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.chat(messages, stream=True, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def test_health_and_models_answer_under_any_name(server, taught):
    assert server.ask(None, "/health", "GET")[0] == 200
    assert [model.id for model in server.client.models.list()] == [taught.name]
    assert server.client.models.retrieve("a/b").id == "a/b"
    assert server.ask({}, "/v1/responses")[1]["error"]["type"] == "invalid_request_error"


def test_a_chat_has_the_tokens_and_logprobs_of_transformers(server, plain):
    model, tokenizer = plain
    turns = [{"role": "system", "content": "Be very, very brief with me."}, *user("Why not?")]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    parts = [{"type": "text", "text": text} for text in ("Why ", "not?")]
    asked = [turns[0] | {"role": "developer"}, *user(parts)]
    reply = server.chat(asked, max_completion_tokens=9, logprobs=True, top_logprobs=3, **IDS)
    (choice,), ids = reply.choices, greedy(model, prompt, 9)
    assert (reply.prompt_token_ids, choice.token_ids) == (prompt, ids)
    expected, entries = logprobs_of(model, prompt, ids), choice.logprobs.content
    assert [one.logprob for one in entries] == pytest.approx(
        expected[range(len(ids)), ids].tolist(), abs=1e-4
    )
    likeliest = torch.tensor([[other.logprob for other in one.top_logprobs] for one in entries])
    torch.testing.assert_close(likeliest, expected.topk(3).values, atol=1e-4, rtol=0)
    usage = server.chat(asked, max_tokens=9, n=2).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), 2 * len(ids))
    assert reply.usage.prompt_tokens_details.cached_tokens < 16 <= usage.prompt_tokens_details.cached_tokens


def test_completions_take_texts_token_ids_and_lists_of_them(server, plain):
    model, tokenizer = plain
    texts = ["Wait", "It is"]
    prompts = tokenizer(texts)["input_ids"]
    expected = [greedy(model, prompt, 5) for prompt in prompts]
    for given in (texts, prompts):
        reply = server.complete(given, max_tokens=5, n=2, logprobs=2, **IDS)
        assert [choice.token_ids for choice in reply.choices] == [ids for ids in expected for _ in "ab"]
        assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
        assert (reply.choices[2].prompt_token_ids, reply.usage.prompt_tokens) == (prompts[1], 9)
    values, found = (
        logprobs_of(model, prompts[0], expected[0]).max(-1).values.tolist(),
        reply.choices[0].logprobs,
    )
    assert found.token_logprobs == pytest.approx(values, abs=1e-4)
    assert [max(top.values()) for top in found.top_logprobs] == pytest.approx(values, abs=1e-4)
    echoed = server.complete(prompts[0], max_tokens=5, echo=True).choices[0].text
    assert echoed == "Wait" + tokenizer.decode(expected[0], skip_special_tokens=True)


def test_a_seed_repeats_its_answers_and_no_seed_does_not(server):
    def draw(**options):
        reply = server.chat("?", n=3, temperature=5, max_tokens=12, **options, **IDS)
        return [tuple(choice.token_ids) for choice in reply.choices]

    assert draw(seed=1) == draw(seed=1) != draw(seed=2)
    assert len({*draw(), *draw()}) == 6
    assert len(set(draw(top_p=1e-6))) == 1


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("Hi", {}, (GREETING, THOUGHT, [], "stop")),
        ("Hi", {"stop": ["END", "dich!"]}, ("Grüß 🙂 <b> dich.", THOUGHT, [], "stop")),
        ("Hi", {"max_tokens": 9}, ("", "é", [], "length")),
        ("4?", {"tools": [DOUBLE]}, ("Wait.", "", [("double", {"x": 4})], "tool_calls")),
        ("Both", {"tools": [DOUBLE]}, ("", "", [("double", {"x": 4})] * 2, "tool_calls")),
        (
            "Both",
            {"tools": [DOUBLE], "parallel_tool_calls": False},
            ("", "", [("double", {"x": 4})], "tool_calls"),
        ),
    ],
)
def test_reasoning_calls_and_stop_strings_are_read_alike_whole_and_streamed(server, text, options, expected):
    assert parts_of(server.chat(text, **options).choices[0]) == expected
    assert parts_of(streamed(server, text, **options).choices[0]) == expected


def test_a_stream_comes_in_pieces_with_its_logprobs_and_usage(server):
    options = {"logprobs": True, "stream_options": {"include_usage": True}}
    with server.stepping:  # At full speed, so small a model may end before its first chunk is sent.
        stream = server.chat("Hi", stream=True, **options, **IDS)
        wait_until(lambda: server.dispatcher.step() or not server.dispatcher.places_taken)
    *chunks, last = stream
    choices, whole = [chunk.choices[0] for chunk in chunks], server.chat("Hi", **IDS)
    assert sum(bool(choice.delta.content) for choice in choices) > 1
    assert [token for choice in choices for token in choice.token_ids] == whole.choices[0].token_ids
    spelled = bytes(byte for choice in choices for one in choice.logprobs.content for byte in one.bytes)
    assert spelled.decode() == f"<think>{THOUGHT}</think>\n\n{GREETING}<|im_end|>"
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_sampled_bytes_stream_as_they_are_given_whole(server):
    options = {"n": 4, "temperature": 20, "seed": 3, "max_tokens": 40, "stop": ["ab", "e"]}
    whole = [parts_of(choice) for choice in server.chat("?", **options).choices]
    assert [parts_of(choice) for choice in streamed(server, "?", **options).choices] == whole
    texts = [""] * 4
    for chunk in server.complete("?", stream=True, **options):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in server.complete("?", **options).choices]


def test_a_call_and_its_result_go_back_to_the_model(server):
    message = server.chat("4?", tools=[DOUBLE]).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "8"}
    reply = server.chat([*user("4?"), message, result], tools=[DOUBLE])
    assert parts_of(reply.choices[0]) == ("It is 8.", "", [], "stop")


def test_tool_choice_and_strict_tools_are_enforced(server):
    eight = PARAMETERS | {"properties": {"x": {"const": 8}}}
    halve = {"type": "function", "function": {"name": "halve", "parameters": eight}}
    named = {"type": "function", "function": {"name": "halve"}}
    choice = server.chat("Hi", tools=[DOUBLE, halve], tool_choice=named).choices[0]
    assert parts_of(choice)[2:] == ([("halve", {"x": 8})], "tool_calls")
    assert parts_of(server.chat("4?", tools=[DOUBLE], tool_choice="required").choices[0])[0] == ""
    assert parts_of(server.chat("Hi", tools=[DOUBLE], tool_choice="none").choices[0])[0] == GREETING
    strict = {"type": "function", "function": {"name": "double", "parameters": eight, "strict": True}}
    content, _, calls, _ = parts_of(server.chat("4?", tools=[strict]).choices[0])
    assert content.startswith("Wait.") and calls[0] == ("double", {"x": 8})


def test_a_schema_or_a_choice_binds_the_answer_and_not_the_reasoning(server):
    class Answer(pydantic.BaseModel):
        mood: Literal["glad", "sad"]

    content, reasoning, _, reason = parts_of(server.chat("Hi", response_format=as_format(SCHEMA)).choices[0])
    jsonschema.validate(json.loads(content), SCHEMA)
    assert (reasoning, reason) == (THOUGHT, "stop")
    parsed = server.client.chat.completions.parse(model="m", messages=user("Hi"), response_format=Answer)
    assert isinstance(parsed.choices[0].message.parsed, Answer)
    reply = server.chat("Hi", response_format={"type": "json_object"}, max_tokens=40)
    assert reply.choices[0].message.content.startswith("{")
    for body in ({"structured_outputs": {"choice": ["já", "no"]}}, {"guided_choice": ["já", "no"]}):
        assert server.chat("Hi", extra_body=body).choices[0].message.content in ("já", "no")
        assert server.complete("?", extra_body=body).choices[0].text in ("já", "no")


BAD = [
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "wizard", "content": "a"}]}, "messages.0.role"),
    ({"messages": [{"role": "user"}]}, "needs content"),
    ({"messages": [*user("a"), {"role": "assistant", "content": "b"}]}, "last turn"),
    ({"messages": user("a" * 600)}, "context is 512"),
    ({"messages": user("\ufdd0")}, "U+FDD0"),
    ({"messages": user("\ud800")}, "Invalid JSON"),
    ({"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])}, "vision-language"),
    ({"temperature": -1}, "temperature"),
    ({"temperature": float("nan")}, "temperature"),
    ({"max_tokens": "5"}, "max_tokens"),
    ({"n": 13}, "12 fit"),
    ({"stop": [""]}, "stop"),
    ({"frequency_penalty": 0.5}, "frequency_penalty is not supported"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"reasoning_effort": "low"}, "does not read it"),
    ({"chat_template_kwargs": {"chat_template": "a"}}, "no template variable"),
    ({"tool_choice": "any"}, "tool_choice: Input should be"),
    ({"tool_choice": "required"}, "not in tools"),
    ({"response_format": as_format({"type": "colour"})}, "colour"),
    ({"response_format": as_format(SCHEMA), "guided_choice": ["a"]}, "Keep one"),
]


def test_a_bad_request_gets_a_400_that_names_its_fault(server):
    for change, words in BAD:
        status, body = server.ask({"messages": user("a")} | change)
        assert status == 400 and words in body["error"]["message"], (change, body)
        assert body["error"].keys() == {"message", "type", "param", "code"}
    for text in ("{", "[]", "[" * 100_000, b"\xff"):
        assert server.ask(text)[0] == 400
    for prompt in ("", [], [[]], [10**6], [-1], [1, "a"], [True]):
        with pytest.raises(openai.BadRequestError):
            server.complete(prompt)
    idle = {"frequency_penalty": 0.0, "logit_bias": {}, "user": "me", "seed": None, "tools": None}
    assert server.chat("Hi", **idle).choices[0].message.content == GREETING


def test_an_answer_ends_with_the_context(server):
    reply = server.complete([70] * 510, max_tokens=100, extra_body={"guided_choice": ["abcdefgh"]})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (512, "length")


def test_an_oversized_body_is_refused_before_it_has_come(server):
    assert server.ask(b"", **{"Content-Length": str(5 << 20)})[0] == 413
    assert server.ask(iter([b" " * (1 << 20)] * 5))[0] == 413


def test_a_web_page_cannot_drive_a_server_without_a_key(server):
    body = {"messages": user("Hi"), "max_tokens": 1}
    assert server.ask(body, Host="localhost:1")[0] == 200
    assert server.ask(body, Host="127.0.0.1.example")[0] == 403
    assert server.ask(body, **{"Content-Type": "text/plain"})[0] == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_at_once_and_a_client_that_leaves_frees_its_place(server, stream):
    dispatcher, body = server.dispatcher, {"prompt": "?", "n": 12, "stream": stream}
    with server.stepping:
        leaving = server.send(body | {"guided_choice": ["a" * 400]}, "/v1/completions")
        wait_until(lambda: dispatcher.places_taken == 12)
        dispatcher.step(1)
        with pytest.raises(openai.RateLimitError):
            server.chat("Hi")
        assert dispatcher.engine.unfinished == 12
        leaving.close()
        wait_until(lambda: not dispatcher.places_taken)
        dispatcher.step()
        assert not dispatcher.engine.unfinished
    assert server.chat("Hi").choices[0].message.content == GREETING


def test_requests_at_once_get_their_own_answers(server):
    def answer(text):
        return server.chat(text, temperature=3, seed=0, max_tokens=8, **IDS).choices[0].token_ids

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer, "abcdefgh")) == list(map(answer, "abcdefgh"))


def test_a_failed_step_fails_its_requests_and_the_server_goes_on(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("hp_sampling.engine.batch.Batch.step", lambda _: 1 / 0)
        with pytest.raises(openai.InternalServerError):
            server.chat("Hi")
        with pytest.raises(openai.APIError, match="division"):
            list(server.chat("Hi", stream=True))
    assert server.chat("Hi").choices[0].message.content == GREETING


def test_a_key_guards_the_api_and_the_commands_keys_are_the_defaults(models):
    keys = ("data.system=Hush", "generation.max_new_tokens=6", "generation.temperature=2")
    with server_of(models(), *keys, key="s3cret") as server:
        for headers in ({}, {"Authorization": "Bearer s3cre"}, {"Authorization": "Bearer é"}):
            assert server.ask({"messages": user("a")}, **headers)[0] == 401
            assert server.ask(None, "/v1/models", "GET", **headers)[0] == 401
        assert server.ask(None, "/health", "GET")[0] == 200
        reply = server.chat("a", n=2, seed=0, **IDS)
        assert "system\nHush" in server.dispatcher.engine.tokenizer.decode(reply.prompt_token_ids)
        assert (
            reply.usage.completion_tokens == 12 and reply.choices[0].token_ids != reply.choices[1].token_ids
        )
        with pytest.raises(openai.BadRequestError, match="data.tool_format=hermes"):
            server.chat("a", tools=[DOUBLE])


def test_the_command_refuses_before_it_loads_a_model(monkeypatch, capsys):
    monkeypatch.delenv("HP_SERVE_KEY", raising=False)
    assert command("serve", "absent", "--host", "0.0.0.0") == 2 and "HP_SERVE_KEY" in capsys.readouterr().err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert command("serve", "absent", "--port", taken.getsockname()[1]) == 2
    assert "--port 0" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert command("serve", "absent") == 2 and "pip install starlette uvicorn" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_serves_a_run_as_trained_and_ends_on_a_signal(config, number):
    train(config | {"data.system": "Hush", "training.train_iters": 1})
    keys = ("training.precision=bf16", "data.max_seq_len=100000")
    words = [sys.executable, "-m", "hp_text_sft", "serve", config["output_dir"], "--port", "0", *keys]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, env=os.environ | {"HP_SERVE_KEY": "s3cret"}, **pipes) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/v1", process.stdout.readline())[0]
            client = openai.OpenAI(base_url=url, api_key="s3cret", max_retries=0)
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="other").models.list()
            ask = partial(client.chat.completions.create, model="m", messages=user("a"))
            prompt = ask(max_tokens=1, **IDS).prompt_token_ids
            assert "Hush" in AutoTokenizer.from_pretrained(config["model.name_or_path"]).decode(prompt)
            next(stream := ask(stream=True, max_tokens=50_000, extra_body={"guided_choice": ["ab" * 10_000]}))
            process.send_signal(number)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
            said = "".join(process.communicate(timeout=20))
        finally:
            process.kill()
    assert process.returncode == 128 + number and "Traceback" not in said and "s3cret" not in said


@pytest.mark.slow
def test_a_model_that_runs_alone_streams_too(models):
    with server_of(models("bloom")) as server:
        assert server.dispatcher.engine.unbatched
        chunks = list(server.complete("a", stream=True, extra_body={"guided_choice": ["ab" * 50]}))
        assert len(chunks) > 2 and "".join(chunk.choices[0].text for chunk in chunks) == "ab" * 50


@pytest.mark.slow
def test_an_image_is_a_data_url_unless_the_command_line_allows_more(tmp_path):
    folder, root = vision.save_tiny_vlm(tmp_path / "vlm", "llava"), tmp_path / "images"
    root.mkdir()
    (image := vision.picture(32, 32)).save(file := io.BytesIO(), "PNG")
    for path in (root / "a.png", tmp_path / "outside.png"):
        path.write_bytes(file.getvalue())
    (root / "link.png").symlink_to(tmp_path / "outside.png")
    question, processor = {"type": "text", "text": "What?"}, AutoProcessor.from_pretrained(folder)
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = dict(
        processor.apply_chat_template(user([{"type": "image", "image": image}, question]), **options)
    )
    model = AutoModelForImageTextToText.from_pretrained(folder)
    expected, fetched = greedy(model, inputs.pop("input_ids")[0].tolist(), 6, **inputs), []

    class Files(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            fetched.append(self.path)

    def answer(server, url):
        turns = user([{"type": "image_url", "image_url": {"url": url}}, question])
        status, body = server.ask({"messages": turns, "max_tokens": 6, "return_token_ids": True})
        return body["choices"][0]["token_ids"] if status == 200 else status

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=root)) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        others = [f"http://127.0.0.1:{files.server_port}/a.png", str(root / "a.png"), f"file://{root}/a.png"]
        with server_of(folder, app=hp_vlm_sft.APP) as server:
            assert (
                answer(server, "data:image/png;base64," + base64.b64encode(file.getvalue()).decode())
                == expected
            )
            assert [answer(server, url) for url in [*others, "data:image/png;base64,AAAA"]] == [400] * 4
            assert not fetched
        with server_of(
            folder, "data.fetch_urls=true", f"data.media_root={root}", app=hp_vlm_sft.APP
        ) as server:
            assert [answer(server, url) for url in others] == [expected] * 3
            outside = ("../outside.png", "link.png", "..\\outside.png", str(tmp_path / "outside.png"))
            assert [answer(server, url) for url in outside] == [400] * 4
        files.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
)
def test_a_real_model_keeps_to_schemas_and_calls_tools_in_hermes_format(name):
    with server_of(name, "data.tool_format=hermes", "generation.max_new_tokens=48") as server:
        reply = server.chat("How do you feel? Answer in JSON.", response_format=as_format(SCHEMA))
        jsonschema.validate(json.loads(reply.choices[0].message.content), SCHEMA)
        options = {"tools": [DOUBLE], "tool_choice": "required"}
        ((called, arguments),) = parts_of(streamed(server, "Double 4.", **options).choices[0])[2]
        assert called == "double" and jsonschema.Draft202012Validator(PARAMETERS).is_valid(arguments)
        text, options = "Repeat this: 你好 🙂 Grüße", {"max_tokens": 16}
        assert parts_of(streamed(server, text, **options).choices[0]) == parts_of(
            server.chat(text, **options).choices[0]
        )
