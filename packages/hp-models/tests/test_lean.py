import pytest
import torch
from torch import nn

from hp_models import Lora, Method, Stage
from hp_testkit.tiny import tiny_model


def lean_kinds(stage):
    return {name.rpartition(".")[2] for name, module in stage.named_modules() if "forward" in vars(module)}


def kept_and_gradients(model):
    kept, ids = {}, torch.arange(3, 43)[None]

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = model(input_ids=ids, labels=ids).loss
    return sum(kept.values()), torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 6e-2)])
@pytest.mark.parametrize(
    ("family", "lora", "kinds"),
    [
        ("llama", None, {"input_layernorm", "mlp"}),
        ("qwen3", None, {"q_norm", "mlp"}),
        ("gemma2", None, {"pre_feedforward_layernorm"}),
        ("qwen2", Lora(rank=2, alpha=6), {"q_proj", "down_proj", "mlp"}),
    ],
)
def test_lean_layers_give_the_models_own_gradients_and_keep_less(family, lora, kinds, dtype, tolerance):
    stage = Stage(tiny_model(family), Method("eager"), lora=lora).to(dtype)
    for name, parameter in stage.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.1)
    kept_before, expected = kept_and_gradients(stage.model)
    stage.make_lean()
    assert kinds <= lean_kinds(stage)
    kept, found = kept_and_gradients(stage.model)
    assert kept < kept_before
    assert max((a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)) < tolerance


@pytest.mark.parametrize(
    "change",
    [
        lambda out: out.clamp(max=1e4),
        lambda out: out * 1.001,
        lambda out: nn.functional.dropout(out, 1e-9),
    ],
)
def test_a_layer_that_only_looks_like_a_known_one_keeps_its_forward(change):
    stage = Stage(tiny_model("llama"), Method("eager"))
    mlp, other = (block.mlp for block in stage.blocks)
    usual = type(mlp).forward
    mlp.__class__ = type("Changed", (type(mlp),), {"forward": lambda self, x: change(usual(self, x))})
    stage.make_lean()
    assert ("forward" in vars(mlp), "forward" in vars(other)) == (False, True)


def test_another_activation_and_an_adapters_dropout_are_left_alone():
    stage = Stage(
        tiny_model("llama", hidden_act="gelu"), Method("eager"), lora=Lora(rank=2, alpha=2, dropout=0.1)
    )
    stage.make_lean()
    assert lean_kinds(stage) == {"input_layernorm", "post_attention_layernorm"}
