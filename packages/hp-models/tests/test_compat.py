"""What hp-models assumes of transformers' private names."""

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from hp_models import _compat
from hp_testkit.tiny import tiny_config, tiny_model


def test_init_weights_applies_the_models_rule():
    layer = nn.Linear(64, 64)
    with torch.no_grad():
        _compat.init_weights(tiny_model("llama", initializer_range=0.9), layer)
    assert 0.8 < layer.weight.std() < 1


def test_fp32_only_patterns_name_deepseeks_router_bias():
    assert any("e_score_correction_bias" in p for p in _compat.fp32_only_patterns(tiny_model("deepseek_v3")))
    assert not _compat.fp32_only_patterns(tiny_model("llama"))


def test_only_recorded_conversions_are_reverted():
    model = tiny_model("llama")
    _compat.record_weight_conversions(model, [_compat.WeightRenaming("old_norm", "final_norm")])
    assert list(_compat.revert_weight_conversion(model, {"final_norm.weight": torch.ones(1)})) == [
        "old_norm.weight"
    ]


def test_relative_imports_are_module_names(tmp_path):
    (tmp_path / "own.py").write_text("import torch\nfrom .base import Model\n")
    assert _compat.get_relative_imports(tmp_path / "own.py") == ["base"]


def test_a_tokenizer_class_is_found_by_name_and_names_its_files():
    assert "merges.txt" in _compat.tokenizer_class_from_name("GPT2Tokenizer").vocab_files_names.values()


def test_the_grouped_forward_multiplies_by_one_global_function():
    assert _compat.GROUPED_LINEAR in _compat.grouped_experts_forward.__code__.co_names


def test_implementations_can_be_set_in_a_config_alone():
    model = AutoModelForCausalLM.from_config(tiny_config("mixtral"))
    _compat.set_attention_implementation(model.config, "own_flash")
    _compat.set_experts_implementation(model.config, "own")
    layer = model.model.layers[0]
    assert _compat.attention_implementation(layer.self_attn.config) == "own_flash"
    assert _compat.experts_implementation(layer.mlp.experts.config) == "own"
    assert not {"own", "own_flash"} & set(map(str, model.config.to_dict().values()))


def test_operators_are_told_from_torchs_functions():
    assert _compat.is_operator(torch.ops.hp.attention) and _compat.is_operator(torch.ops.hp.attention.default)
    assert not _compat.is_operator(torch.add)


def test_a_layers_own_settings_can_be_changed():
    config = tiny_config("gemma4_text")
    for settings in _compat.per_layer_overrides(config):
        settings["head_dim"] = 24
    layers = AutoModelForCausalLM.from_config(config).model.layers
    # Older versions have a key for the global layers' heads instead.
    assert layers[1].self_attn.head_dim == vars(config).get("global_head_dim", 24)
