"""Steps in bf16 against fp32, beside plain transformers in bf16 on one record at a time."""

import io
import json
from contextlib import redirect_stdout

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaPreTrainedModel

import hp_graph_train
import hp_text_sft
import hp_vlm_sft
from hp_data import Sample
from hp_kernels import fp32_sums
from hp_testkit import oracle, vision
from hp_testkit.ranks import run_ranks
from hp_testkit.tiny import save_tiny
from hp_trainer import Trainer
from runs import arguments, command, nested, sizes, train

slow = pytest.mark.slow
BF16 = {"training.precision": "bf16"}
FULL, SELECTIVE = ({"model.activation_checkpointing": mode} for mode in ("full", "selective"))
GRAPH = {"graph.inductor_mode": "off"}
ROUTER = "model.layers.1.mlp.gate.weight"


def verify(config, app=hp_text_sft.__name__):
    apps = {module.__name__: module.APP for module in (hp_text_sft, hp_vlm_sft, hp_graph_train)}
    with redirect_stdout(io.StringIO()) as out:
        status = command("verify", "--precision", "bf16", "--json", *arguments(config), app=apps[app])
    found = out.getvalue() and json.loads(out.getvalue())
    assert not found or status == (0 if found["ok"] else 1)
    return found


def on_ranks(ranks, function, *given):
    return function(*given) if ranks == 1 else run_ranks(ranks, function, *given)[0]


def many_chats(config, tmp_path, count):
    chats = oracle.make_chats(count)
    config["data.source"] = oracle.write_chats(tmp_path / "many.jsonl", chats)
    config |= {"training.global_batch_size": count, "training.micro_batch_tokens": 8192}
    return chats


def plain_gradients(folder, documents, dtype):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    sums = {name: torch.zeros(parameter.shape) for name, parameter in model.named_parameters()}
    for ids, weights, _ in documents:
        logits = model(ids[None]).logits[0, :-1].float()
        (F.cross_entropy(logits, ids[1:], reduction="none") @ weights[1:]).backward()
        for name, parameter in model.named_parameters():
            sums[name] += parameter.grad
        model.zero_grad()
    return {name: total / sum(d.weights[1:].sum() for d in documents) for name, total in sums.items()}


def our_gradients(config, documents):
    trainer = Trainer(nested(config))
    trainer.forward_backward([Sample(d.ids.int().numpy(), d.weights.numpy()) for d in documents])
    parameters = trainer.module.parameters
    return {name: parameters.gather(name, gradient=True) for name in parameters.shapes}


@pytest.mark.parametrize(
    "family", ["gpt2", *(pytest.param(f, marks=slow) for f in ("gpt_neox", "gpt_oss", "deepseek_v3"))]
)
def test_every_gradient_of_8192_tokens_is_as_near_to_fp32_as_plain_bf16(family, models, config, tmp_path):
    documents = oracle.as_documents(many_chats(config, tmp_path, 128))
    assert sum(len(document.ids) for document in documents) > 8192
    config |= BF16 | {"model.name_or_path": models(family), "data.share_prefixes": False}
    exact, plain = (plain_gradients(models(family), documents, t) for t in (torch.float32, torch.bfloat16))
    for name, ours in our_gradients(config, documents).items():
        error, plain_error = ((g - exact[name]).norm() / exact[name].norm() for g in (ours, plain[name]))
        assert error < max(1.5 * plain_error, 0.01), name


def with_torchs_own_sums(kind, config, *app):
    real = fp32_sums._hooks_for
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fp32_sums, "_hooks_for", lambda node: None if node.startswith(kind) else real(node))
        return verify(config, *app)


@pytest.mark.parametrize(
    ("kind", "family", "worst", "ranks", "keys"),
    [
        ("NativeLayerNorm", "gpt2", ".ln_", 1, {}),
        pytest.param("Index", "gpt_oss", "proj_bias", 1, FULL, marks=slow),
        pytest.param("NativeLayerNorm", "gpt2", ".ln_", 2, SELECTIVE, marks=slow),
        pytest.param("NativeLayerNorm", "gpt2", ".ln_", 2, sizes(pp=2), marks=slow),
        pytest.param(
            "NativeLayerNorm", "gpt2", ".ln_", 1, {"lora.rank": 2, "lora.also_train": ["ln_1"]}, marks=slow
        ),
        pytest.param("NativeLayerNorm", "gpt2", ".ln_", 1, GRAPH, marks=slow),
    ],
)
def test_verify_fails_with_sums_in_bf16_put_back(kind, family, worst, ranks, keys, models, config, tmp_path):
    many_chats(config, tmp_path, 16 * ranks)
    config |= keys | {"model.name_or_path": models(family)}
    app = hp_graph_train.__name__ if keys == GRAPH else hp_text_sft.__name__
    found = on_ranks(ranks, verify, config, app)
    assert (found["ok"], found["precision"]) == (True, "bf16")
    assert 1e-3 < found["plain_bf16_error"] < found["error_limit"] < 0.1

    found = on_ranks(ranks, with_torchs_own_sums, kind, config, app)
    assert not found["ok"]
    assert worst in found["worst_parameter"]


