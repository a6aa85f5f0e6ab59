"""LoRA on quantized weights, against plain transformers and peft on the decoded ones."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch.autograd.graph import saved_tensors_hooks
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import hp_graph_train
from adapted import assert_same_step, step_on
from hp_testkit import oracle
from hp_testkit.tiny import tiny_tokenizer
from hp_trainer import InputError, Trainer
from quantized import BNB, dequantized, in_bf16, quantized_and_decoded, save_like
from runs import arguments, assert_same_bits, command, nested, sizes, train

slow = pytest.mark.slow
NF4 = {"model.quantization": "nf4", "lora.rank": 4}
EXPERTS = {"lora.experts": True}
LEAN = {"model.activation_checkpointing": "offload", "model.mlp_chunk_tokens": 24}
REPLICAS = {"fsdp_config.dp_shard_size": 1}


@pytest.fixture
def chats(chats):
    for chat in chats[2:5]:
        chat[0]["content"] = "a prompt that several samples begin with"
    return chats[:7]


@pytest.mark.parametrize(
    ("family", "ranks", "keys"),
    [
        ("llama", 1, {"data.share_prefixes": True}),
        ("qwen2", 2, LEAN),
        ("qwen3_moe", 1, EXPERTS),
        ("gpt_oss", 2, {"model.activation_checkpointing": "selective"}),
        ("qwen3_5_text", 1, LEAN),
        ("gpt2", 1, {"lora.targets": "c_attn"}),
        pytest.param("qwen3_5_text", 2, {}, marks=slow),
        pytest.param("qwen3_5_moe_text", 2, LEAN | EXPERTS, marks=slow),
        pytest.param("llama", 2, REPLICAS | {"model.activation_checkpointing": "full"}, marks=slow),
        pytest.param("llama", 1, {"model.activation_checkpointing": "selective"}, marks=slow),
        pytest.param("llama", 2, sizes(cp=2), marks=slow),
        pytest.param("mistral", 2, sizes(pp=2) | LEAN, marks=slow),
        pytest.param("llama", 1, {"fsdp_config.cpu_offload": True}, marks=slow),
        *(
            pytest.param(family, 1, {}, marks=slow)
            for family in (
                "deepseek_v3",
                "llama4_text",
                "jamba",
                "nemotron_h",
                "gemma4_text",
                "bloom",
                "lfm2",
            )
        ),
        pytest.param("llama4_text", 1, {"model.activation_checkpointing": "selective"}, marks=slow),
    ],
)
def test_nf4_gives_the_gradients_and_the_export_of_the_dequantized_model(
    config, chats, models, tmp_path, family, ranks, keys
):
    source, out = models(family), tmp_path / "out"
    found = step_on(ranks, config | NF4 | keys | {"model.name_or_path": source}, chats, out)
    model = assert_same_step(found, dequantized(source), out / "adapter", chats, tolerance=3e-4)
    torch.testing.assert_close(
        oracle.weights_of(oracle.load(out)), oracle.weights_of(model.merge_and_unload())
    )


def test_nf4_quantizes_from_the_checkpoint_s_own_type(config, chats, models, tmp_path):
    source = in_bf16(models("mixtral"), tmp_path / "bf16")
    keys = {"model.name_or_path": source, "checkpoint.export_dtype": "fp32", "lora.targets": "q_proj"}
    found = step_on(1, config | NF4 | keys, chats, out := tmp_path / "out")
    expected = dequantized(source, torch.bfloat16)
    name = "model.layers.1.mlp.experts.gate_up_proj"
    assert torch.equal(oracle.load(out).get_parameter(name), expected.get_parameter(name))
    assert_same_step(found, expected, out / "adapter", chats)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_in_bf16_it_is_lora_on_the_dequantized_model(config, chats, models, tmp_path, family):
    source, config = in_bf16(models(family), tmp_path / "bf16"), config | {"training.precision": "bf16"}
    dequantized(source, torch.bfloat16).save_pretrained(decoded := tmp_path / "decoded")
    tiny_tokenizer().save_pretrained(decoded)
    found = step_on(1, config | NF4 | {"model.name_or_path": source}, chats, tmp_path / "nf4")
    expected = step_on(1, config | {"model.name_or_path": decoded, "lora.rank": 4}, chats, tmp_path / "plain")
    torch.testing.assert_close(found[:2], expected[:2], rtol=0, atol=0)
    if family == "llama":  # Rounding changes some of a mixture's routings.
        assert_same_step(found, oracle.load(decoded), tmp_path / "nf4" / "adapter", chats, tolerance=0.1)


@pytest.mark.parametrize(
    ("scheme", "family", "ranks"),
    [
        ("nf4", "mixtral", 1),
        ("fp8", "qwen3_moe", 1),
        ("mxfp4", "gpt_oss", 1),
        ("fp8 by tensor", "llama", 1),
        ("fp4", "llama", 1),
        pytest.param("fp8", "deepseek_v3", 2, marks=slow),
        pytest.param("mxfp4", "gpt_oss", 2, marks=slow),
    ],
)
def test_a_quantized_checkpoint_trains_as_it_is(config, chats, models, tmp_path, scheme, family, ranks):
    source = models(family, hidden_size=64, intermediate_size=128)
    quantized, decoded = quantized_and_decoded(source, tmp_path, scheme)
    keys, out = {"model.name_or_path": quantized, "lora.rank": 4}, tmp_path / "out"
    found = step_on(ranks, config | keys, chats, out)
    model = assert_same_step(found, oracle.load(decoded), out / "adapter", chats, tolerance=3e-4)
    assert "quantization_config" not in json.loads((out / "config.json").read_text())
    torch.testing.assert_close(
        oracle.weights_of(oracle.load(out)), oracle.weights_of(model.merge_and_unload())
    )
    # Its weights are about as small in memory as in the files. The adapter comes on top.
    adapter = (out / "adapter" / "adapter_model.safetensors").stat().st_size
    assert found[2] - adapter < 1.3 * (quantized / "model.safetensors").stat().st_size


def test_a_checkpoint_that_transformers_saved_in_4_bits_is_the_model_that_nf4_makes(config, chats, tmp_path):
    source, saved = config["model.name_or_path"], tmp_path / "saved"
    options = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    AutoModelForCausalLM.from_pretrained(source, quantization_config=options).save_pretrained(saved)
    tiny_tokenizer().save_pretrained(saved)
    own = step_on(1, config | NF4, chats, tmp_path / "own")
    theirs = step_on(1, config | {"model.name_or_path": saved, "lora.rank": 4}, chats, tmp_path / "theirs")
    torch.testing.assert_close(own[:2], theirs[:2], rtol=0, atol=0)


def test_quantization_none_trains_the_decoded_model_in_full(config, tmp_path):
    quantized, decoded = quantized_and_decoded(config["model.name_or_path"], tmp_path, "fp8")
    train(config | {"model.name_or_path": quantized, "model.quantization": "none"})
    train(config | {"model.name_or_path": decoded, "output_dir": tmp_path / "plain"})
    assert_same_bits(config["output_dir"], tmp_path / "plain")


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "llama4_text"])
def test_no_decoded_weight_is_kept_for_the_backward(config, chats, models, family):
    keys = {k: v for k, v in config.items() if k not in ("output_dir", "data.source")}
    trainer = Trainer(nested(keys | NF4 | {"model.name_or_path": models(family), "lora.targets": "q_proj"}))
    weights = [w for w in dequantized(models(family)).model.layers.parameters() if w.numel() >= 512]
    saved = []
    with saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        trainer.forward_backward(trainer.encode([{"messages": chats[0]}]))
    assert any(tensor.dtype == torch.uint8 for tensor in saved)
    values = [tensor.flatten().sort().values for tensor in saved if tensor.is_floating_point()]
    assert not any(torch.equal(w.flatten().sort().values, own) for w in weights for own in values)


def test_a_run_resumes_exports_and_verifies(config, tmp_path, capsys):
    config |= NF4 | {"training.global_batch_size": 3, "model_integration.mode": "runtime"}
    train(config | {"output_dir": tmp_path / "whole"})
    assert "bits each" in capsys.readouterr().out
    train(config | {"training.stop_at_step": 1})
    with pytest.raises(InputError, match=r"model\.quantization"):
        train(config | {"model.quantization": "none"})
    train(config)
    assert_same_bits(run := config["output_dir"], tmp_path / "whole")
    assert command("export", run, "--to", tmp_path / "again") == 0
    exports = (load_file(folder / "model.safetensors") for folder in (run / "model", tmp_path / "again"))
    torch.testing.assert_close(*exports, rtol=0, atol=0)
    assert command("verify", *arguments(config)) == 0
    quantized, _ = quantized_and_decoded(config["model.name_or_path"], tmp_path, "fp8")
    keys = {"model.name_or_path": quantized, "model.quantization": "auto"}
    assert command("verify", "--precision", "bf16", *arguments(config | keys)) == 0


@pytest.mark.parametrize(
    ("settings", "keys", "said"),
    [
        (None, {"model.quantization": "nf4"}, r"cannot be updated.\nSet lora.rank=16"),
        (BNB, {}, r"is quantized, and.*\nSet lora.rank=16.*model.quantization=none"),
        ({"quant_method": "gptq"}, NF4, r"\(gptq\).*\nUse the model that it was made from"),
        (BNB | {"load_in_4bit": False, "load_in_8bit": True}, NF4, r"bitsandbytes, 8 bits"),
        (None, NF4 | {"training.low_precision": "fp8", "training.precision": "bf16"}, "a quantized model"),
        (None, NF4 | sizes(tp=2), r"a quantized model does not go with accelerator.tp_size"),
        (None, NF4 | {"graph.inductor_mode": "off"}, "does not go with graph mode on several ranks"),
    ],
)
def test_what_cannot_be_exact_is_refused(config, tmp_path, settings, keys, said):
    source = config["model.name_or_path"]
    folder = save_like(
        source, tmp_path / "m", load_file(source / "model.safetensors"), quantization_config=settings
    )
    app = hp_graph_train.APP if "graph.inductor_mode" in keys else None
    ranks = 2 if app else keys.get("accelerator.tp_size", 1)
    with pytest.raises(InputError, match=said):
        train(config | keys | {"model.name_or_path": folder}, ranks, app)
    assert not config["output_dir"].exists()


@pytest.mark.parametrize(("scheme", "ending"), [("nf4", ".absmax"), ("fp8", "_scale_inv")])
def test_a_weight_whose_scales_are_missing_is_refused(config, tmp_path, scheme, ending):
    quantized, _ = quantized_and_decoded(config["model.name_or_path"], tmp_path, scheme)
    tensors = load_file(quantized / "model.safetensors")
    del tensors[f"model.layers.0.mlp.up_proj.weight{ending}"]
    with pytest.raises(InputError, match=r"is quantized.*layers\.0\.mlp\.up_proj\.weight"):
        train(config | {"model.name_or_path": save_like(quantized, tmp_path / "m", tensors), "lora.rank": 4})


@slow
def test_importing_bitsandbytes_asks_the_hub_for_nothing():
    program = "import hp_kernels, sys; hp_kernels.bitsandbytes(); assert 'kernels' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stderr == b""
