"""Each axis alone, each pair, and three at once. The default run keeps a subset that covers each of them."""

import math
from itertools import combinations

import pytest

from hp_testkit import oracle
from hp_testkit.tiny import FAMILIES
from runs import assert_lora_matches_plain_peft, assert_matches_plain_loop, sizes, train

AXES = ("dp", "tp", "cp", "pp", "ep")
LAYOUTS = [(axis,) for axis in AXES] + list(combinations(AXES, 2)) + [("tp", "cp", "pp")]
LORA = {"lora.rank": 4, "optimizer.lr": 0.1}
# An axis alone is left to the slow tests where a pair here, or a case further down, covers it.
DEFAULT = {
    "dp-llama-lora",
    "cp-llama-lora",
    "ep-mixtral-full",
    "dp+tp-llama-lora",
    "dp+cp-llama-full",
    "dp+pp-mixtral-lora",
    "dp+ep-mixtral-full",
    "tp+cp-mixtral-full",
    "tp+pp-llama-lora",
    "tp+ep-mixtral-lora",
    "cp+pp-mixtral-full",
    "cp+ep-mixtral-lora",
    "pp+ep-mixtral-full",
}


def cases():
    for axes in LAYOUTS:
        for family in ("mixtral",) if "ep" in axes else ("llama", "mixtral"):
            for kind in ("full", "lora"):
                name = f"{'+'.join(axes)}-{family}-{kind}"
                yield pytest.param(
                    axes, family, kind, id=name, marks=() if name in DEFAULT else pytest.mark.slow
                )


@pytest.mark.parametrize(("axes", "family", "kind"), list(cases()))
def test_a_layout_matches_the_plain_loop(axes, family, kind, models, config, chats):
    config |= {"model.name_or_path": models(family)} | sizes(**{axis: 2 for axis in axes if axis != "dp"})
    # EP takes its ranks from among TP's or CP's.
    ranks = 2 ** (len(axes) - (axes in (("tp", "ep"), ("cp", "ep"))))
    config |= LORA if kind == "lora" else {}
    train(config, ranks)
    (assert_lora_matches_plain_peft if kind == "lora" else assert_matches_plain_loop)(config, chats)


SP = {"accelerator.sequence_parallel": True}
FULL_AC = {"model.activation_checkpointing": "full"}
FOUR_LAYERS = {"num_hidden_layers": 4}
SIX_HEADS = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 3}
BIASES = {"attention_bias": True, "mlp_bias": True}


