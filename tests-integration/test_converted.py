"""Other tools' configs are converted, and then train as the tool's settings say."""

import json
import re

import pytest
import yaml
from transformers import AutoProcessor

from hp_testkit import oracle, vision
from manual import APPS
from post_training import make_pairs, write
from runs import command

FACTORY = "model_name_or_path: MODEL\ndataset: {data}\ndataset_dir: .\ntemplate: qwen\nmax_steps: 2\n"
AXOLOTL = "base_model: MODEL\nlearning_rate: 1e-3\nmax_steps: 2\nmicro_batch_size: 2\nsequence_len: 2048\n"
TRL = "model_name_or_path: MODEL\ndataset_name: {data}.jsonl\nmax_steps: 2\nper_device_train_batch_size: 4\n"
FILES = {
    "full": (FACTORY + "finetuning_type: full\nweight_decay: 0.1\nval_size: 4", "chats", 8),
    "freeze": (FACTORY + "finetuning_type: freeze\nfreeze_trainable_layers: 1", "chats", 8),
    "lora+": (FACTORY + "loraplus_lr_ratio: 4\nper_device_train_batch_size: 3", "chats", 3),
    "orpo": (FACTORY + "stage: dpo\npref_loss: orpo\nper_device_train_batch_size: 2", "pairs", 2),
    "qlora": (
        AXOLOTL + "adapter: qlora\nlora_r: 4\noptimizer: paged_adamw_8bit\n"
        "datasets: [{{path: {data}.jsonl, type: chat_template, split: 'train[:50%]'}}]",
        "chats",
        2,
    ),
    "head": (TRL + "use_peft: true\nlora_modules_to_save: [embed_tokens, lm_head]", "chats", 4),
    "dpo": (TRL + "beta: 0.2\nuse_peft: true", "pairs", 4),
    "rm": (FACTORY + "stage: rm\nper_device_train_batch_size: 2", "pairs", 2),
    "seq-cls": (TRL + "use_peft: true\nlora_task_type: SEQ_CLS\ndataset_streaming: true", "pairs", 4),
    "bradley-terry": (
        AXOLOTL + "reward_model: true\nnum_labels: 1\nmodel_type: AutoModelForSequenceClassification\n"
        "datasets: [{{path: {data}.jsonl, type: bradley_terry.chat_template}}]",
        "orca",
        2,
    ),
    "grpo": (
        TRL + "reward_funcs: [own.rewards.size]\nnum_generations: 2\nmax_completion_length: 4",
        "chats",
        2,
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_a_converted_config_trains(name, models, tmp_path, monkeypatch, capsys):
    text, data, batch = FILES[name]
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "MODEL").symlink_to(models())
    (tmp_path / "own").mkdir()
    (tmp_path / "own/rewards.py").write_text(
        "def size(completion_ids, **_): return list(map(sum, completion_ids))"
    )
    oracle.write_chats(tmp_path / "chats.jsonl", oracle.make_chats(24))
    write(tmp_path / "pairs.jsonl", make_pairs())
    orca = [{"system": "", "input": f"q{n}", "chosen": "a", "rejected": "b"} for n in range(6)]
    write(tmp_path / "orca.jsonl", orca)
    info = {data: {"file_name": f"{data}.jsonl", "formatting": "sharegpt"}}
    (tmp_path / "dataset_info.json").write_text(json.dumps(info))
    (tmp_path / "in.yaml").write_text(text.format(data=data))

    assert command("init", "--from", "in.yaml") == 0
    (tmp_path / "hp.yaml").write_text(result := capsys.readouterr().out)
    assert command("train", "hp.yaml", app=APPS[re.search(r"(hp-\S+) train", result)[1]]) == 0
    out = tmp_path / yaml.safe_load(result)["output_dir"]
    steps = [
        line for line in map(json.loads, (out / "metrics.jsonl").read_text().splitlines()) if line["step"]
    ]
    assert [line["data/step_samples"] for line in steps] == [batch, batch]
    assert (out / "adapter").exists() == (name in ("lora+", "orpo", "qlora", "head", "dpo", "rm", "seq-cls"))
    is_classifier = "Classification" in (out / "model/config.json").read_text()
    assert is_classifier == (name in ("rm", "seq-cls", "bradley-terry"))
    assert (out / "stream.json").exists() == (name == "seq-cls")


def test_a_term_that_centres_the_rewards_is_not_dropped_in_silence(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = FILES["bradley-terry"][0].format(data="orca")
    (tmp_path / "in.yaml").write_text(f"{text}\ncenter_rewards_coefficient: 0.01")
    assert command("init", "--from", "in.yaml") == 2
    assert "no term that centres" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "family"), [("dpo", "qwen2_5_vl"), ("rm", "qwen3_5")])
def test_a_converted_config_trains_on_pairs_with_images(stage, family, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    vision.save_tiny_vlm(tmp_path / "MODEL", family)
    vision.picture(16, 16).save("a.png")
    sides = {side: {"from": "gpt", "value": side} for side in ("chosen", "rejected")}
    asked = ([{"from": "human", "value": f"<image>q{n}"}] for n in range(4))
    write(tmp_path / "pairs.jsonl", [{"conversations": one, "images": ["a.png"], **sides} for one in asked])
    columns = {"messages": "conversations", "chosen": "chosen", "rejected": "rejected", "images": "images"}
    info = {"file_name": "pairs.jsonl", "formatting": "sharegpt", "ranking": True, "columns": columns}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"pairs": info}))
    text = FACTORY.format(data="pairs").replace("template: qwen", "template: qwen2_vl")
    (tmp_path / "in.yaml").write_text(f"{text}stage: {stage}\nper_device_train_batch_size: 2")

    assert command("init", "--from", "in.yaml") == 0
    (tmp_path / "hp.yaml").write_text(result := capsys.readouterr().out)
    assert "hp-post-train[vision]" in result
    assert command("train", "hp.yaml", app=APPS["hp-post-train"]) == 0
    out = tmp_path / yaml.safe_load(result)["output_dir"]
    assert oracle.read_metrics(out)[-1]["training/reward_margin"] > 0
    assert AutoProcessor.from_pretrained(out / "model").image_processor
