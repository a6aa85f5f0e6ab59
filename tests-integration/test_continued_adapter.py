"""Training that goes on from an adapter, hp's or peft's."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from adapted import assert_same_step, step_on
from hp_testkit import oracle
from hp_trainer import InputError, Trainer
from quantized import dequantized
from runs import arguments, assert_same_bits, command, nested, train


def saved_by_peft(base, folder, **options):
    torch.manual_seed(1)
    options = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj"]} | options
    model = get_peft_model(oracle.load(base), LoraConfig(task_type="CAUSAL_LM", **options))
    with torch.no_grad():
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "ranks", "options", "keys"),
    [
        ("llama", 1, {"use_rslora": True, "layers_to_transform": [1], "trainable_token_indices": [5, 1]}, {}),
        ("qwen2", 1, {"modules_to_save": ["lm_head", "norm"]}, {"model.quantization": "nf4"}),
        ("gpt_oss", 1, {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}, {}),
        pytest.param("qwen2", 2, {"modules_to_save": ["embed_tokens"]}, {}, marks=pytest.mark.slow),
        pytest.param("qwen2", 2, {}, {"accelerator.tp_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_it_starts_where_peft_s_adapter_stands(config, chats, models, tmp_path, family, ranks, options, keys):
    adapter, out = saved_by_peft(models(family), tmp_path / "adapter", **options), tmp_path / "out"
    load = dequantized if "model.quantization" in keys else oracle.load
    found = step_on(ranks, config | keys | {"model.name_or_path": adapter}, chats, out, 0)
    model = assert_same_step(found, load(models(family)), adapter, chats)
    again = assert_same_step(found, load(models(family)), out / "adapter", chats)
    for one in (model, again):
        torch.testing.assert_close(
            oracle.weights_of(oracle.load(out)), oracle.weights_of(one.merge_and_unload())
        )


def test_hp_s_adapter_brings_its_tokens_and_is_the_reference(config, chats, models, tmp_path):
    chats[0][1]["content"] = "<new>"
    oracle.write_chats(config["data.source"], chats)
    train(config | {"lora.rank": 4, "model.new_tokens": "<new>", "lora.also_train": "model.norm"})
    run, records = config["output_dir"], [{"messages": chat} for chat in chats[:3]]
    merged, continued = (
        Trainer(nested({"model.name_or_path": run / name, "training.precision": "fp32"}))
        for name in ("model", "adapter")
    )
    samples = continued.encode(records)
    expected = merged.logprobs(merged.encode(records))
    continued.forward_backward(samples)
    assert continued.optimizer_step().lr == 2e-4
    assert not torch.allclose(continued.logprobs(samples)[0], expected[0], atol=1e-4)
    torch.testing.assert_close(continued.logprobs(samples, reference=True), expected, atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="holds the model that this Trainer reads from"):
        continued.export(run)


def test_such_a_run_resumes_exports_and_verifies(config, tmp_path):
    base = config["model.name_or_path"]
    adapter = saved_by_peft(base, tmp_path / "adapter", modules_to_save=["input_layernorm"])
    config |= {"model.name_or_path": adapter}
    train(config | {"output_dir": tmp_path / "whole"})
    train(config | {"training.stop_at_step": 1})
    run = config["output_dir"]
    assert command("train", run / "config.yaml", "training.stop_at_step=null") == 0
    assert_same_bits(run, tmp_path / "whole")
    assert command("export", run, "--to", tmp_path / "again") == 0
    written = json.loads((tmp_path / "again" / "adapter" / "adapter_config.json").read_text())
    assert (written["base_model_name_or_path"], written["r"], written["lora_alpha"]) == (str(base), 3, 5)
    merged = PeftModel.from_pretrained(oracle.load(base), run / "adapter").merge_and_unload()
    torch.testing.assert_close(oracle.weights_of(oracle.load(tmp_path / "again")), oracle.weights_of(merged))
    assert command("verify", "--layers", 1, *arguments(config)) == 0
    saved_by_peft(base, adapter, modules_to_save=["post_attention_layernorm"])
    with pytest.raises(InputError, match="the model's weights"):
        train(config | {"training.epochs": 2})


@pytest.mark.parametrize(
    ("options", "edits", "keys", "said"),
    [
        ({"use_dora": True}, {}, {}, "its use_dora is true"),
        ({"rank_pattern": {"q_proj": 2}}, {}, {}, "its rank_pattern is"),
        ({}, {"init_lora_weights": "pissa"}, {}, "its init_lora_weights is"),
        ({}, {"an_option_of_tomorrow": 2}, {}, "its an_option_of_tomorrow is 2"),
        ({}, {"r": 2}, {}, r"do not agree about model\.layers\.0"),
        ({}, {"base_model_name_or_path": "/nowhere"}, {}, "Correct base_model_name_or_path"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, {}, {}, "embed_tokens"),
        ({"modules_to_save": ["lm_head"]}, {}, {}, "apart from the tensor tied to it"),
        ({}, {}, {"lora.rank": 8}, r"lora\.rank=8, and the adapter .* has 3"),
        ({}, {}, {"lora.targets": "q_proj"}, r"differ in .*v_proj.*\nRemove lora\.targets"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_hp_cannot_reproduce_is_refused(config, tmp_path, options, edits, keys, said):
    adapter = saved_by_peft(config["model.name_or_path"], tmp_path / "adapter", **options)
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | edits))
    with pytest.raises(InputError, match=said):
        train(config | keys | {"model.name_or_path": adapter})
