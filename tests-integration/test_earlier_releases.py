"""Runs of DPO, GRPO and QLoRA that version 0.2 stopped, and the losses that it got without stopping."""

import json
import shutil
from pathlib import Path

import pytest

import hp_post_train
import hp_text_sft
from runs import command, lines_of

APPS = {"dpo": hp_post_train.APP, "grpo": hp_post_train.APP, "qlora": hp_text_sft.APP}


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    here = Path(__file__).parent
    monkeypatch.chdir(shutil.copytree(here / "reader_2" / "methods", tmp_path / "copy"))
    shutil.copytree(here / "format_1" / "base", "base")


@pytest.mark.parametrize("run", APPS)
def test_it_resumes_to_the_losses_of_its_own_release(run):
    logs = {log: log.read_text() for log in Path(run).glob("*.jsonl") if log.name != "held_out.jsonl"}
    assert command("train", f"{run}/config.yaml", "training.stop_at_step=null", app=APPS[run]) == 0
    losses = [line["training/total_loss"] for line in lines_of(Path(run, "metrics.jsonl")) if line["step"]]
    assert losses == pytest.approx(json.loads(Path("unbroken_losses.json").read_text())[run], abs=2e-6)
    assert all(log.read_text().startswith(before) for log, before in logs.items())
    assert Path(run, "model", "model.safetensors").is_file()


@pytest.mark.parametrize(
    ("run", "change", "said"),
    [
        ("grpo", "generation.max_new_tokens=7", "generation.max_new_tokens: was 6, is now 7"),
        ("grpo", "grpo.rewards=[chrf]", 'the reward functions: was ["parity"]'),
        ("dpo", "data.max_records=9", "the data's tokens"),
    ],
)
def test_its_resume_still_refuses_a_change(run, change, said, capsys):
    assert command("train", f"{run}/config.yaml", "training.stop_at_step=null", change, app=APPS[run]) == 2
    assert said in capsys.readouterr().err


def test_its_resume_still_skips_the_steps_that_it_rolled_back_over():
    notes = Path("qlora/run.json")
    notes.write_text(json.dumps(json.loads(notes.read_text()) | {"rolled_back_over": [[3]]}))
    keys = ("training.stop_at_step=null", "monitor.on_abnormal=rollback")
    assert command("train", "qlora/config.yaml", *keys) == 0
    assert [line.get("training/skipped") for line in lines_of(Path("qlora/metrics.jsonl"))] == [
        None,
        None,
        1,
        None,
    ]
