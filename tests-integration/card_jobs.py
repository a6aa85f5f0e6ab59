"""Small jobs of every kind, for the emulated cards."""

import warnings
from contextlib import ExitStack
from itertools import count
from typing import NamedTuple

import pytest
import torch

import hp_graph_train
import hp_post_train
import hp_text_sft
import hp_trainer
import hp_vlm_sft
import post_training
from hp_post_train.algorithms import grpo
from hp_testkit import oracle, vision
from hp_testkit.cuda import counting
from hp_testkit.tiny import HYBRIDS
from hp_trainer.trainer import loss_scale
from hp_trainer.trainer.model.builder import DTYPES
from runs import train, write_lines

APPS = {app.name: app for app in (hp_text_sft.APP, hp_post_train.APP, hp_vlm_sft.APP, hp_graph_train.APP)}
# For LoRA: rows of whole NF4 blocks, and a base that `auto` replicates.
SIZES = {"hidden_size": 64, "intermediate_size": 128}
LORA = {"lora.rank": 4}
NF4 = LORA | {"model.quantization": "nf4"}
GRPO = {"method": "grpo", "grpo.group_size": 4, "generation.max_new_tokens": 6, "training.train_iters": 3}
REWARD = "def vowels(completions, **_):\n    return [sum(map(ord, str(one))) % 7 for one in completions]\n"


class Kind(NamedTuple):
    keys: dict
    family: str = "llama"
    app: str = "hp-text-sft"


KINDS = {
    "sft": Kind({}),
    "windows": Kind({}, "gemma3_text"),
    "lora": Kind(LORA, "qwen3"),
    "qlora": Kind(NF4, "mistral"),
    "offload": Kind(
        NF4 | {"model.activation_checkpointing": "offload", "model.mlp_chunk_tokens": 64}, "qwen2"
    ),
    "dpo": Kind({"method": "dpo"}, app="hp-post-train"),
    "dpo-lora": Kind({"method": "dpo"} | LORA, "mistral", "hp-post-train"),
    "kto": Kind({"method": "kto"}, app="hp-post-train"),
    "distill": Kind({"method": "distill"}, app="hp-post-train"),
    "grpo": Kind(GRPO, app="hp-post-train"),
    "grpo-kl": Kind(GRPO | {"grpo.beta": 0.1}, app="hp-post-train"),
    "grpo-kl-lora": Kind(GRPO | LORA | {"grpo.beta": 0.1}, app="hp-post-train"),
    "vlm": Kind({}, "qwen2_5_vl", "hp-vlm-sft"),
    "hybrid": Kind({}, "qwen3_5_text"),
    "moe": Kind({}, "qwen3_moe"),
    "moe-qlora": Kind(NF4 | {"lora.experts": True}, "qwen3_moe"),
    "graph": Kind({"graph.inductor_mode": "off"}, app="hp-graph-train"),
}


def job(kind, config, models, folder):
    """Return the app's name, and a config that leaves the device and the precision to `auto`."""
    keys, family, app = KINDS[kind] if isinstance(kind, str) else kind
    config = {k: v for k, v in config.items() if k not in ("training.device", "training.precision")} | keys
    config["optimizer.lr"] = 0.004  # At a higher rate, a rounding in one step upsets the next.
    method = keys.get("method")
    if app == "hp-vlm-sft":
        config["model.name_or_path"] = vision.save_tiny_vlm(folder / "model", family)
        config["data.source"] = vision.write_mixed_records(folder, video=False)[0]
        return app, config
    config["model.name_or_path"] = models(
        family, **SIZES if "lora.rank" in keys and family not in HYBRIDS else {}
    )
    if method in ("dpo", "kto"):
        config = post_training.with_method(config, method, folder)[0]
    elif method == "distill":
        config["distill.teacher"] = models("qwen2")
    elif method == "grpo":
        (folder / "reward.py").write_text(REWARD)
        questions = [{"prompt": chat[:1]} for chat in oracle.make_chats(15)]
        config["data.source"] = write_lines(folder / "questions.jsonl", questions)
        config["grpo.rewards"] = [f"{folder / 'reward.py'}:vowels"]
    return app, config


def train_job(app, config, answers=None):
    """Train, and return the warnings of slower paths.

    Rounding may change a sampled token, so GRPO takes its `answers` by step from there, or puts them there.
    """
    real, answers, steps = grpo.complete, {} if answers is None else answers, count()

    def complete(*given):
        if (step := next(steps)) not in answers:
            answers[step] = real(*given)
        return answers[step]

    with (
        pytest.MonkeyPatch.context() as patch,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        patch.setattr(grpo, "complete", complete)
        train(config, app=APPS[app])
    return sorted({str(one.message) for one in caught if "slower" in str(one.message)})


def lacks_only_extras(said):
    return all("pip install" in line for line in said)


def second_step(app, config, answers):
    used, counted = [], ExitStack()
    loss_scale._FIRST = 2.0**10  # An overflow in fp16 would repeat the step, until the scale has settled.

    def watch(event):
        if isinstance(event, hp_trainer.StepEnded):
            counted.close()
            used.append(counted.enter_context(counting()))

    train_job(app, config | {"training.callbacks": [watch], "checkpoint.export": False}, answers)
    return used[0]


class Expected(NamedTuple):
    run: oracle.Trained
    start: dict
    answers: dict


def on_cpu(app, config):
    config = config | {"training.device": "cpu", "training.precision": "fp32"}
    run, start = (config["output_dir"].with_name(name) for name in ("cpu", "start"))
    train_job(app, config | {"output_dir": run}, answers := {})
    # The start of a quantized model is not in its files.
    train_job(app, config | {"output_dir": start, "optimizer.lr": 0, "training.train_iters": 1}, answers)
    return Expected(oracle.read_run(run), oracle.read_run(start).weights, answers)


def assert_close_runs(run, expected, precision):
    found, (plain, start, _) = oracle.read_run(run), expected
    if precision == "fp32":
        return oracle.assert_same_training(found, plain, start)
    error, update = (
        torch.cat([(one[name] - weight).flatten() for name, weight in plain.weights.items()]).norm()
        for one in (found.weights, start)
    )
    epsilon = torch.finfo(DTYPES[precision]).eps
    assert error <= 16 * epsilon * update, f"the update is off by {error / update:.1%}"
    torch.testing.assert_close(found.losses, plain.losses, rtol=4 * epsilon, atol=epsilon)
