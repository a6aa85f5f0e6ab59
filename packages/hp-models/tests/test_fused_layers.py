import copy
import sys

import pytest
import torch
from torch import nn
from transformers.models.cohere.modeling_cohere import CohereAttention

import hp_kernels
from hp_mesh import Layout, MeshContext
from hp_models import ExecutionPath, Lora, ModelWithLoss, probe
from hp_models.fused.layers import with_fused_rope
from hp_parallel import distribute
from hp_parallel.activation_checkpoint import checkpoint_block
from hp_testkit.tiny import tiny_model


def fused_kinds(wrapper):
    return {name.rpartition(".")[2] for name, module in wrapper.named_modules() if "forward" in vars(module)}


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
        ("llama", None, {"input_layernorm", "mlp", "self_attn", "q_proj"}),
        ("qwen3", None, {"q_norm", "mlp"}),
        ("gemma2", None, {"pre_feedforward_layernorm", "mlp"}),
        ("qwen2", Lora(rank=2, alpha=6), {"q_proj", "down_proj", "mlp"}),
    ],
)
def test_fused_layers_give_the_models_own_gradients_and_keep_less(family, lora, kinds, dtype, tolerance):
    wrapper = ModelWithLoss(tiny_model(family), ExecutionPath("eager"), lora=lora).to(dtype)
    for name, parameter in wrapper.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.1)
    kept_before, expected = kept_and_gradients(wrapper.model)
    wrapper.fuse()
    assert kinds <= fused_kinds(wrapper)
    kept, found = kept_and_gradients(wrapper.model)
    assert kept < kept_before
    assert max((a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)) < tolerance


@pytest.mark.parametrize("recomputes", [False, True])
def test_the_last_mlp_computes_only_the_targets_and_the_gradients_are_the_models_own(recomputes):
    plain, ids, places = tiny_model("llama"), torch.arange(3, 43), torch.arange(40)
    path = probe(plain.config)
    wrapper = ModelWithLoss(copy.deepcopy(plain), path)
    wrapper.model.set_attn_implementation(path.attention)
    wrapper.fuse()
    wrapper.narrow_last_layer()
    seen, losses = [], []
    for block in wrapper.blocks:
        block.mlp.gate_proj.register_forward_pre_hook(lambda _, given: seen.append(given[0].shape[1]))
        if recomputes:
            checkpoint_block(block, selective=False)
    # Both forwards come before a backward, as in a pipeline. Two targets follow one token.
    for rows in (torch.tensor([30, 31, 31]), torch.arange(5, 12)):
        inputs = wrapper.prepare(
            ids, places, torch.tensor([0, 40]), rows, ids[rows + 1], torch.ones(len(rows))
        )
        losses.append(wrapper(inputs).total)
        nn.functional.cross_entropy(
            plain(ids[None]).logits[0, rows], ids[rows + 1], reduction="sum"
        ).backward()
    assert seen == [40, 2, 40, 7]
    for loss in losses:
        loss.backward()
    for ours, theirs in zip(wrapper.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "change",
    [
        lambda out: out.clamp(max=1e4),
        lambda out: out * 1.001,
        lambda out: nn.functional.dropout(out, 1e-9),
    ],
)
def test_a_layer_that_only_looks_like_a_known_one_keeps_its_forward(change):
    wrapper = ModelWithLoss(tiny_model("llama"), ExecutionPath("eager"))
    mlp, other = (block.mlp for block in wrapper.blocks)
    usual = type(mlp).forward
    mlp.__class__ = type("Changed", (type(mlp),), {"forward": lambda self, x: change(usual(self, x))})
    wrapper.fuse()
    assert ("forward" in vars(mlp), "forward" in vars(other)) == (False, True)


