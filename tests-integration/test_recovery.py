"""Resuming, rolling back and writing, where something is slow, fails or has changed."""

import json
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

from hp_testkit import oracle
from hp_testkit.ranks import run_ranks
from hp_trainer import CheckpointSaved, TrainingError
from hp_trainer.checkpoint import tensors
from hp_trainer.runtime import mesh
from hp_trainer.trainer import storage
from runs import train


def test_a_lora_run_resumes_with_evaluation_data_that_has_another_new_token(config, chats, tmp_path):
    chats[0][1]["content"] += "<a>"
    config |= {"lora.rank": 2, "model.new_tokens": ["<a>", "<b>"]}
    config["data.source"] = oracle.write_chats(tmp_path / "a.jsonl", chats)
    train(config | {"output_dir": tmp_path / "whole"})
    train(config | {"training.stop_at_step": 1})
    chats[0][1]["content"] += "<b>"
    train(config | {"data.eval_source": oracle.write_chats(tmp_path / "b.jsonl", chats[:1])})
    assert oracle.read_run(config["output_dir"]).losses == oracle.read_run(tmp_path / "whole").losses


@pytest.mark.parametrize(
    ("error", "said"), [(MemoryError(), "out of memory"), (OSError("stale"), "cannot be read")]
)
def test_a_sound_checkpoint_that_fails_to_load_is_not_called_damaged(error, said, config, monkeypatch):
    def fail(*_, **__):
        raise error

    train(config | {"training.stop_at_step": 1})
    monkeypatch.setattr("torch.distributed.checkpoint.FileSystemReader.read_data", fail)
    with pytest.raises(TrainingError, match=said):
        train(config)


@pytest.fixture
def rolling_back(config, tmp_path):
    """The gradient norm first passes the threshold after step 1, whose save is then still under way."""
    config = config | {"optimizer.lr": 0}
    train(config | {"output_dir": tmp_path / "trial"})
    norms = oracle.read_run(tmp_path / "trial").norms
    assert max(norms[1:]) > 1.01 * norms[0]
    keys = {"monitor.on_abnormal": "rollback", "monitor.global_norm_spike_threshold": 1.005 * norms[0]}
    return config | keys | {"checkpoint.every_steps": 1}


def test_a_rollback_reports_the_save_that_was_under_way(rolling_back, monkeypatch):
    save, events, failures = tensors.save, [], [TrainingError("the disk is full")]

    def slowly(*given):
        time.sleep(0.3)
        if failures:
            raise failures.pop()
        save(*given)

    monkeypatch.setattr(tensors, "save", slowly)
    with pytest.raises(TrainingError, match="the disk is full"):
        train(rolling_back)
    train(rolling_back | {"training.callbacks": [events.append]})
    assert [event.step for event in events if isinstance(event, CheckpointSaved)] == [1, 2, 3]


def groups_left_by(config):
    train(config)
    return len(dist.distributed_c10d._world.pg_map)


def test_rollbacks_leave_no_process_groups_behind(config, rolling_back, tmp_path):
    expected = run_ranks(2, groups_left_by, config | {"output_dir": tmp_path / "calm"})
    assert run_ranks(2, groups_left_by, rolling_back) == expected


def export_to_a_slow_disk(config):
    """The default group is opened anew, with the run's timeout and no grace."""
    export, rank, store = storage.export_model, dist.get_rank(), config["output_dir"].with_name("store")

    def slowly(*given, **named):
        time.sleep(8)
        export(*given, **named)

    storage.export_model, mesh._GRACE_SECONDS = slowly, 0
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=6), 2, rank)
    return train(config).status


@pytest.mark.slow
def test_an_export_may_take_longer_than_the_timeout(config):
    config |= {"training.timeout_seconds": 6, "data.eval_fraction": 0.1, "monitor.eval_answers": 1}
    assert run_ranks(2, export_to_a_slow_disk, config | {"training.train_iters": 1}) == ["finished"] * 2


def test_a_prompt_past_a_rope_models_positions_is_answered(config, models):
    chat = [{"role": "user", "content": "a" * 80}, {"role": "assistant", "content": "b"}]
    keys = {"model.name_or_path": models(max_position_embeddings=64), "data.max_seq_len": 256}
    train(config | keys | {"data.eval_source": [{"messages": chat}], "monitor.eval_answers": 1})
    answers = json.loads((config["output_dir"] / "answers.json").read_text())
    assert [(entry["step"], entry["reference"]) for entry in answers] == [(0, "b"), (3, "b")]
