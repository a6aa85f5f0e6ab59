import json
import subprocess
import sys
from collections import Counter

import pytest

import hp_trainer
from hp_post_train import APP, train

LEAST = {"model": {"name_or_path": "absent"}, "data": {"source": "absent"}}


def records_of(example, file):
    return list(map(json.loads, (APP.examples[example].folder / file).read_text().splitlines()))


def test_help_imports_no_torch():
    words = [sys.executable, "-X", "importtime", "-m", "hp_post_train", "--help"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert "--example grpo" in done.stdout and "hp_trainer.cli" in done.stderr and "torch" not in done.stderr


@pytest.mark.parametrize(("example", "column"), [("dpo", "prompt"), ("distill", "question")])
def test_an_examples_prompt_and_evaluation_data_are_held_out(example, column):
    trained, held_out = (
        {one[column] for one in records_of(example, file)} for file in ("train.jsonl", "eval.jsonl")
    )
    assert held_out and not trained & {*held_out, APP.examples[example].prompt}


def test_no_answer_of_the_dpo_example_wins_without_its_prompt():
    counts = Counter((pair["chosen"], pair["rejected"]) for pair in records_of("dpo", "eval.jsonl"))
    assert counts and all(counts[rejected, chosen] == count for (chosen, rejected), count in counts.items())


@pytest.mark.parametrize(
    ("keys", "lr"),
    [
        ({}, 1e-6),
        ({"lora": {"rank": 8}}, 1e-5),
        ({"optimizer": {"lr": 3e-5}}, 3e-5),
        ({"distill": {"teacher": "t"}}, 2e-5),
        ({"distill": {"teacher": "t"}, "lora": {"rank": 8}}, 2e-4),
    ],
)
def test_the_defaults_follow_the_method(keys, lr):
    config = APP.schema.model_validate(LEAST | keys)
    assert (config.optimizer.lr, config.checkpoint.best_metric) == (lr, "eval/total_loss")


@pytest.mark.parametrize(
    ("keys", "kind", "method", "beta"),
    [
        ({}, "pairs", "dpo", 0.1),
        ({}, "labels", "kto", 0.1),
        ({"preference": {"margin": 1}}, "pairs", "simpo", 2),
        ({"preference": {"margin": 0.5}}, "pairs", "simpo", 2),
        ({"preference": {"good_weight": 1}}, "pairs", "kto", 0.1),
        ({"distill": {"teacher": None}, "grpo": {"rewards": []}}, "pairs", "dpo", 0.1),
        ({"preference": {"bad_weight": 2, "beta": 0.5}}, "pairs", "kto", 0.5),
        ({"distill": {"teacher": "t"}}, None, "distill", 0.1),
    ],
)
def test_auto_goes_by_the_keys_and_then_by_the_data(keys, kind, method, beta):
    chosen, (line,) = APP.schema.model_validate(LEAST | keys).choose(lambda: kind)
    assert chosen["method"] == method and line.startswith(f"method: {method}, since")
    assert APP.schema.model_validate(LEAST | keys | {"method": method}).beta == beta


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (
            {"method": "dpo", "preference": {"margin": 1}},
            "preference.margin is for simpo, and the method is dpo",
        ),
        ({"method": "orpo", "preference": {"reference": "r"}}, "is for dpo, ipo, kto"),
        ({"method": "kto", "distill": {"teacher": "t"}}, "distill.teacher is for distill"),
        ({"distill": {"on_policy": True}}, "distill.teacher is missing"),
        ({"grpo": {"group_size": 8}}, "grpo.rewards is missing"),
        ({"grpo": {"rewards": "chrf", "group_size": 10**20}}, "(?s)grpo.group_size.*4,?096"),
        (
            {"grpo": {"rewards": "chrf", "group_size": 600}, "training": {"global_batch_size": 600}},
            "360,000 completions",
        ),
        ({"loss": {"z_loss": 0.1}}, "loss.z_loss belongs to the loss of fine-tuning"),
        ({"data": {"source": [{"prompt": "a", "completion": "b"}]}}, "found no pairs and no labels"),
    ],
)
def test_a_key_that_the_method_would_ignore_is_refused(keys, cause, tmp_path):
    with pytest.raises(hp_trainer.InputError, match=cause):
        train(LEAST | keys | {"output_dir": tmp_path / "run"})


# The sections as every run's config.yaml has them. Runs that were saved so must go on loading.
SAVED = {
    "preference": {"beta": None, "label_smoothing": 0.0, "margin": 0.5, "sft_weight": 0.0, "reference": None}
    | {"good_weight": 1.0, "bad_weight": 1.0},
    "distill": {"teacher": None, "teacher_quantization": "auto", "beta": 0.0, "temperature": 1.0}
    | {"on_policy": False, "sft_weight": 0.0},
    "grpo": {"rewards": [], "reward_weights": None, "group_size": 8, "beta": 0.0, "epsilon": None}
    | {"epsilon_high": None, "loss": "dapo", "updates_per_step": 1, "mask_truncated": False},
}


@pytest.mark.parametrize("method", ["auto", "dpo", "ipo", "kto"])
def test_the_defaults_in_a_saved_config_do_not_count_as_set(method):
    chosen, _ = APP.schema.model_validate(LEAST | SAVED | {"method": method}).choose(lambda: "pairs")
    assert chosen.get("method", method) == ("dpo" if method == "auto" else method)