def schedule(name):
    return {"accelerator.pp_schedule": name}


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "shape", "ranks", "keys"),
    [
        pytest.param("llama", SIX_HEADS | BIASES, 3, sizes(tp=3) | SP, id="tp3-sp-biases"),
        pytest.param(
            "qwen3", {}, 2, sizes(tp=2) | {"accelerator.loss_parallel": False}, id="head-norms-whole-head"
        ),
        pytest.param("phi3", {}, 4, sizes(tp=2) | SP | FULL_AC, id="fused-sp-fsdp-recomputed"),
        pytest.param("gpt2", {}, 2, sizes(tp=2), id="transposed"),
        pytest.param(
            "gemma2", {}, 3, sizes(cp=3) | {"fsdp_config.dp_shard_size": 1}, id="cp3-windows-replicas"
        ),
        pytest.param("llama", FOUR_LAYERS, 2, sizes(pp=2) | schedule("interleaved"), id="interleaved"),
        pytest.param(
            "llama", FOUR_LAYERS, 4, sizes(pp=2) | schedule("zero_bubble") | FULL_AC, id="zero-bubble-fsdp"
        ),
        pytest.param("llama", FOUR_LAYERS, 3, sizes(pp=3), id="pp3-tied-ends"),
        pytest.param("bloom", {}, 2, sizes(pp=2), id="pp-unpacked"),
        pytest.param("deepseek_v3", {}, 2, sizes(tp=2, ep=2) | SP, id="latent-shared-experts-sp"),
        pytest.param("gpt_oss", {}, 4, sizes(ep=4) | {"fsdp_config.dp_shard_size": 1}, id="ep4-idle-experts"),
        pytest.param(
            "granitemoe", {}, 4, sizes(ep=2) | {"fsdp_config.edp_shard_size": 1}, id="expert-replicas"
        ),
        slow("llama", FOUR_LAYERS, 2, sizes(pp=2) | schedule("zero_bubble"), id="zero-bubble"),
        slow("llama", {}, 8, sizes(tp=2) | {"fsdp_config.dp_shard_size": 2}, id="tp-hsdp"),
        slow("llama", {}, 4, sizes(cp=2) | {"fsdp_config.dp_shard_size": 2}, id="cp-hsdp"),
        slow("llama", {}, 8, sizes(pp=2) | {"fsdp_config.dp_shard_size": 2}, id="pp-hsdp"),
        slow("mixtral", {}, 8, sizes(ep=2) | {"fsdp_config.dp_shard_size": 4}, id="ep-hsdp"),
        slow("mixtral", {}, 6, sizes(ep=2) | FULL_AC, id="fewer-experts-than-shards"),
        slow(
            "qwen3_moe",
            FOUR_LAYERS,
            8,
            sizes(tp=2, cp=2, pp=2, ep=2) | SP | schedule("zero_bubble"),
            id="all",
        ),
    ],
)
def test_what_a_layout_could_get_wrong(family, shape, ranks, keys, models, config, chats):
    config |= keys | {"model.name_or_path": models(family, **shape), "model_integration.mode": "runtime"}
    train(config | {"debug.check_fsdp_runtime": True}, ranks)
    assert_matches_plain_loop(config, chats)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [sizes(tp=2), sizes(tp=2) | SP, sizes(cp=2), sizes(pp=2)], ids=str)
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "bloom"])
def test_every_family_takes_every_axis(family, keys, models, config, chats):
    config |= keys | {"model.name_or_path": models(family), "model.activation_checkpointing": "selective"}
    train(config, 2)
    assert_matches_plain_loop(config, chats)


def test_a_checkpoint_moves_between_layouts(models, config, chats):
    config["model.name_or_path"] = models("phi3", tie_word_embeddings=True)
    train(config | sizes(tp=2) | {"training.stop_at_step": 1}, 4)
    train(config | sizes(pp=2) | {"training.stop_at_step": 2}, 2)
    train(config | sizes(cp=3), 3)
    assert_matches_plain_loop(config, chats)


@pytest.mark.slow
def test_a_checkpoint_of_experts_moves_to_one_process(models, config, chats):
    config["model.name_or_path"] = models("mixtral")
    train(config | sizes(ep=2) | {"training.stop_at_step": 2}, 4)
    train(config)
    assert_matches_plain_loop(config, chats)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "keys"),
    [(4, sizes(tp=2, pp=2) | SP), (4, sizes(cp=2, pp=2) | schedule("zero_bubble"))],
    ids=str,
)
def test_bf16_with_evaluation_and_a_frozen_first_stage(ranks, keys, models, config, tmp_path):
    config |= {
        "model.name_or_path": models("qwen2", **FOUR_LAYERS),
        "model.freeze": ["embed_tokens", r"layers\.[012]\."],
        "data.eval_fraction": 0.3,
    }
    train(config | {"output_dir": tmp_path / "fp32"})
    train(config | keys | {"training.precision": "bf16"}, ranks)
    lines = zip(
        oracle.read_metrics(config["output_dir"]), oracle.read_metrics(tmp_path / "fp32"), strict=True
    )
    for found, expected in lines:
        for key in {"eval/loss", "training/total_loss", "training/grad_norm"} & set(expected):
            assert math.isclose(found[key], expected[key], rel_tol=0.02), key
