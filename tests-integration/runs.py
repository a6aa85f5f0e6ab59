"""Starting runs from flat keys, and comparing them with the plain loop."""

import hashlib
import json
from pathlib import Path

import hp_trainer
from hp_testkit import oracle
from hp_testkit.ranks import run_ranks
from hp_text_sft import APP


def nested(flat):
    config = {}
    for key, value in flat.items():
        section, _, name = key.partition(".")
        if name:
            config.setdefault(section, {})[name] = value
        else:
            config[key] = value
    return config


def train(flat, ranks=1):
    if ranks == 1:
        return hp_trainer.train(nested(flat))
    return run_ranks(ranks, hp_trainer.train, nested(flat))[0]


def arguments(flat):
    return [
        f"{key}={value if isinstance(value, Path) else json.dumps(value, default=str)}"
        for key, value in flat.items()
    ]


def command(*words):
    return hp_trainer.main(APP, [str(word) for word in words])


def steps_of(chats, size=5):
    documents = oracle.as_documents(chats)
    return [documents[at : at + size] for at in range(0, len(documents), size)]


def assert_matches_plain_loop(config, chats, model=None, **options):
    model = model or oracle.load(config["model.name_or_path"])
    start = oracle.weights_of(model)
    settings = {"lr": config["optimizer.lr"], "eps": config["optimizer.eps"]} | options
    expected = oracle.train_plainly(model, steps_of(chats), **settings)
    oracle.assert_same_training(oracle.read_run(config["output_dir"]), expected, start)


def snapshot(folder):
    """Changes when any file under `folder` is written."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    return {file: (hashlib.sha256(file.read_bytes()).digest(), file.stat().st_mtime_ns) for file in files}
