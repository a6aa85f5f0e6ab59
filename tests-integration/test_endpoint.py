"""`eval --endpoint`, against a server on this machine that misbehaves as real ones do."""

import gzip
import json
import re
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from signal import SIGINT

import pytest

from hp_sampling.clients.api import ApiClient
from runs import command, snapshot, train, write_lines

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]


def answer(content, reason="stop", **more):
    return 200, {"choices": [{"message": {"content": content, **more}, "finish_reason": reason}]}


def calling(x):
    return {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"x": x}}}],
    }


class Handler(BaseHTTPRequestHandler):
    def send(self, status, content, headers=None):
        self.send_response(status)
        for header in (headers or {}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    def do_GET(self):
        self.server.headers.append(str(self.headers))
        key = self.headers["Authorization"]
        self.send(*(401, f"not {key}") if key == "Bearer wr0ng" else (200, {"data": [{"id": "mine"}]}))

    def do_POST(self):
        self.server.headers.append(str(self.headers))
        self.server.requests.append(
            request := json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        )
        if reply := self.server.reply(request):  # Otherwise the connection drops.
            self.send(*reply)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """It echoes the question, until a test gives it another `reply`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("HP_API_KEY", raising=False)
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.url, httpd.requests, httpd.headers = f"http://127.0.0.1:{httpd.server_port}", [], []
        httpd.reply = lambda request: answer(request["messages"][-1]["content"])
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield httpd
        httpd.shutdown()


@pytest.fixture
def words(models, server, tmp_path):
    rows = [{"question": label, "answer": label} for label in ("red", "green", "blue")]
    return [models(), "--data", write_lines(tmp_path / "labels.jsonl", rows), "--endpoint", server.url]


def test_a_run_is_asked_as_it_was_trained_and_the_key_is_kept_nowhere(
    config, words, server, evaluate, monkeypatch, capsys
):
    keys = {"data.system": "Hi", "model.chat_template_kwargs": {"mood": 1}, "training.train_iters": 1}
    run = train(config | keys).output_dir
    monkeypatch.setenv("HP_API_KEY", "wr0ng")
    assert command("eval", run, *words[1:]) == 2
    said = capsys.readouterr().err
    assert "401" in said and "HP_API_KEY" in said and "wr0ng" not in said
    monkeypatch.setenv("HP_API_KEY", "s3cret")
    found, _ = evaluate(run, *words[1:], "generation.max_new_tokens=6")
    assert [found["scores"]["accuracy"][key] for key in ("base", "value")] == [0, 1]
    expected = {"model": "mine", "temperature": 0, "max_tokens": 6, "chat_template_kwargs": {"mood": 1}}
    assert all(r.items() >= expected.items() and r["messages"][0]["content"] == "Hi" for r in server.requests)
    assert "Bearer s3cret" in server.headers[-1]
    assert not any(b"s3cret" in file.read_bytes() for file in snapshot(run))


def test_what_is_meant_for_openai_goes_nowhere_else(words, server, evaluate, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private\nAuthorization: Bearer private")
    evaluate(*words)
    assert len(server.headers) == 4 and not any("private" in h or "Bearer" in h for h in server.headers)
    # Making a client sends nothing.
    hosts = [
        "https://api.openai.com",
        "http://api.openai.com",
        "https://api.openai.com.example",
        "https://xapi.openai.com",
    ]
    assert [ApiClient(host, "HP_API_KEY")._key for host in hosts] == ["private", "", "", ""]


def test_passing_faults_are_tried_again_when_the_server_says(words, server, evaluate, monkeypatch):
    faults, echo, waits = [(500, "oops"), None, (429, "busy", {"Retry-After": "30"})], server.reply, []
    server.reply = lambda request: faults.pop() if faults else echo(request)
    real = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: waits.append(seconds) or real(min(seconds, 0.1)))
    assert evaluate(*words)[0]["scores"]["accuracy"]["value"] == 1
    assert len(server.requests) == 6 and max(waits) == pytest.approx(30, abs=1)


def test_parameters_that_a_reasoning_model_refuses_are_left_out(words, server, evaluate):
    def reply(request, echo=server.reply):
        if "max_tokens" in request:
            return 400, {"error": {"message": "'max_tokens' is not supported. Use 'max_completion_tokens'."}}
        return (400, {"error": {"param": "temperature"}}) if "temperature" in request else echo(request)

    server.reply = reply
    assert evaluate(*words)[0]["scores"]["accuracy"]["value"] == 1
    assert (
        all("max_completion_tokens" in r for r in server.requests) and "refuses temperature" in evaluate.said
    )


@pytest.mark.parametrize(
    ("reply", "text", "reason", "said"),
    [
        (answer([{"type": "thinking", "thinking": "x"}, {"type": "text", "text": "red"}]), "red", "stop", ""),
        (answer("red\ud83d"), "red?", "stop", ""),
        (answer(None, "content_filter"), "", "refused", "refused 3 of 3"),
        (answer(None, refusal="No."), "", "refused", "refused 3 of 3"),
        (answer("", reasoning_content="red"), "", "stop", "3 of 3 answers of the server are empty"),
        (answer("re", "length"), "re", "length", "3 of 3 answers of the server were cut off"),
    ],
)
def test_each_form_of_a_reply_is_read(reply, text, reason, said, words, server, evaluate):
    server.reply = lambda _: reply
    lines = evaluate(*words)[1]
    assert {(line["answer"], line["finish_reason"]) for line in lines} == {
        (text, reason)
    } and said in evaluate.said


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        ((400, "no such thing"), "answers 400 .*no such thing"),
        ((200, {"error": {"message": "out of credit"}}), "out of credit"),
        ((200, b"[" * 100_000), "no JSON object"),
        ((200, {"choices": []}), "holds no answer"),
        ((307, "", {"Location": "/elsewhere"}), "answers 307 .*elsewhere"),
        ((200, gzip.compress(b" " * (5 << 20)), {"Content-Encoding": "gzip"}), "over the limit of 4 MiB"),
    ],
    ids=range(6),
)
def test_a_lasting_fault_is_one_error_and_keeps_the_answers(reply, said, words, server, capsys, monkeypatch):
    monkeypatch.setattr("hp_eval.endpoint._AT_ONCE", 1)
    server.reply = lambda r, echo=server.reply: reply if r["messages"][-1]["content"] == "blue" else echo(r)
    assert command("eval", *words) == 1
    error = capsys.readouterr().err
    assert (
        re.search(f"keeps the 2 answers so far\nerror: .*line 3: .*{said}", error)
        and "Traceback" not in error
    )


def test_every_call_of_a_conversation_is_asked_with_ids_and_scored_in_parts(
    config, server, evaluate, tmp_path
):
    result, done = (
        {"role": "tool", "content": "ok"},
        {"role": "assistant", "content": "All is done now, I think."},
    )
    turns = [{"role": "user", "content": "Go."}, calling(1), result, calling(2), result, done]
    file = write_lines(tmp_path / "calls.jsonl", [{"messages": turns, "tools": TOOLS}])
    server.reply = lambda _: answer(None, tool_calls=[{"function": {"name": "f", "arguments": '{"x": 1}'}}])
    words = [config["model.name_or_path"], "--data", file, "data.tool_format=hermes", "--endpoint"]
    found, lines = evaluate(*words, f"{server.url}/v1/")
    means = {name: (score["value"], score["records"]) for name, score in found["scores"].items()}
    assert len(lines) == 3 and means.pop("chrf")[1] == 1
    # The third call is where text is due.
    parts = {
        "call_match": (1 / 3, 3),
        "name_match": (2 / 3, 3),
        "arguments_match": (0.5, 2),
        "call_valid": (1, 2),
    }
    assert means == {f"tool_{name}": score for name, score in parts.items()}
    _, *calls = max((request["messages"] for request in server.requests), key=len)
    ids = [turn.get("tool_call_id") or turn["tool_calls"][0]["id"] for turn in calls]
    assert ids[0] == ids[1] != ids[2] == ids[3]


def test_one_ctrl_c_ends_the_command_while_requests_hang(words, server):
    asked, released = threading.Event(), threading.Event()
    server.reply = lambda _: asked.set() or (released.wait(120) and None)
    with subprocess.Popen(
        [sys.executable, "-m", "hp_text_sft", "eval", *words], stderr=subprocess.PIPE
    ) as run:
        try:
            assert asked.wait(100)
            run.send_signal(SIGINT)
            assert run.wait(60) == 130 and run.stderr.read().endswith(b"interrupted\n")
        finally:
            released.set()