@pytest.mark.parametrize("name", ["input_layernorm", "mlp"])
def test_a_norm_or_silu_that_differs_only_in_its_small_outputs_keeps_its_forward(name):
    wrapper = ModelWithLoss(tiny_model("llama"), ExecutionPath("eager"))
    changed, other = (block.get_submodule(name) for block in wrapper.blocks)
    usual = type(changed).forward

    def forward(self, x):
        return (out := usual(self, x)) + 5e-7 * out.abs().amax(-1, keepdim=True)

    changed.__class__ = type(type(changed).__name__, (type(changed),), {"forward": forward})
    wrapper.fuse()
    assert ("forward" in vars(changed), "forward" in vars(other)) == (False, True)


def test_adapters_that_peft_switches_off_are_off():
    plain, ids = tiny_model("llama"), torch.arange(3, 43)[None]
    wrapper = ModelWithLoss(copy.deepcopy(plain), ExecutionPath("eager"), lora=Lora(rank=2, alpha=6))
    wrapper.fuse()
    for module in wrapper.modules():
        if hasattr(module, "lora_B"):
            nn.init.normal_(module.lora_B.default.weight)
            module.enable_adapters(False)
    torch.testing.assert_close(wrapper.model(ids).logits, plain(ids).logits)


def test_interleaved_rope_is_left_alone_also_while_the_kernel_is_off(monkeypatch):
    monkeypatch.setattr("hp_kernels.cpu.tokenwise.supports_rope", lambda *_: False)
    assert with_fused_rope(CohereAttention.forward) is None


def test_another_activation_and_an_adapters_dropout_are_left_alone():
    wrapper = ModelWithLoss(
        tiny_model("llama", hidden_act="gelu"),
        ExecutionPath("eager"),
        lora=Lora(rank=2, alpha=2, dropout=0.1),
    )
    wrapper.fuse()
    assert not fused_kinds(wrapper) & {"mlp", "act_fn", "q_proj"}


def test_another_rope_is_left_alone_and_no_class_changes():
    wrappers = [ModelWithLoss(tiny_model(family), ExecutionPath("eager")) for family in ("llama", "gpt_oss")]
    attention = type(wrappers[0].blocks[0].self_attn)
    names = dict(vars(sys.modules[attention.__module__])), dict(vars(attention))
    for wrapper in wrappers:
        wrapper.fuse()
    assert ["self_attn" in fused_kinds(wrapper) for wrapper in wrappers] == [True, False]
    assert names == (dict(vars(sys.modules[attention.__module__])), dict(vars(attention)))


def test_a_linear_layer_does_not_keep_what_a_norm_or_gate_gave_it():
    x, weight, matrix = (torch.randn(shape, requires_grad=True) for shape in ((50, 8), (8,), (8, 8)))
    for given in (hp_kernels.fused_rms_norm(x, weight, 0.1), hp_kernels.fused_gated_activation(x, x, "silu")):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
            hp_kernels.fused_linear(given, matrix, None)
        assert {tensor.data_ptr() for tensor in kept if len(tensor) == 50} == {x.data_ptr()}


@pytest.mark.parametrize("tied", [True, False])
def test_gradients_that_go_straight_to_their_sums_are_the_models_own(tied):
    plain = tiny_model("llama", tie_word_embeddings=tied, pad_token_id=5)
    wrapper = ModelWithLoss(copy.deepcopy(plain), ExecutionPath("eager"))
    wrapper.fuse()
    weights = distribute(
        wrapper, wrapper.blocks, MeshContext(Layout(), torch.device("cpu")), names_from=wrapper.model
    )
    # The second step must not see the first one's sums.
    for step in torch.randint(3, 12, (2, 2, 40)):
        weights.after_update()
        plain.zero_grad()
        for ids in step:
            weights.before_micro_batch(last=False)
            places = torch.arange(40)
            wrapper(
                wrapper.prepare(ids, places, torch.tensor([0, 40]), places[:-1], ids[1:], torch.ones(39))
            ).total.backward()
            (39 * plain(input_ids=ids[None], labels=ids[None]).loss).backward()
        weights.finish_gradients()
        for name, parameter in plain.named_parameters():
            assert (weights.trainable[name].grad - parameter.grad).norm() < 1e-5 * parameter.grad.norm(), name
