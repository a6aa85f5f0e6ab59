import functools
import json
from pathlib import Path

import pytest
import torch
from transformers import AutoProcessor

from hp_base import printable
from hp_models.features.vision import Vision
from hp_testkit import oracle, vision
from hp_testkit.ranks import run_ranks
from hp_trainer import InputError
from hp_vlm_sft import APP
from runs import (
    arguments,
    assert_lora_matches_plain_peft,
    assert_matches_plain_loop,
    assert_same_bits,
    command,
    sizes,
    train,
)

SP = {"accelerator.sequence_parallel": True}
AXES = {
    "fsdp": (3, {"fsdp_config.reshard_after_forward": True, "model.activation_checkpointing": "full"}),
    "hsdp": (4, {"fsdp_config.dp_shard_size": 2}),
    "tp": (2, sizes(tp=2)),
    "sp": (2, sizes(tp=2) | SP | {"model.activation_checkpointing": "full"}),
    "cp": (3, sizes(cp=3)),
    "pp": (2, sizes(pp=2)),
    "pp+fsdp": (4, sizes(pp=2)),
}
NEWER = ("qwen3_5", "gemma4", "mistral3", "lfm2_vl")
DEFAULT = {
    *("fsdp-qwen3_vl", "hsdp-gemma3", "tp-qwen2_5_vl", "sp-qwen3_vl"),
    *("cp-gemma3", "pp-qwen3_vl", "pp+fsdp-idefics3"),
}
REFUSED = dict.fromkeys(("qwen3_5", "qwen3_5_moe", "lfm2_vl"), ("sp", "cp")) | {
    "gemma4": ("sp", "pp", "pp+fsdp"),
    "qwen4": ("sp", "cp", "pp", "pp+fsdp"),
}


@pytest.fixture(scope="session")
def vlms(tmp_path_factory):
    @functools.cache
    def folder(family, language="llama"):
        return vision.save_tiny_vlm(tmp_path_factory.mktemp(family), family, language)

    return folder


@pytest.fixture
def mixed(vlms, config, tmp_path):
    """Points `config` at a family and its records, and returns them as plain documents."""

    def use(family, language="llama"):
        file, chats = vision.write_mixed_records(tmp_path, video=family in vision.WITH_VIDEO)
        config.update({"model.name_or_path": vlms(family, language), "data.source": file})
        config["training.micro_batch_tokens"] = 400
        return vision.as_documents(config["model.name_or_path"], chats)

    return use


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_one_process_matches_the_plain_loop_with_the_tower_frozen(family, mixed, config):
    documents = mixed(family)
    train(config, app=APP)
    model = oracle.load(config["model.name_or_path"])
    model.get_encoder("image").requires_grad_(False)
    assert_matches_plain_loop(config, documents, model)


def train_and_count_tower_runs(config, monkeypatch):
    runs, real = [], Vision._encode

    def counted(self, model, *others):
        first = next(
            part for part in model.get_encoder("image").modules() if "Attention" in type(part).__name__
        )
        with first.register_forward_hook(lambda *_: runs.append(1)):
            return real(self, model, *others)

    with monkeypatch.context() as patch:
        patch.setattr(Vision, "_encode", counted)
        train(config, app=APP)
    return len(runs)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("idefics3", {"training.precision": "bf16"}),
        ("qwen3_vl", {"lora.rank": 2}),
        *(pytest.param(family, {}, marks=pytest.mark.slow) for family in vision.FAMILIES),
    ],
    ids=str,
)
def test_a_frozen_tower_runs_once_for_three_epochs_and_changes_no_bit(
    family, keys, mixed, config, tmp_path, monkeypatch
):
    mixed(family)
    config |= keys | {"training.epochs": 3}
    without = config | {"output_dir": tmp_path / "without", "model.tower_cache_gb": 0}
    kept, computed = (train_and_count_tower_runs(one, monkeypatch) for one in (config, without))
    assert 0 < 3 * kept <= computed
    assert_same_bits(config["output_dir"], without["output_dir"])
    work, all_work = (
        last["performance/tflops"] * last["performance/step_time"]
        for last in (oracle.read_metrics(one["output_dir"])[-3] for one in (config, without))
    )
    assert work < 0.99 * all_work


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"model.freeze": []}, {"model.tower_cache_gb": 1e-9}], ids=str)
def test_a_tower_that_trains_or_has_no_room_runs_in_each_epoch(keys, mixed, config, tmp_path, monkeypatch):
    mixed("idefics3")
    once, twice = (
        train_and_count_tower_runs(
            config | keys | {"output_dir": tmp_path / str(epochs), "training.epochs": epochs}, monkeypatch
        )
        for epochs in (1, 2)
    )
    assert twice == 2 * once


