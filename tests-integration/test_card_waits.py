"""Experts and vision towers on emulated cards: they make no step wait, and equal plain transformers."""

import pytest

from card_jobs import APPS, GRPO, LORA, NF4, Kind, assert_close_runs, job, on_cpu, second_step, train_job
from hp_testkit import vision
from hp_testkit.cuda import needs_emulator, run_on
from runs import arguments, command, lines_of

pytestmark = [needs_emulator, pytest.mark.cards]
EXPERTS = {"lora.experts": True}


def verified(app, config, precisions):
    return [command("verify", f"--precision={one}", *arguments(config), app=APPS[app]) for one in precisions]


def tower_job(family, config, models, folder):
    """The tower trains too, and the second step has an image and, where the family takes one, a video."""
    keys = {"model.freeze": [], "training.global_batch_size": 3, "training.train_iters": 2}
    app, config = job(Kind(keys, family, "hp-vlm-sft"), config, models, folder)
    config["data.source"] = vision.write_mixed_records(folder, video=family in vision.WITH_VIDEO)[0]
    return app, config


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_a_tower_adds_no_wait(family, config, models, tmp_path):
    used = run_on("A100", second_step, *tower_job(family, config, models, tmp_path), None)
    # LFM2-VL picks each of the two images' tokens by a mask on the device, in forward and in backward.
    assert used.waits.total() == (5 if family == "lfm2_vl" else 1), used.waits


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_a_tower_equals_plain_transformers(family, config, models, tmp_path):
    app, config = tower_job(family, config, models, tmp_path)
    assert run_on("A100", verified, app, config, ("fp32", "bf16")) == [0, 0]


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_a_frozen_towers_kept_results_add_no_wait_and_change_nothing(family, config, models, tmp_path):
    app, config = job(Kind({"training.epochs": 2}, family, "hp-vlm-sft"), config, models, tmp_path)
    config |= {"training.global_batch_size": 64}
    without = config | {"output_dir": tmp_path / "without", "model.tower_cache_gb": 0}
    kept, computed = (run_on("A100", second_step, app, one, None) for one in (config, without))
    assert kept.waits.total() == 1 and kept.launches.total() < computed.launches.total()
    losses = [
        [line["training/total_loss"] for line in lines_of(one["output_dir"] / "metrics.jsonl")]
        for one in (config, without)
    ]
    assert losses[0] == losses[1]


def test_a_tower_attends_in_one_launch_however_many_windows_it_has(config, models, tmp_path):
    app, config = tower_job("qwen2_5_vl", config, models, tmp_path)
    launches = run_on("A100", second_step, app, config, None).launches
    # The tower's two blocks see two media, and the decoder's two blocks one micro-batch for each.
    assert launches["_flash_attention_forward"] == 2 * 2 + 2 * 2, launches


@pytest.mark.parametrize(
    ("family", "keys"),
    [("granitemoe", {}), ("gpt_oss", {}), ("gpt_oss", LORA | EXPERTS), ("qwen3_moe", NF4 | EXPERTS)],
)
def test_experts_equal_plain_transformers(family, keys, config, models, tmp_path):
    app, config = job(Kind(keys, family), config, models, tmp_path)
    assert run_on("A100", verified, app, config, ("fp32", "bf16")) == [0, 0]


@pytest.mark.parametrize("keys", [{"method": "dpo"} | LORA, GRPO | {"grpo.beta": 0.1}], ids=["dpo", "grpo"])
def test_a_references_experts_add_no_wait(keys, config, models, tmp_path):
    app, config = job(Kind(keys, "qwen3_moe", "hp-post-train"), config, models, tmp_path)
    config |= {"training.train_iters": 2}
    used = run_on("T4", second_step, app, config, on_cpu(app, config).answers)
    assert used.waits.total() <= 2, used.waits


@pytest.mark.parametrize(
    "kind",
    [
        Kind({"graph.inductor_mode": "off"}, "qwen3_moe", "hp-graph-train"),
        Kind({"model.activation_checkpointing": "selective"}, "qwen3_moe"),
    ],
    ids=["graph", "selective"],
)
def test_traced_and_recomputed_experts_equal_the_cpu(kind, config, models, tmp_path):
    app, config = job(kind, config, models, tmp_path)
    expected = on_cpu(app, config)
    assert run_on("T4", train_job, app, config) == []
    assert_close_runs(config["output_dir"], expected, "fp16")
