"""What a run chooses where no key is set, and that it never chooses twice."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import hp_post_train
import hp_trainer
from hp_testkit import oracle
from labelled import labelled_rows, write_sheet
from post_training import make_pairs, write
from runs import assert_matches_plain_loop, assert_same_bits, command, lines_of, train, write_lines


@pytest.fixture
def bare(models, tmp_path):
    data = write_sheet(tmp_path / "tickets.csv", labelled_rows(50))
    keys = {"output_dir": tmp_path / "run", "model.name_or_path": models(), "data.source": data}
    return keys | {"training.global_batch_size": 40, "metrics.tensorboard": False}


def chosen_by(run):
    return json.loads((run / "run.json").read_text())["chosen"]


def test_choices_are_printed_and_saved_and_hold_on_a_resume_under_other_rules(bare, monkeypatch, capsys):
    result, run = train(bare), bare["output_dir"]
    chosen, said = chosen_by(run), capsys.readouterr().out
    saved = yaml.safe_load((run / "config.yaml").read_text())
    assert {"optimizer.lr", "training.epochs", "data.eval_fraction", "checkpoint.export"} < chosen.keys()
    assert (
        saved["optimizer"]["lr"]
        == chosen["optimizer.lr"]
        == max(row.get("training/lr", 0) for row in result.history)
    )
    assert all(f"{key}=" in said for key in chosen) and "forecast: " in said
    assert len(lines_of(run / "held_out.jsonl")) == 10 and result.status == "finished"
    scores = {row["step"]: row["eval/accuracy"] for row in result.history[1:] if "eval/accuracy" in row}
    best = max(scores, key=lambda step: (scores[step], step))
    assert json.loads((run / "run.json").read_text())["exported_step"] == best
    assert result.scores["accuracy"] == scores[best]

    broken = bare | {"output_dir": run.with_name("broken")}
    train(broken | {"training.stop_at_step": 3})
    for rule in ("epochs", "rate", "held_out", "evaluations"):
        monkeypatch.delattr(f"hp_trainer.choices.rules.{rule}")
    assert train(broken).status == "finished" and chosen_by(broken["output_dir"]) == chosen
    assert_same_bits(broken["output_dir"], run)


def test_the_saved_config_repeats_the_run_and_a_set_key_is_obeyed(bare):
    keys = {"training.train_iters": 2, "checkpoint.export": True, "lr_scheduler.warmup_ratio": 1.0}
    run, result = bare["output_dir"], train(bare | keys)
    assert result.step == 2 and not keys.keys() & chosen_by(run).keys()
    assert [row["training/lr"] / chosen_by(run)["optimizer.lr"] for row in result.history[1:]] == [0.5, 1]
    assert command("train", run / "config.yaml", "--out", run.with_name("again")) == 0
    assert_same_bits(run.with_name("again"), run)


def test_the_rate_of_full_training_goes_with_the_size_of_the_weights(bare, tmp_path):
    model = oracle.load(bare["model.name_or_path"])
    with torch.no_grad():
        for weight in model.parameters():
            weight *= 4
    model.save_pretrained(larger := shutil.copytree(bare["model.name_or_path"], tmp_path / "larger"))
    rates = []
    for at, name in enumerate((bare["model.name_or_path"], larger)):
        keys = {"output_dir": tmp_path / str(at), "training.train_iters": 1, "data.eval_fraction": 0}
        train(bare | keys | {"model.name_or_path": name})
        rates.append(chosen_by(tmp_path / str(at))["optimizer.lr"])
    assert rates[1] == pytest.approx(4 * rates[0], rel=0.06)


def test_it_ends_when_nothing_improves_and_a_length_of_the_users_goes_on(bare, capsys):
    still = bare | {"optimizer.lr": 0, "training.eval_steps": 1, "eval.metrics": []}
    assert (train(still).status, train(still).status, train(still).step) == (
        "finished",
        "already finished",
        10,
    )
    assert "since eval/loss no longer improves" in capsys.readouterr().out
    assert train(still | {"training.train_iters": 13}).step == 13


def test_facts_are_all_trained_on_and_scored_as_recall(bare, tmp_path, evaluate):
    facts = [
        {"question": f"Who has room {n}?", "answer": f"It is kept for our guest number {n * 7} this year."}
        for n in range(60)
    ]
    keys = {"data.source": write_lines(tmp_path / "faq.jsonl", facts), "training.train_iters": 2}
    result = train(bare | keys | {"training.global_batch_size": 30, "generation.max_new_tokens": 3})
    assert result.history[-1]["data/consumed_samples"] == 60 and "recall" in result.verdict
    assert not (result.output_dir / "held_out.jsonl").exists()
    assert evaluate(result.output_dir, "--no-base", "eval.max_records=2")[0]["held_out"] is False


def test_preferences_get_a_length_a_rate_and_their_best_step(bare, tmp_path):
    keys = {"data.source": write(tmp_path / "pairs.jsonl", make_pairs()), "data.eval_fraction": 0.3}
    train(bare | keys | {"generation.max_new_tokens": 3}, app=hp_post_train.APP)
    chosen = chosen_by(bare["output_dir"])
    assert (
        chosen["training.epochs"] > 1
        and chosen["optimizer.lr"] > 1e-6
        and chosen["checkpoint.export"] == "best"
    )


def test_a_run_of_an_earlier_release_keeps_its_defaults_under_its_own_command(tmp_path, monkeypatch):
    here = Path(__file__).parent
    monkeypatch.chdir(shutil.copytree(here / "reader_2", tmp_path / "copy"))
    shutil.copytree(here / "format_1" / "base", "base")
    config = yaml.safe_load(Path("stopped/config.yaml").read_text())
    for key in ("epochs", "train_iters", "train_samples", "stop_at_step", "eval_epochs", "eval_steps"):
        del config["training"][key]
    del config["eval"], config["checkpoint"]
    result = hp_trainer.train(config)
    saved = yaml.safe_load(Path("stopped/config.yaml").read_text())
    assert (saved["training"]["epochs"], saved["checkpoint"]["export"], result.scores) == (None, True, {})
    assert result.history[-1]["data/consumed_samples"] == 15  # one epoch


def test_a_prompt_weight_is_a_weight_on_every_token_before_the_last_answer(config, chats):
    train(config | {"loss.prompt_weight": 0.5})
    documents = oracle.as_documents(chats)
    for _, weights, _ in documents:
        before = weights[1 : int(weights.nonzero()[-1])]
        before[before == 0] = 0.5
    assert_matches_plain_loop(config, documents)