@pytest.mark.parametrize(
    ("axis", "family"),
    [
        pytest.param(axis, family, marks=() if f"{axis}-{family}" in DEFAULT else pytest.mark.slow)
        for axis in AXES
        for family in vision.FAMILIES
    ],
)
def test_a_layout_matches_the_plain_loop_with_the_tower_trained(axis, family, mixed, config):
    documents, (ranks, keys) = mixed(family), AXES[axis]
    if axis in REFUSED.get(family, ()):
        by_trial = family == "qwen4" and "pp" in axis  # Its layers hand on several residual streams.
        with pytest.raises(InputError, match="the one-device result" if by_trial else "does not go with"):
            train(config | keys, ranks, APP)
        return
    train(config | keys | {"model.freeze": []}, ranks, APP)
    assert_matches_plain_loop(config, documents)


@pytest.mark.parametrize(("family", "language"), [("llava", "mixtral"), ("smolvlm", "qwen3_moe")])
def test_experts_are_spread_behind_a_tower(family, language, mixed, config):
    documents = mixed(family, language)
    train(config | sizes(ep=2) | {"model.freeze": []}, 2, APP)
    assert_matches_plain_loop(config, documents)


@pytest.mark.parametrize(
    ("family", "ranks"),
    [("qwen2_5_vl", 1), ("idefics3", 2), *(pytest.param(f, 1, marks=pytest.mark.slow) for f in NEWER)],
)
def test_lora_matches_plain_peft(family, ranks, mixed, config):
    documents = mixed(family)
    # Gemma 4 does not scale its attention scores, so at the higher rate rounding grows with each step.
    config |= {"lora.rank": 4, "optimizer.lr": 0.02 if family == "gemma4" else 0.1}
    train(config, ranks, APP)
    assert_lora_matches_plain_peft(config, documents, APP)


def test_each_part_has_its_own_rate(mixed, config):
    documents = mixed("llava")
    train(config | {"model.freeze": [], "optimizer.groups": [{"match": "vision_tower", "lr": 0.1}]}, app=APP)
    model = oracle.load(config["model.name_or_path"])
    tower = set(model.model.vision_tower.parameters())
    groups = [{"params": list(tower), "lr": 0.1}, {"params": list(set(model.parameters()) - tower)}]
    assert_matches_plain_loop(config, documents, model, groups=groups)


def verify(words):
    return command("verify", *words, app=APP)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        pytest.param("gemma3", sizes(cp=2), marks=pytest.mark.slow),
        ("qwen3_vl", sizes(tp=2)),
        *(pytest.param(f, {}, marks=pytest.mark.slow) for f in NEWER),
    ],
    ids=str,
)
def test_verify_covers_the_tower(family, keys, mixed, config, capfd):
    mixed(family)
    assert run_ranks(2, verify, arguments(config | keys | {"model.freeze": []})) == [0, 0]


