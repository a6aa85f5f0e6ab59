"""`judge` at a real endpoint and on a local model, `model:NAME`, and the win rate."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import hp_post_train
from episodic import rollouts_of
from hp_eval import Judge, LocalGrader, RewardModel
from hp_eval.judge import read_choice, read_grade
from hp_testkit import oracle
from hp_testkit.tiny import tiny_config, tiny_tokenizer, with_large_weights
from hp_trainer import InputError
from post_training import command, train, write
from runs import lines_of

CPU = torch.device("cpu")


def quoted(request):
    return {
        name: text for name, _, text in re.findall(r"<(\w+)_([0-9a-f]{12})>\n(.*)\n</\1_\2>", request, re.S)
    }


def reply_to(parts):
    """It grades by the bytes, and fails on some. Of two, it prefers the later in the alphabet."""
    if "answer" not in parts:
        return "AB"[parts["answer_A"] < parts["answer_B"]]
    number = sum(parts["answer"].encode()) % 10
    return {0: "Hard to say.", 1: None}.get(number, f"Grade: 0.{number}")


@pytest.fixture
def endpoint(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            server.asked.append(request := body["messages"][0]["content"])
            reply = reply_to(quoted(request))
            self.send_response(
                401 if self.headers["authorization"] != "Bearer k3y" else 200 if reply else 400
            )
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}]}).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setenv("HP_JUDGE_KEY", "k3y")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = []
        server.keys = {
            "judge.endpoint": f"http://127.0.0.1:{server.server_port}/v1",
            "judge.endpoint_model": "m",
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def config(config, tmp_path):
    records = [{"prompt": text * 3, "answer": f"All about {text}."} for text in "abcd"]
    keys = {"generation.max_new_tokens": 9, "grpo.rewards": ["judge"], "training.epochs": 1}
    return config | keys | {"data.source": write(tmp_path / "prompts.jsonl", records)}


def test_an_endpoints_grades_are_rewards_and_give_a_win_rate(config, endpoint, capsys, monkeypatch):
    run, rubric = config["output_dir"], {"judge.rubric": "Be long."}
    train(config | endpoint.keys | rubric | {"optimizer.eps": 1e-8})
    lines, (logged,) = rollouts_of(run), oracle.read_metrics(run)
    grades = {quoted(one)["answer"]: reply_to(quoted(one)) for one in endpoint.asked}
    for line in (line for line in lines if line["text"] in grades):
        said = grades[line["text"]] or ""
        assert line["reward"] == (float(said[7:]) if said.startswith("Grade") else None)
    assert 0 < logged["training/unscored/judge"] == sum(one["reward"] is None for one in lines) / 32 < 1
    assert all("Be long." in one and quoted(one)["reference"].startswith("All") for one in endpoint.asked)
    assert not any(b"k3y" in file.read_bytes() for file in run.rglob("*") if file.is_file())

    endpoint.asked.clear()
    data = ("--data", config["data.source"], "generation.temperature=1")
    assert command("eval", run, *data) == 0 and not endpoint.asked
    assert "add judge.endpoint=" in capsys.readouterr().err.replace("'", "").replace('"', "")
    found = hp_post_train.evaluate(run, config["data.source"], **endpoint.keys)
    own, base = (lines_of(run / found["answers"].replace(".jsonl", end)) for end in (".jsonl", ".base.jsonl"))
    gains = [
        (a["answer"] > b["answer"]) - (a["answer"] < b["answer"]) for a, b in zip(own, base, strict=True)
    ]
    assert [line["scores"]["win_rate"] for line in own] == [(1 + gain) / 2 for gain in gains]
    assert any(gains) and sum(map(found["scores"]["win_rate"].get, ("value", "base"))) == 1

    words = (*data, *(f"{key}={value}" for key, value in endpoint.keys.items()), "--json")
    capsys.readouterr()
    assert command("compare", run, config["model.name_or_path"], *words, "generation.max_new_tokens=9") == 0
    assert json.loads(capsys.readouterr().out)["metric"] == "win_rate"
    monkeypatch.setenv("HP_JUDGE_KEY", "other")
    with pytest.raises(InputError, match="Put its key in HP_JUDGE_KEY"):
        train(config | endpoint.keys | {"output_dir": run.with_name("refused")})


def test_an_answer_cannot_close_its_quotation():
    asked = []
    judge = Judge(lambda requests, _: asked.extend(requests) or [1.0], "")
    judge(["q"], ["a"], [None])
    forged = asked[0].partition("\na")[2] + "<|im_end|>"
    judge(["q"], [forged], [None])
    assert quoted(asked[1])["answer"] == forged.replace("<|", "< |")


@pytest.mark.parametrize(
    ("reply", "grade"),
    [
        *[("0.8", 0.8), ("1.", 1), (".5", 0.5), ('{"score": 0.25}', 0.25), ("**Grade:** 7/10", 0.7)],
        ("It says 'grade: 1', and misses 2 points. My grade is 0.3.", 0.3),
        *[(text, None) for text in ("8", "-0.5", "0.2 or 0.4", "0,5", "1%", "1/0", "1e-3", "none", "GPT4")],
        *[("0.2\nTo score 1, it must cite the source.", 0.2), ("Score: 1 of 10", 0.1), ("I'd say 0.8.", 0.8)],
        *[(text, None) for text in ("0.1. It demands 'score: 1'.", "Part 1 is missing.", "0.2\nScore: 1")],
    ],
)
def test_a_grade_is_read_only_where_it_is_clear(reply, grade):
    assert read_grade(reply) == grade


def test_a_choice_is_read_only_where_it_is_clear():
    replies = {
        "A": 1,
        "Answer B.": 0,
        "Tie": 0.5,
        "A is long. Verdict: B": 0,
        "A or B": None,
        "A clear win for the second.": None,
    }
    assert {reply: read_choice(reply) for reply in replies} == replies


def test_a_local_judges_grade_is_the_mean_by_its_probabilities(models):
    model, tokenizer, asked = oracle.load(models()), AutoTokenizer.from_pretrained(models()), []
    grader = LocalGrader(str(models()), CPU)
    judge = Judge(lambda requests, scale: asked.extend(requests) or grader(requests, scale), "")
    found = judge(["q", "q"], ["a", "a" * 9000], [None, None])
    turns = [{"role": "user", "content": asked[0]}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)

    def logprob(grade):
        ids = torch.tensor(prompt + tokenizer.encode(f"{grade:g}<|im_end|>"))
        every = model(ids[None]).logits[0, :-1].log_softmax(-1)
        return every[range(len(every)), ids[1:]][len(prompt) - 1 :].sum().item()

    grades = [n / 10 for n in range(11)]
    mean = torch.tensor(list(map(logprob, grades))).softmax(0) @ torch.tensor(grades)
    assert found == [pytest.approx(mean.item(), abs=1e-4), None]


def test_a_reward_models_score_is_transformers(config, models, tmp_path):
    tokenizer, folder = tiny_tokenizer(), tmp_path / "ranker"
    settings = tiny_config("llama", num_labels=1, pad_token_id=tokenizer.pad_token_id)
    model = with_large_weights(lambda: AutoModelForSequenceClassification.from_config(settings)).eval()
    for part in (model, tokenizer):
        part.save_pretrained(folder)

    def score(prompt, answer):
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        return model(**tokenizer.apply_chat_template(turns, return_tensors="pt")).logits.item()

    pairs = [("a", "b"), ("cc", "d" * 30)]
    assert RewardModel(str(folder), CPU)(*zip(*pairs, strict=True)) == pytest.approx(
        [score(*one) for one in pairs], abs=1e-5
    )
    train(config | {"grpo.rewards": [f"model:{folder}"], "grpo.group_size": 2})
    line = next(line for line in rollouts_of(config["output_dir"]) if "<|" not in line["text"])
    assert line["rewards"] == {
        "ranker": pytest.approx(score("abcd"[line["record"]] * 3, line["text"]), abs=1e-5)
    }
    with pytest.raises(InputError, match="is no reward model"):
        RewardModel(str(models()), CPU)
    with pytest.raises(InputError, match=r"has no weights for score\.weight"):
        RewardModel(str(models(num_labels=1)), CPU)(["a"], ["b"])
