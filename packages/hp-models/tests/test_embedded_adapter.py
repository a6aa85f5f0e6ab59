"""An adapter beside a model's weights, against what from_pretrained makes of that folder."""

import json

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from hp_models import ModelError, ModelSource, PretrainedLoader, build_model, export_model
from hp_testkit import oracle
from hp_testkit.tiny import save_tiny, tiny_model


def with_adapter(folder, family, config):
    torch.manual_seed(0)
    adapted = get_peft_model(tiny_model(family), config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(save_tiny(folder, family), save_embedding_layers=False)
    return folder


def loader_of(folder):
    source = ModelSource(str(folder))
    return PretrainedLoader(source, build_model(source.config))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 3}}),
        ("qwen2", {"use_dora": True, "modules_to_save": ["lm_head", "input_layernorm"]}),
        ("gpt2", {"use_dora": True, "fan_in_fan_out": True}),
    ],
)
def test_the_weights_are_those_that_the_adapted_model_computes_with(family, options, tmp_path):
    folder = with_adapter(
        tmp_path / "source", family, LoraConfig(r=4, target_modules="all-linear", **options)
    )
    export_model(loader_of(folder), [], {}.__getitem__, tmp_path / "export")
    ids = torch.arange(9)[None]
    if options.get("use_dora"):  # from_pretrained does not find DoRA's magnitudes in the file.
        expected = PeftModel.from_pretrained(tiny_model(family), folder)(ids).logits
    else:
        expected = AutoModelForCausalLM.from_pretrained(folder)(ids).logits
    torch.testing.assert_close(oracle.load(tmp_path / "export")(ids).logits, expected, atol=1e-4, rtol=0)
    assert not torch.allclose(tiny_model(family)(ids).logits, expected, atol=0.01)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("config", "edit", "said"),
    [
        (IA3Config(target_modules=["v_proj"], feedforward_modules=[]), {}, "no LoRA"),
        (LoraConfig(target_modules=["q_proj"]), {"init_lora_weights": "pissa"}, "pissa"),
        (LoraConfig(target_modules=["q_proj"]), {"target_modules": ["k_proj"]}, "do not agree"),
        (LoraConfig(target_modules=["embed_tokens"]), {}, "as a linear layer"),
        (LoraConfig(target_modules=["lm_head"]), {}, "tied"),
    ],
)
def test_what_cannot_be_merged_exactly_is_refused(config, edit, said, tmp_path):
    file = with_adapter(tmp_path, "llama", config) / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | edit))
    with pytest.raises(ModelError, match=said):
        loader_of(tmp_path)
    file.rename(tmp_path / "moved.json")
    assert not loader_of(tmp_path).merges_adapter
