import functools
import json

import pytest

from hp_testkit.oracle import make_chats, write_chats
from hp_testkit.tiny import save_tiny
from runs import UNCHOSEN, command, lines_of


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A family's tiny model folder, made once. Tests must not change it."""

    @functools.cache
    def folder(family="llama", **changes):
        return save_tiny(tmp_path_factory.mktemp(family), family, **changes)

    return folder


@pytest.fixture(scope="session")
def taught(tmp_path_factory):
    """The folder of a tiny model that reasons and calls tools."""
    from served import save_taught

    return save_taught(tmp_path_factory.mktemp("taught"))


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    """The folder of a tiny model that calls a tool a few times."""
    from episodic import save_caller

    return save_caller(tmp_path_factory.mktemp("caller"))


@pytest.fixture
def chats():
    """With 5 records a step, the third step has one: fewer than any number of ranks."""
    chats = make_chats(11)
    chats[1][1]["weight"] = 0.25
    return chats


@pytest.fixture
def config(models, chats, tmp_path):
    """Flat keys for `runs.train`. An eps of 0.01 keeps updates proportional to gradients."""
    return UNCHOSEN | {
        "output_dir": tmp_path / "run",
        "model.name_or_path": models(),
        "data.source": write_chats(tmp_path / "chats.jsonl", chats),
        "data.shuffle": False,
        "training.global_batch_size": 5,
        "training.micro_batch_tokens": 160,
        "training.precision": "fp32",
        "training.device": "cpu",
        "optimizer.lr": 0.02,
        "optimizer.eps": 0.01,
        "lr_scheduler.name": "constant",
        "metrics.tensorboard": False,
    }


@pytest.fixture
def evaluate(capsys):
    """Runs `eval`, and gives what it prints and its answers. `said` has its last stderr."""

    def scored(*words, **app):
        capsys.readouterr()
        status = command("eval", "--json", *words, **app)
        out, scored.said = capsys.readouterr()
        assert status == 0, scored.said
        return json.loads(out), lines_of(json.loads(out)["answers"])

    return scored