@pytest.mark.parametrize(
    ("family", "forgotten"),
    [
        ("gemma3", "two_way"),
        pytest.param("gemma4", "two_way", marks=pytest.mark.slow),
        ("qwen2_5_vl", "three_axes"),
    ],
)
def test_verify_catches_a_family_rule_that_is_left_out(family, forgotten, mixed, config, monkeypatch, capsys):
    from hp_models.architecture.families import VISION, VisionFamily

    mixed(family)
    assert getattr(VISION[family], forgotten)
    monkeypatch.setitem(VISION, family, VisionFamily())
    assert verify([*arguments(config), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["max_relative_error"] > 1e-2


def test_a_run_resumes_exactly_and_refuses_another_picture(mixed, config, tmp_path, capsys):
    mixed("smolvlm")
    train(config | {"output_dir": tmp_path / "whole"}, app=APP)
    train(config | {"training.stop_at_step": 1}, app=APP)
    before = (tmp_path / "10_0.png").read_bytes()
    vision.picture(30, 20, seed=5).save(tmp_path / "10_0.png")
    assert command("train", *arguments(config), app=APP) == 2
    assert "the data's tokens" in capsys.readouterr().err
    (tmp_path / "10_0.png").write_bytes(before)
    train(config, app=APP)
    assert_same_bits(config["output_dir"], tmp_path / "whole")


@pytest.mark.parametrize(
    "family", ["smolvlm", "qwen2_5_vl", *(pytest.param(f, marks=pytest.mark.slow) for f in NEWER)]
)
def test_the_export_keeps_the_token_limit_and_chats(family, mixed, config, tmp_path, capsys):
    mixed(family)
    limit = 70 if family == "gemma4" else 4  # It has no smaller size, and its tiny processor is at that one.
    train(config | {"data.max_image_tokens": limit, "training.train_iters": 1}, app=APP)
    export, image = config["output_dir"] / "model", vision.picture(200, 180)
    chat = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "ab"}]}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    source, processor = (AutoProcessor.from_pretrained(f) for f in (config["model.name_or_path"], export))
    before, inputs = (p.apply_chat_template(chat, **options) for p in (source, processor))
    slots = [int((found["input_ids"] == processor.image_token_id).sum()) for found in (before, inputs)]
    assert slots[1] <= limit and (limit < slots[0] or family == "gemma4")
    assert command("export", config["output_dir"], "--to", tmp_path / "again", app=APP) == 0
    assert (tmp_path / "again/model.safetensors").read_bytes() == (export / "model.safetensors").read_bytes()

    image.save(tmp_path / "new.png")
    capsys.readouterr()
    words = ["--image", tmp_path / "new.png", "--prompt", "ab", "--max-new-tokens", 8]
    assert command("chat", config["output_dir"], *words, app=APP) == 0
    tokens = oracle.load(export).generate(**inputs, max_new_tokens=8, do_sample=False)
    answer = processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    assert capsys.readouterr().out == printable(answer.strip()) + "\n"
    row = {"messages": [{"role": "user", "content": "<image>ab"}], "images": ["new.png"]}
    (tmp_path / "new.jsonl").write_text(json.dumps(row))
    words = ["--data", tmp_path / "new.jsonl", "eval.metrics=json_valid", "generation.max_new_tokens=8"]
    assert command("eval", config["output_dir"], *words, "--json", app=APP) == 0
    found = json.loads(capsys.readouterr().out)
    assert json.loads(Path(found["answers"]).read_text())["answer"] in processor.decode(tokens[0])
    assert "base" in found["scores"]["json_valid"]


def test_chat_answers_records_with_media(mixed, config, tmp_path):
    mixed("qwen3_vl")
    words = ["--data", config["data.source"], "--to", tmp_path / "answers.jsonl", "--max-new-tokens", 2]
    assert command("chat", config["model.name_or_path"], *words, app=APP) == 0
    lines = [json.loads(line) for line in (tmp_path / "answers.jsonl").read_text().splitlines()]
    assert len(lines) == 11 and all(isinstance(line["answer"], str) for line in lines)
    assert lines[3]["messages"][0]["content"].startswith("<video>")


def test_data_counts_media_and_names_the_settings(mixed, config, capsys):
    documents = mixed("qwen2_5_vl")
    assert command("data", *arguments(config), "--json", app=APP) == 0
    media = json.loads(capsys.readouterr().out)["media"]
    grids = (
        torch.cat([d.media["image_grid_thw"] for d in documents if "image_grid_thw" in d.media]).prod(1) // 4
    )
    assert media["image"] == {"count": 5, "tokens": grids.sum(), "most_tokens": grids.max()}
    assert command("data", *arguments(config), app=APP) == 0
    said = capsys.readouterr().out
    assert "data.max_image_tokens" in said and "data.video_frames" in said
    assert f"<|image_pad|> x {grids[0]} " in said


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"model.mtp_depth": 1}, "does not go with images"),
        ({"data.processor": {"do_splitting": False}}, "do_splitting is not a setting"),
        ({"data.media_root": "/nowhere"}, "mixed.json, line 1 (record 1): /nowhere/0_0.png: no such file"),
        ({"data.max_image_tokens": 3}, "Raise that to 16"),
    ],
    ids=str,
)
def test_bad_input_is_refused_before_the_run_begins(keys, said, mixed, config, capsys):
    mixed("llava")
    assert command("train", *arguments(config | keys), app=APP) == 2
    assert said in capsys.readouterr().err
    assert not config["output_dir"].exists()


def test_each_app_sends_the_others_work_to_it(mixed, config, capsys):
    assert command("train", *arguments(config), app=APP) == 2
    assert "hp-text-sft" in capsys.readouterr().err
    mixed("llava")
    assert command("train", *arguments(config | {"data.video_frames": 2})) == 2
    assert "hp-vlm-sft" in capsys.readouterr().err
