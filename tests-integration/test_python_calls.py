"""What a notebook calls: `Result`, `evaluate` and `predict`, against plain transformers and the commands."""

import functools
import html
import math
import re
import sys
from statistics import fmean

import datasets
import pandas as pd
import pytest
import torch
import yaml
from transformers import AutoTokenizer

import hp_post_train
import hp_trainer
from hp_testkit import oracle
from hp_testkit.ranks import run_ranks
from hp_trainer import InputError
from hp_trainer.inference.local_model import LocalModel
from post_training import make_pairs
from runs import arguments, command, lines_of, nested, snapshot, train, write_lines

QUESTIONS = [chat[-2]["content"] for chat in oracle.make_chats(18, seed=5)]
FRAME = pd.DataFrame({"text": QUESTIONS, "category": ["yes", "no", "maybe"] * 6})
SHORT = {"generation.max_new_tokens": 6}


def letters(completions, **_):
    return [sum(map(ord, str(one))) % 13 / 12 for one in completions]


def greedy(folder, questions, limit=6):
    model, tokenizer, found = oracle.load(folder), AutoTokenizer.from_pretrained(folder), []
    for question in questions:
        turns = [{"role": "user", "content": question}]
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        new = model.generate(torch.tensor([ids]), max_new_tokens=limit, do_sample=False)[0, len(ids) :]
        stopped = new[-1].item() in torch.tensor(model.generation_config.eos_token_id)
        text = tokenizer.decode(new[:-1] if stopped else new)
        found.append({"answer": text, "finish_reason": "stop" if stopped else "length"})
    return found


def in_report(run):
    block = re.search(r'<div><p class="finding.*?</div>', (run / "report.html").read_text(), re.S)[0]
    return "\n".join(line.strip() for line in html.unescape(re.sub("<.*?>", "", block)).splitlines())


@pytest.fixture(scope="module")
def keys(models, tmp_path_factory):
    """The run samples and skips bad records, which `predict` must not."""
    return SHORT | {
        "output_dir": tmp_path_factory.mktemp("notebook") / "run",
        "model.name_or_path": models(),
        "data.source": FRAME[:6],
        "data.eval_source": FRAME[6:],
        "data.columns": {"user": "text", "assistant": "category"},
        "data.on_error": "skip",
        "eval.metrics": [letters, "chrf"],
        "generation.temperature": 1.5,
        "training.train_iters": 2,
        "checkpoint.export": True,
        "training.precision": "fp32",
        "training.device": "cpu",
        "optimizer.lr": 0.002,
        "metrics.tensorboard": False,
    }


@pytest.fixture(scope="module")
def result(keys):
    return train(keys)


def test_a_result_has_the_scores_the_history_and_the_reports_verdict(keys, tmp_path, capsys):
    events, run = [], tmp_path / "run"
    keys = keys | {"output_dir": run, "training.callbacks": events.append}
    result = train(keys)
    assert capsys.readouterr().out.endswith(f"\n\n{in_report(run)}\n") and result.verdict == in_report(run)
    assert result == events[-1] and result.history == lines_of(run / "metrics.jsonl")
    assert "history" not in repr(result)
    old, new = (
        letters([one["answer"] for one in lines_of(run / f"eval/step_00000{at}.jsonl")]) for at in "02"
    )
    assert list(result.scores) == ["letters", "chrf"] and result.scores["letters"] == pytest.approx(
        fmean(new)
    )
    better, worse = sum(map(float.__gt__, new, old)), sum(map(float.__lt__, new, old))
    count = better + worse
    p = sum(math.comb(count, k) for k in range(count + 1) if abs(2 * k - count) >= abs(better - worse))
    assert better != worse
    assert (
        f"improved {better} and worsened {worse} (paired sign test: p = {p / 2**count:.3f})" in result.verdict
    )

    before, again = snapshot(run), train(keys)
    assert capsys.readouterr().out.endswith(f"\n\n{result.verdict}\n") and snapshot(run) == before
    assert (again.scores, again.history, again.verdict) == (result.scores, result.history, result.verdict)
    # A run that pauses has no verdict to print, and the scores of an earlier step are not its own.
    paused = train(keys | {"training.train_iters": 4, "training.stop_at_step": 3, "training.eval_epochs": 0})
    assert "Next:" not in capsys.readouterr().out and paused.scores == {}


