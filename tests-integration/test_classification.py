"""A spreadsheet of labels, from `train` with no keys to `predict`, `eval`, `chat` and `serve`."""

import csv
import json
import shlex
from collections import Counter

import pytest
import torch

import hp_trainer
from labelled import LETTERS, labelled_rows, plain_logprobs, write_sheet
from runs import command, lines_of, train
from served import server_of

LABELS, TEST = sorted(LETTERS), labelled_rows(18, seed=1)
TEXTS = [text for text, _ in TEST]


@pytest.fixture(scope="module")
def run(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    rows = labelled_rows(90)
    rows[0] = rows[0][0], "Pay."
    keys = ("optimizer.lr=0.01", "training.epochs=3", "training.precision=fp32", "data.eval_fraction=0.3")
    data = write_sheet(folder / "tickets.csv", rows)
    assert command("train", "--model", models(), "--data", data, "--out", folder / "run", *keys) == 0
    return folder / "run"


@pytest.fixture(scope="module")
def expected(run):
    step = json.loads((run / "run.json").read_text())["exported_step"]
    temperature = json.loads((run / "labels.json").read_text())["temperatures"][str(step)]
    assert temperature != 1
    return (plain_logprobs(run / "model", TEXTS, LABELS) / temperature).softmax(-1)


def shares_of(answers):
    return torch.tensor([[answer["probabilities"][label] for label in LABELS] for answer in answers])


def test_predict_and_chat_give_plain_transformers_probabilities_at_the_runs_temperature(
    run, expected, tmp_path
):
    answers = hp_trainer.predict(run, TEXTS)
    torch.testing.assert_close(shares_of(answers), expected, atol=2e-5, rtol=0)
    assert [one["answer"] for one in answers] == [LABELS[at] for at in expected.argmax(-1)]
    assert [one["confidence"] for one in answers] == pytest.approx(expected.amax(-1).tolist(), abs=2e-5)
    data = write_sheet(tmp_path / "new.csv", [(text,) for text in TEXTS], ("id", "Customer message"))
    for _ in range(2):  # It may replace its own answers.
        assert command("chat", run, "--data", data, "--to", tmp_path / "answers.jsonl") == 0
    torch.testing.assert_close(shares_of(lines_of(tmp_path / "answers.jsonl")), expected, atol=2e-5, rtol=0)
    in_bf16 = hp_trainer.predict(run, TEXTS, **{"training.precision": "bf16"})
    torch.testing.assert_close(shares_of(in_bf16), expected, atol=0.05, rtol=0)


def test_the_export_is_an_ordinary_model_that_takes_any_labels(run):
    for name, keys in ((run / "model", {}), (run, {"data.labels": "off"})):
        assert "probabilities" not in hp_trainer.predict(name, TEXTS[:1], **keys)[0]
    (answer,) = hp_trainer.predict(run / "model", TEXTS[:1], **{"data.labels": [0, "pay"]})
    plain = plain_logprobs(run / "model", TEXTS[:1], ["0", "pay"]).log_softmax(-1)[0]
    torch.testing.assert_close(
        torch.tensor([answer["probabilities"][one] for one in ("0", "pay")]).log(), plain, atol=1e-4, rtol=0
    )


def test_eval_gives_recall_confusions_calibration_and_the_free_accuracy(run, expected, evaluate, tmp_path):
    found, lines = evaluate(run, "--data", write_sheet(tmp_path / "test.csv", TEST))
    pairs = [(label, LABELS[at]) for (_, label), at in zip(TEST, expected.argmax(-1), strict=True)]
    right = torch.tensor([float(a == b) for a, b in pairs])
    assert 0.5 < right.mean() < 1 and found["scores"]["accuracy"]["value"] == pytest.approx(
        float(right.mean())
    )
    assert {name: one["value"] for name, one in found["recall"].items()} == {
        label: pairs.count((label, label)) / 6 for label in LABELS
    }
    confusions = {(one["reference"], one["answer"]): one["records"] for one in found["confusions"]}
    assert confusions == Counter(pair for pair in pairs if pair[0] != pair[1])
    sure = expected.amax(-1)
    gaps = torch.zeros(10).index_add(0, (sure * 10).long().clamp(max=9), sure - right)
    assert found["calibration_error"] == pytest.approx(float(gaps.abs().sum()) / 18, abs=1e-4)
    free = [
        one["answer"] for one in hp_trainer.predict(run / "model", TEXTS, generation={"max_new_tokens": 30})
    ]
    assert [line["free_answer"] for line in lines] == free
    score = found["scores"]["free_accuracy"]
    assert (
        score["value"] == sum(a == b for a, (_, b) in zip(free, TEST, strict=True)) / 18
        and score["base"] == 0
    )


def test_serve_chooses_a_label_unless_a_request_asks_for_another_form(run, expected):
    with server_of(run, "generation.batch_size=2", max_queue=0) as server:
        reply = server.chat(TEXTS[0], logprobs=True)
        (choice,), label = reply.choices, LABELS[expected[0].argmax()]
        assert (
            choice.message.content
            == label
            == bytes(b for one in choice.logprobs.content[:-1] for b in one.bytes).decode()
        )
        torch.testing.assert_close(shares_of([choice.model_extra]), expected[:1], atol=2e-5, rtol=0)
        assert reply.usage.completion_tokens == len(label.encode()) + 1 and reply.usage.prompt_tokens == 28
        (chunk,) = server.chat(TEXTS[0], stream=True)
        assert (chunk.choices[0].delta.content, chunk.choices[0].confidence) == (
            label,
            pytest.approx(choice.confidence),
        )
        drawn = server.chat(TEXTS[int(expected.amax(-1).argmin())], n=30, temperature=2, seed=1).choices
        assert len(drawn) == 30 and 1 < len({one.message.content for one in drawn}) <= 3
        other = server.chat(TEXTS[0], extra_body={"guided_choice": ["x"]}).choices[0]
        assert other.message.content == "x" and "probabilities" not in other.model_extra


def test_numbers_are_labels_only_if_asked_for_and_a_list_must_have_every_answer(models, tmp_path, capsys):
    rows = [(text, LABELS.index(label)) for text, label in labelled_rows(12)]
    data = write_sheet(tmp_path / "stars.csv", rows, ("id", "text", "label"))
    shown = ("data", "--model", models(), "--data", data)
    mapped = ("data.columns.user=text", "data.columns.assistant=label")
    assert command(*shown) == 2 and " ".join(mapped) in capsys.readouterr().err
    assert command(*shown, *mapped) == 0 and "labels:" not in capsys.readouterr().out
    assert (
        command(*shown, "data.labels=[0,1,2]") == 0 and "chosen among 3 (0, 1, 2)" in capsys.readouterr().out
    )
    assert command(*shown, *mapped, "data.labels=[0,1]") == 2
    assert "stars.csv, line 4: its answer is '2', and data.labels lacks that" in capsys.readouterr().err


@pytest.mark.slow
def test_a_sheet_with_two_columns_of_labels_is_refused_with_both_ways_to_go_on(models, tmp_path, capsys):
    rows = [(text, label, ["low", "high"][at % 2]) for at, (text, label) in enumerate(labelled_rows(12))]
    with (data := tmp_path / "sheet.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([("What is it?", "Team", "Urgency"), *rows])
    shown = ("data", "--model", models(), "--data", data)
    assert command(*shown) == 2
    by_team, by_urgency = map(shlex.split, capsys.readouterr().err.splitlines()[-2:])
    assert command(*shown, *by_team) == 0 and "chosen among 3" in capsys.readouterr().out
    assert command(*shown, *by_urgency) == 0 and "chosen among 2" in capsys.readouterr().out


def test_two_ranks_score_and_calibrate_as_one_does(run, tmp_path):
    keys = {"output_dir": tmp_path / "two", "model.name_or_path": run / "model", "training.precision": "fp32"}
    keys |= {"data.source": run.with_name("tickets.csv"), "training.train_iters": 1, "optimizer.lr": 0}
    keys["data.eval_source"] = write_sheet(tmp_path / "test.csv", TEST)
    train(keys, ranks=2)
    temperature = json.loads((tmp_path / "two/labels.json").read_text())["temperatures"]["1"]
    plain = (plain_logprobs(run / "model", TEXTS, LABELS) / temperature).softmax(-1)
    torch.testing.assert_close(
        shares_of(lines_of(tmp_path / "two/eval/step_000001.jsonl")), plain, atol=2e-5, rtol=0
    )
