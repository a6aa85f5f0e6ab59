"""What GRPO makes of completions without a score, and of rewards that cannot teach."""

import json
import os
import re
from itertools import groupby
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest

from hp_testkit import oracle
from hp_trainer import InputError, TrainingError
from post_training import logprob, make_pairs, train, write

GROUP = 4


@pytest.fixture
def config(config, tmp_path):
    records = [{"prompt": "abcdefgh"[at:], "scored": count} for at, count in enumerate([3, 4, 1, 2, 0, 0])]
    return config | {
        "data.source": write(tmp_path / "prompts.jsonl", records),
        "grpo.rewards": [penalty],
        "grpo.group_size": GROUP,
        "generation.max_new_tokens": 3,
        "training.global_batch_size": 2,
    }


def penalty(completion_ids, scored, **_):
    """Score only the first `scored` completions of a group, and each below 0."""
    pairs = enumerate(zip(completion_ids, scored, strict=True))
    return [-1 - sum(ids) / 100 if at % GROUP < count else None for at, (ids, count) in pairs]


def tags(completions, **_):
    return [0] * len(completions)


def lines_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_a_completion_without_a_score_is_left_out(config, tmp_path):
    held_out = [{"prompt": "x", "scored": 4}, {"prompt": "y", "scored": 0}]
    train(config | {"data.eval_source": write(tmp_path / "held_out.jsonl", held_out)})
    lines, (_, *logged) = lines_of((run := config["output_dir"]) / "rollouts.jsonl"), oracle.read_metrics(run)
    rewards = np.array([line["reward"] for line in lines], float).reshape(-1, GROUP)
    assert np.isfinite(rewards).sum(1).tolist() == [3, 4, 1, 2, 0, 0]
    with pytest.warns(RuntimeWarning):  # This is TRL's formula.
        expected = (rewards - np.nanmean(rewards, 1)[:, None]) / (
            np.nanstd(rewards, 1, ddof=1)[:, None] + 1e-4
        )
    assert [line["advantage"] for line in lines] == pytest.approx(np.nan_to_num(expected).flatten().tolist())
    for metrics, (_, own) in zip(logged, groupby(lines, lambda line: line["step"]), strict=True):
        scored = [line["reward"] for line in own if line["reward"] is not None]
        assert metrics.get("training/reward") == (pytest.approx(fmean(scored)) if scored else None)
        assert metrics["training/unscored_completions"] == 1 - len(scored) / (2 * GROUP)
    first, second = (line["scores"]["penalty"] for line in lines_of(run / "eval/step_000003.jsonl"))
    assert second is None and logged[-1]["eval/reward"] == first


def test_a_reward_that_never_varies_is_named_early_at_the_end_and_in_the_report(config, capsys):
    train(config | {"grpo.rewards": [penalty, tags], "training.epochs": 2})
    printed, said = capsys.readouterr()
    assert re.findall(r"the reward (\w+) has not varied within any of the last (\d+)", said) == [
        ("tags", "8")
    ]
    assert re.findall(r"The reward (\w+) never varied", printed) == ["tags"]
    assert "The reward tags never varied" in (config["output_dir"] / "report.html").read_text()


@pytest.mark.parametrize(
    ("reward", "usable"),
    [("json_fields", '{"a": 1}'), pytest.param("number_match", "12", marks=pytest.mark.slow)],
)
def test_answers_that_a_built_in_reward_cannot_judge_are_told_before_training(reward, usable, config, capsys):
    records = [{"question": f"q{at}", "answer": "It depends on the weather."} for at in range(2)]
    config |= {"grpo.rewards": [reward, tags], "training.train_iters": 1}
    write(config["data.source"], records)
    with pytest.raises(InputError, match=f"{reward} can score no record.*weather.*line 1"):
        train(config)
    assert not config["output_dir"].exists()
    write(config["data.source"], [records[0] | {"answer": usable}, records[1]])
    train(config)
    assert re.search(f"{reward} cannot judge the answers of 1 of 2 .*line 2", capsys.readouterr().err)


def test_consumed_tokens_count_every_update_across_a_resume(config):
    config |= {"grpo.updates_per_step": 3}
    train(config | {"training.stop_at_step": 1})
    train(config)
    logged = oracle.read_metrics(config["output_dir"])
    totals = np.cumsum([line["data/step_tokens"] for line in logged])
    assert [line["data/consumed_tokens"] for line in logged] == totals.tolist() and totals[0]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_under_the_rollouts_gives_one_error(config):
    def fill_the_disk(event):
        file = str(config["output_dir"] / "rollouts.jsonl")
        (descriptor,) = (
            int(fd.name) for fd in Path("/proc/self/fd").iterdir() if os.path.realpath(fd) == file
        )
        with Path("/dev/full").open("wb") as full:
            os.dup2(full.fileno(), descriptor)

    with pytest.raises(TrainingError, match=r"rollouts.jsonl cannot be written .*No space"):
        train(config | {"training.callbacks": [fill_the_disk]})


@pytest.fixture
def pairs(config, tmp_path):
    keys = {key: value for key, value in config.items() if not key.startswith("grpo.")}
    return keys | {
        "data.source": write(tmp_path / "pairs.jsonl", make_pairs(10)[:4]),
        "data.eval_source": write(tmp_path / "other.jsonl", make_pairs(10)[4:]),
    }


def test_dpo_says_how_often_the_chosen_answer_is_likelier(pairs, capsys):
    train(pairs)
    shares = []
    for folder in (pairs["output_dir"] / "model", pairs["model.name_or_path"]):
        model = oracle.load(folder)
        sides = [
            [logprob(model, one["prompt"], one[key])[0] for key in ("chosen", "rejected")]
            for one in make_pairs(10)[4:]
        ]
        shares.append(fmean(bool(chosen > rejected) for chosen, rejected in sides))
    assert (
        "likelier one in {:.1%} of the held-out pairs, against {:.1%} before".format(*shares)
        in capsys.readouterr().out
    )


def test_the_export_of_the_best_divergence_has_the_lowest(pairs, chats, models, tmp_path):
    keys = {
        "checkpoint.export": "best",
        "checkpoint.best_metric": "eval/divergence",
        "training.eval_steps": 1,
    }
    keys |= {"distill.teacher": models("qwen3"), "training.train_iters": 3}
    for key, some in (("data.source", chats[:6]), ("data.eval_source", chats[6:9])):
        keys[key] = oracle.write_chats(tmp_path / f"{key}.jsonl", some)
    with pytest.raises(InputError, match="greater_is_better"):
        train(pairs | keys | {"checkpoint.best_metric": "eval/distance"})
    train(pairs | keys)
    found = {line["step"]: line["eval/divergence"] for line in oracle.read_metrics(pairs["output_dir"])[1:]}
    exported = json.loads((pairs["output_dir"] / "run.json").read_text())["exported_step"]
    assert exported == min(found, key=found.get) != max(found, key=found.get)
