"""Starting runs from flat keys, and comparing them with the plain loop."""

import hashlib
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from peft import PeftModel

import hp_trainer
from hp_testkit import oracle
from hp_testkit.ranks import run_ranks
from hp_text_sft import APP

# One epoch, unless a test gives a length; nothing held out or scored unasked; the last step.
UNCHOSEN = dict.fromkeys(["training.epochs", "training.train_iters", "training.train_samples"])
UNCHOSEN |= {"data.eval_fraction": 0, "eval.metrics": [], "checkpoint.export": True}


def nested(flat):
    config = {}
    for key, value in flat.items():
        section, _, name = key.partition(".")
        if name:
            config.setdefault(section, {})[name] = value
        else:
            config[key] = value
    return config


def train(flat, ranks=1, app=None):
    run = partial(hp_trainer.train, nested(flat), app=app)
    return run() if ranks == 1 else run_ranks(ranks, run)[0]


def arguments(flat):
    return [
        f"{key}={value if isinstance(value, Path) else json.dumps(value, default=str)}"
        for key, value in flat.items()
    ]


def write_config(file, flat):
    file.write_text(json.dumps(nested(flat), default=str))
    return file


def command(*words, app=APP):
    return hp_trainer.main(app, [str(word) for word in words])


def steps_of(chats, size=5):
    documents = chats if isinstance(chats[0], oracle.Document) else oracle.as_documents(chats)
    return [documents[at : at + size] for at in range(0, len(documents), size)]


def assert_matches_plain_loop(config, chats, model=None, **options):
    model = model or oracle.load(config["model.name_or_path"])
    start = oracle.weights_of(model)
    settings = {"lr": config["optimizer.lr"], "eps": config["optimizer.eps"]} | options
    expected = oracle.train_plainly(model, steps_of(chats), **settings)
    oracle.assert_same_training(oracle.read_run(config["output_dir"]), expected, start)


def assert_lora_matches_plain_peft(config, chats, app=None):
    """peft starts from the adapter of a run that learns nothing, since each draws its own first weights."""
    run, base = config["output_dir"], config["model.name_or_path"]
    alone = {
        key: value for key, value in config.items() if not key.startswith(("accelerator.", "fsdp_config."))
    }
    train(
        alone | {"output_dir": run.with_name("start"), "optimizer.lr": 0, "training.train_iters": 1}, app=app
    )

    def adapted(folder):
        return PeftModel.from_pretrained(oracle.load(base), folder / "adapter", is_trainable=True)

    model = adapted(run.with_name("start"))
    start = oracle.weights_of(model)
    expected = oracle.train_plainly(
        model, steps_of(chats), lr=config["optimizer.lr"], eps=config["optimizer.eps"]
    )
    found = oracle.read_run(run)
    oracle.assert_same_training(replace(found, weights=oracle.weights_of(adapted(run))), expected, start)
    torch.testing.assert_close(found.weights, oracle.weights_of(adapted(run).merge_and_unload()))


def assert_same_bits(run, other):
    torch.testing.assert_close(vars(oracle.read_run(run)), vars(oracle.read_run(other)), rtol=0, atol=0)


def sizes(**axes):
    return {f"accelerator.{axis}_size": size for axis, size in axes.items()}


def snapshot(folder):
    """Changes when any file under `folder` is written."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    return {file: (hashlib.sha256(file.read_bytes()).digest(), file.stat().st_mtime_ns) for file in files}


def lines_of(file):
    return [json.loads(line) for line in Path(file).read_bytes().splitlines()]


def write_lines(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file
