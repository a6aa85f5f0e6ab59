"""Each recipe's own `plan` command, on a config of its model's shape and samples of its full length."""

import json
import re
from pathlib import Path

import pytest
import transformers as tf

from hp_testkit import vision
from hp_testkit.tiny import tiny_tokenizer
from hp_trainer.config.reading import read_file
from hp_vlm_sft import APP as VLM
from manual import APPS
from runs import command

pytestmark = pytest.mark.slow
RECIPES = sorted((Path(__file__).parents[1] / "recipes").glob("*.yaml"))


def decoder(width, inner, layers, heads, key_heads, words):
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    shape = dict(zip(keys, (width, inner, layers, heads), strict=True))
    return shape | {"num_key_value_heads": key_heads, "vocab_size": words, "max_position_embeddings": 32768}


EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "head_dim": 128}
TIED = {"head_dim": 128, "tie_word_embeddings": True}
# The family, its shape, and billions of parameters.
MODELS = {
    "meta-llama/Llama-3.1-8B-Instruct": ("llama", decoder(4096, 14336, 32, 32, 8, 128256), 8.0),
    "meta-llama/Llama-3.3-70B-Instruct": ("llama", decoder(8192, 28672, 80, 64, 8, 128256), 70.6),
    "Qwen/Qwen3-30B-A3B-Instruct-2507": ("qwen3_moe", decoder(2048, 6144, 48, 32, 4, 151936) | EXPERTS, 30.5),
    "Qwen/Qwen3-4B-Instruct-2507": ("qwen3", decoder(2560, 9728, 36, 32, 8, 151936) | TIED, 4.0),
    "Qwen/Qwen3.5-9B": ("qwen3_5_text", decoder(4096, 12288, 32, 16, 4, 248320), 9.0),
    "Qwen/Qwen2.5-VL-7B-Instruct": ("qwen2_5_vl", decoder(3584, 18944, 28, 28, 4, 152064), 8.3),
}


def save_vlm(folder, family, shape):
    tiny = vision.save_tiny_vlm(folder.with_name("tiny"), family)
    like, config = tf.AutoProcessor.from_pretrained(tiny), tf.AutoConfig.from_pretrained(tiny)
    parts = (tf.Qwen2VLImageProcessor(), like.tokenizer, tf.Qwen2VLVideoProcessor(), like.chat_template)
    tf.Qwen2_5_VLProcessor(*parts).save_pretrained(folder)
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    tower = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": shape["hidden_size"]}
    ids = {key: value for key, value in config.to_dict().items() if key.endswith("_token_id")}
    text = shape | {"rope_parameters": rope, "eos_token_id": 2}
    tf.AutoConfig.for_model(family, text_config=text, vision_config=tower, **ids).save_pretrained(folder)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.stem)
def test_a_recipe_fits_the_devices_that_it_names(recipe, tmp_path, capsys):
    name, flags = re.search(r"(hp-\S+) plan \S+ --data \S+ (.*)", recipe.read_text()).groups()
    settings, folder = read_file(recipe), tmp_path / "model"
    family, shape, billions = MODELS[settings["model"]["name_or_path"]]
    record, length = {"instruction": "Go on."}, settings["data"]["max_seq_len"] - 32
    if name == VLM.name:
        save_vlm(folder, family, shape)
        vision.picture(1000, 1000).save(tmp_path / "large.png")
        record = {"instruction": "<image>", "images": ["large.png"]}
        length -= settings["data"]["max_image_tokens"]
    else:
        tf.AutoConfig.for_model(family, **shape, eos_token_id=2).save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
    if "preference" in settings:
        record |= {"chosen": "a" * length, "rejected": "b" * length}
    elif "grpo" in settings:
        record = {"question": "a" * length, "answer": "1"}
    else:
        record["output"] = "a" * length
    line = json.dumps(record) + "\n"
    (data := tmp_path / "data.jsonl").write_text(line * settings["training"]["global_batch_size"])

    app = APPS[name]
    assert command("plan", recipe, "--model", folder, "--data", data, *flags.split(), "--json", app=app) == 0
    answer = json.loads(capsys.readouterr().out)
    assert answer["parameters"] / 1e9 == pytest.approx(billions, abs=0.1)
    best = answer["candidates"][0]
    print(recipe.stem, best)
    assert best["fits"]
    assert best["dry_run"], best["note"]
    # The layout is the recipe's own.
    assert not [override for override in best["overrides"] if override.startswith("accelerator.")]