MTP = {"model.mtp_depth": 1, "loss.moe_balance_weight": 0.1}
LORA = {"lora.rank": 4, "lora.also_train": ["gate", "norm"]}


@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (1, MTP),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                (1, LORA),
                (1, {"model.from_scratch": True}),
                (2, MTP | FULL),
                (2, LORA),
                (2, {"model.freeze": ["gate.weight"]}),
                (2, sizes(tp=2) | MTP | {"accelerator.sequence_parallel": True}),
                (2, sizes(cp=2) | MTP),
                (2, sizes(ep=2) | MTP | SELECTIVE),
                (4, sizes(pp=2) | MTP),
            ]
        ),
    ],
    ids=str,
)
def test_verify_passes_a_mixture_of_experts_whose_router_computes_in_fp32(ranks, keys, models, config):
    grouped = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2}
    config |= keys | {"model.name_or_path": models("deepseek_v3", **grouped)}
    found, dtypes = on_ranks(ranks, verify_and_watch_routers, config)
    assert (found["ok"], found["misrouted"]) == (True, 0)
    assert found["error_limit"] < 0.15
    assert dtypes <= {torch.float32}


def verify_and_watch_routers(config):
    dtypes = set()

    def note(module, _):
        # The reference's routers run after the layout's, which are the ones with hp's attention.
        if hasattr(module, "experts") and module.config._attn_implementation != "eager":
            dtypes.add(module.gate.weight.dtype)

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        found = verify(config)
    assert dtypes or config.get("accelerator.pp_size")  # whose first stage has only a dense layer
    return found, dtypes


def test_verify_fails_on_more_wrong_routes_than_rounding_gives(models, config, monkeypatch):
    real = torch.topk
    monkeypatch.setattr(torch, "topk", lambda x, k, **more: real(-x if len(x) > 250 else x, k, **more))
    found = verify(config | {"model.name_or_path": models("mixtral"), "training.micro_batch_tokens": 1024})
    assert not found["ok"]
    assert found["misrouted"] > 100


@slow
@pytest.mark.parametrize(
    ("family", "ranks", "keys"),
    [("qwen3_vl", 1, {}), ("llava", 2, FULL), ("gemma3", 2, sizes(cp=2)), ("idefics3", 2, sizes(pp=2))],
)
def test_verify_passes_a_trained_vision_tower(family, ranks, keys, config, tmp_path):
    config |= keys | {
        "model.name_or_path": vision.save_tiny_vlm(tmp_path / "vlm", family),
        "data.source": vision.write_mixed_records(tmp_path, video=family in vision.WITH_VIDEO)[0],
        "model.freeze": [],
        "training.micro_batch_tokens": 400,
    }
    assert on_ranks(ranks, verify, config, hp_vlm_sft.__name__)["ok"]


def test_lora_trains_on_a_layer_that_stays_in_fp32(config, monkeypatch):
    def in_fp32(self, x):
        return self.down_proj((self.act_fn(self.gate_proj(x)) * self.up_proj(x)).float()).to(x.dtype)

    monkeypatch.setattr(LlamaPreTrainedModel, "_keep_in_fp32_modules_strict", ["down_proj"])
    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP.forward", in_fp32)
    monkeypatch.setattr("hp_models.fused.layers._match_mlp", lambda _: None)
    assert verify(config | {"lora.rank": 2})["ok"]


def test_an_export_in_bf16_keeps_the_router_in_fp32(models, config):
    config |= BF16 | {"model.name_or_path": models("deepseek_v3"), "checkpoint.export_dtype": "bf16"}
    train(config | {"model.mtp_depth": 1, "training.train_iters": 1})
    for folder in ("model", "mtp"):
        tensors = load_file(config["output_dir"] / folder / "model.safetensors")
        in_fp32 = [name for name, tensor in tensors.items() if tensor.dtype == torch.float32]
        assert [name for name in in_fp32 if "score_correction" not in name] == [
            name for name in tensors if name.endswith(".gate.weight")
        ]
        assert in_fp32


def test_small_updates_of_a_router_survive_a_source_in_bf16(config, tmp_path):
    folder = save_tiny(tmp_path / "source", "deepseek_v3", n_routed_experts=16)
    oracle.load(folder).bfloat16().save_pretrained(folder)
    start = load_file(folder / "model.safetensors")[ROUTER]
    # AdamW's first step moves every weight by the rate, which is under half of these weights' spacing.
    keys = {"optimizer.lr": 2e-4, "optimizer.eps": 1e-12, "training.train_iters": 1}
    train(config | BF16 | keys | {"model.name_or_path": folder})
    end, large = load_file(config["output_dir"] / "model" / "model.safetensors")[ROUTER], start.abs() > 0.13
    assert end.dtype == torch.bfloat16
    assert (end.float() - start)[large].abs().mean() == pytest.approx(2e-4, rel=0.5)