def test_predict_gives_transformers_greedy_answers_in_order(result):
    asked = [
        QUESTIONS[7],
        QUESTIONS[0],
        QUESTIONS[7],
        "README.md",
        QUESTIONS[12],
    ]  # The second was trained on.
    state, expected = torch.get_rng_state(), greedy(result.model_dir, asked)
    assert len({one["answer"] for one in expected}) > 2
    torch.set_rng_state(state)
    assert hp_trainer.predict(result.output_dir, asked, **{"generation.batch_size": 1}) == expected
    assert torch.equal(state, torch.get_rng_state())
    frame = pd.DataFrame({"text": asked, "category": ["yes", None, "no", "no", "no"]})
    found = hp_trainer.predict(result.output_dir, frame, generation={"max_new_tokens": 3})
    assert found == greedy(result.model_dir, asked, 3)


@pytest.mark.slow
def test_predict_takes_every_kind_of_data(result, tmp_path):
    frame, expected = FRAME[4:8], greedy(result.model_dir, QUESTIONS[4:8])
    rows, data_set = frame.to_dict("records"), datasets.Dataset.from_pandas(frame)
    first, second = write_lines(tmp_path / "a.jsonl", rows[:1]), tmp_path / "b c.csv"
    frame[1:].to_csv(second, index=False)
    turns = [[{"role": "user", "content": text}] for text in frame.text]
    kinds = [rows, frame[["text"]], data_set, data_set["text"], frame.text, frame.text.to_numpy(), turns]
    kinds += [iter(frame.text), [str(first), str(second)], [{"source": first}, frame[1:]]]
    for data in kinds:
        assert hp_trainer.predict(str(result.output_dir), data) == expected, data
    own = yaml.safe_load((result.output_dir / "config.yaml").read_text())["data"]["source"]
    assert hp_trainer.predict(result.output_dir, own)[4:] == expected[:2]
    assert hp_trainer.predict(result.model_dir, list(frame.text), **SHORT) == expected


@pytest.mark.parametrize(
    ("data", "given", "message"),
    [
        (["a", None], {}, r"data\[1\] is None"),
        (pd.Series(["a", "b", " "]), {}, r"data\[2\] is ' '"),
        ([{"text": "a"}, {"other": "b"}], {}, r"(?s)data\[1\](?!.*skip)"),
        (pd.DataFrame({"text": ["a", None]}), {}, r"data\[1\]: text is missing"),
        ([{"text": "a"}, {"text": " "}], {}, r"data\[1\]: the \w+ is empty"),
        ([{"question": "a"}, {"question": None}], {"data.columns": {}}, r"data\[1\]: the \w+ is empty"),
        (["a", "b c " * 5000], {}, r"data\[1\]: it has [\d,]+ tokens"),
        (["a"], {"data.on_error": "skip"}, "would shift the answers"),
        (["a"], {"max_new_tokens": 8}, "generation.max_new_tokens"),
        (["absent.jsonl"], {}, "no such file"),
        ("What is it?", {}, "put a question in a list"),
        ({"text": "a"}, {}, "Put a record in a list"),
        ([], {}, "no records"),
        (None, {}, "data is None"),
    ],
)
def test_predict_names_what_it_cannot_answer_before_weights_load(data, given, message, result, monkeypatch):
    monkeypatch.delattr(LocalModel, "load")
    with pytest.raises(InputError, match=message):
        hp_trainer.predict(result.output_dir, data, **given)


