"""The cache, and the files that quote the data, are no more readable than the data."""

import json
import os

import pytest

import hp_post_train
from hp_base import PRIVATE, PUBLIC, mode_for
from hp_testkit import oracle
from runs import arguments, command, train


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def test_only_data_that_everybody_can_read_gives_public_files(tmp_path):
    (closed := tmp_path / "closed").mkdir(0o700)
    for name, mode in [("open", 0o644), ("group", 0o640), ("closed/open", 0o644)]:
        (tmp_path / name).touch(mode)
    (tmp_path / "link").symlink_to(closed / "open")

    def mode_of(*names, to="run"):
        return mode_for([str(tmp_path / name) for name in names], tmp_path / to)

    assert mode_of("open") == mode_of("closed/open", to="closed/run") == PUBLIC
    assert mode_of("open", "group") == mode_of("closed/open") == mode_of("link") == PRIVATE
    assert mode_for(["s3://bucket/chats.jsonl"], tmp_path) == PRIVATE


@pytest.mark.parametrize("mode", [0o600, pytest.param(0o644, marks=pytest.mark.slow)])
def test_no_file_that_quotes_the_data_is_more_readable_than_it(mode, config, tmp_path, monkeypatch):
    monkeypatch.setenv("HP_CACHE", str(cache := tmp_path / "cache"))
    run, data = config["output_dir"], tmp_path / "patients.jsonl"
    data.write_text("".join(json.dumps({"prompt": f"Patient {n}?", "answer": "7"}) + "\n" for n in range(6)))
    data.chmod(mode)
    keys = {
        "data.source": data,
        "data.eval_fraction": 0.3,
        "training.train_iters": 1,
        "monitor.eval_answers": 1,
    }
    keys |= {"grpo.rewards": ["number_match"], "grpo.group_size": 2, "generation.max_new_tokens": 2}
    train(config | keys, app=hp_post_train.APP)
    assert command("eval", run, app=hp_post_train.APP) == 0
    assert command("chat", run, "--data", data, "--to", run / "chat.jsonl", app=hp_post_train.APP) == 0
    quoting = {file for file in run.rglob("*") if file.is_file() and b"Patient" in file.read_bytes()}
    assert {"report.html", "scores.json", "answers.json", "chat.jsonl"} <= {file.name for file in quoting}
    for file in quoting | {
        run / name for name in ("held_out.jsonl", "rollouts.jsonl", "trained_prompts.npy")
    }:
        assert (file.name, file.stat().st_mode & 0o777) == (file.name, mode)
    assert (run / "model" / "config.json").stat().st_mode & 0o777 == 0o644
    tokens = [cache / "tokens", *cache.glob("tokens/*/*")]
    assert len(tokens) > 1 and not any(path.stat().st_mode & 0o077 for path in tokens)


def test_a_private_system_prompt_stays_private_and_can_be_turned_off(config, chats, tmp_path):
    system = {"role": "system", "content": "Whisper."}
    oracle.write_chats(config["data.source"], [[system, *chat] for chat in chats]).chmod(0o600)
    config |= {"training.train_iters": 1}
    first = train(config | {"lora.rank": 2}).model_dir
    config |= {"model.name_or_path": first, "data.source": oracle.write_chats(tmp_path / "open.jsonl", chats)}
    train(config | {"output_dir": tmp_path / "next"})
    assert command("export", tmp_path / "next", "--to", tmp_path / "gguf", "--format", "gguf") == 0
    assert command("train", *arguments(config | {"output_dir": tmp_path / "off"}), "data.system=") == 0
    holders = [file for file in tmp_path.rglob("*") if file.is_file() and b"Whisper." in file.read_bytes()]
    assert {file.relative_to(tmp_path).parts[0] for file in holders} == {"chats.jsonl", "run", "next", "gguf"}
    assert [file for file in holders if file.stat().st_mode & 0o077] == []