@pytest.mark.slow
def test_evaluate_returns_what_the_command_prints(result, evaluate, tmp_path, capsys):
    run, frame, keys = result.output_dir, FRAME[4:10], {"generation.temperature": 0}
    file = write_lines(tmp_path / "test.jsonl", frame.to_dict("records"))
    printed, _ = evaluate(run, "--data", file, f"eval.metrics=[{__file__}:letters,chrf]", *arguments(keys))
    found = hp_trainer.evaluate(run, frame, eval={"metrics": [letters, "chrf"]}, **keys)
    assert capsys.readouterr().out == ""
    assert found | {"answers": ""} == printed | {"answers": ""} and found["trained_on"] == 2
    answers = [one["answer"] for one in greedy(result.model_dir, QUESTIONS[6:10])]
    assert [line["answer"] for line in lines_of(found["answers"])] == answers
    assert found["scores"]["letters"]["value"] == pytest.approx(fmean(letters(answers)))
    own = hp_trainer.evaluate(run, base=False, **{"eval.metrics": letters})
    assert own["records"] == 12 and set(own["scores"]["letters"]) == {"value", "low", "high", "records"}


@pytest.mark.slow
def test_eval_ends_on_the_reports_verdict(result, capsys):
    assert command("eval", result.output_dir, "eval.max_records=2") == 0
    assert capsys.readouterr().out.endswith(f"\n\n{in_report(result.output_dir)}\n")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda result: hp_trainer.evaluate(result), "result.output_dir"),
        (lambda result: hp_trainer.evaluate(result.output_dir, []), "no records"),
        (lambda result: hp_trainer.evaluate(result.model_dir), "in the argument `data`"),
        (lambda result: hp_trainer.evaluate(result.output_dir, ["a"]), r"data\[0\]"),
    ],
)
def test_evaluate_refuses_before_weights_load(call, message, result, monkeypatch):
    monkeypatch.delattr(LocalModel, "load")
    with pytest.raises(InputError, match=message):
        call(result)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dpo", "grpo"])
def test_post_training_ends_on_the_verdict_and_has_both_calls(method, keys, tmp_path, capsys):
    run, keys = tmp_path / "run", keys | {"generation.temperature": None, "output_dir": tmp_path / "run"}
    if method == "dpo":
        pairs = make_pairs(10)
        keys |= {"data.source": pairs[:4], "data.eval_source": pairs[4:], "data.columns": {}}
    else:
        keys |= {"grpo.rewards": [letters], "grpo.group_size": 2, "eval.metrics": []}
    for _ in ("trains", "is finished"):
        result = hp_post_train.train(nested(keys))
        assert capsys.readouterr().out.endswith(f"\n\n{in_report(run)}\n")
        assert "letters went from" in result.verdict and "paired sign test" in result.verdict
    given = {"grpo.rewards" if method == "grpo" else "eval.metrics": [letters]}
    found = hp_post_train.evaluate(run, **given)
    assert found["scores"]["letters"]["value"] == pytest.approx(result.scores["letters"])
    for package, given in ((hp_post_train, {}), (hp_post_train, {"temperature": 0}), (hp_trainer, {})):
        assert package.predict(run, QUESTIONS[:3], generation=given) == greedy(
            result.model_dir, QUESTIONS[:3]
        )


@pytest.mark.slow
def test_all_ranks_get_the_scores_of_the_best_step(keys, tmp_path):
    keys = keys | {"output_dir": tmp_path, "checkpoint.export": "best", "training.eval_steps": 1}
    keys |= {"training.train_iters": 3, "checkpoint.best_metric": "eval/letters"}
    first, second = run_ranks(2, functools.partial(train, keys))
    logged = [line["eval/letters"] for line in first.history[1:]]
    assert first == second and first.scores["letters"] == pytest.approx(max(logged))


@pytest.mark.slow
def test_a_kernels_stream_gets_bars(keys, tmp_path, capsys, monkeypatch):
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "pub_thread", None, raising=False)
    hp_trainer.predict(train(keys | {"output_dir": tmp_path, "eval.metrics": []}).output_dir, ["a"])
    said = capsys.readouterr()
    assert "\rstep 2/2 |" in said.out and "grad norm" not in said.out and "\rthe model: " in said.err
