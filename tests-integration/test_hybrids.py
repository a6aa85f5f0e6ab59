"""Models with stateful layers, shared keys or their own position scaling, packed and with shared prefixes."""

import json
import re

import pytest
import torch

from hp_models import ExecutionPath, ModelWithLoss, build_model
from hp_testkit import oracle
from hp_testkit.ranks import run_ranks
from hp_testkit.tiny import HYBRIDS, tiny_config
from hp_trainer import InputError, Trainer
from hp_trainer.trainer.flops import FlopCounter
from runs import (
    arguments,
    assert_lora_matches_plain_peft,
    assert_matches_plain_loop,
    command,
    nested,
    sizes,
    train,
)

slow = pytest.mark.slow
ONE_FOR_EACH_MECHANISM = ("qwen3_5_text", "nemotron_h", "jamba", "zaya", "gemma4_text", "llama4_text")
RECOMPUTED = {"model.activation_checkpointing": "full", "fsdp_config.reshard_after_forward": True}


def families(*by_default):
    return [family if family in by_default else pytest.param(family, marks=slow) for family in HYBRIDS]


@pytest.fixture
def chats(chats):
    """Five share a prompt longer than a chunk. Two of those are the same, and two more begin alike."""
    prompt = {"role": "user", "content": "a prompt that several samples begin with, and that is not short"}
    answers = {
        0: "same start, one end",
        2: "same start, one end",
        3: "same start, but more",
        4: "no",
        7: "yes",
    }
    return [
        [prompt, {"role": "assistant", "content": answers[index]}] if index in answers else chat
        for index, chat in enumerate(chats)
    ]


@pytest.fixture
def config(config):
    return config | {"data.share_prefixes": True, "training.micro_batch_tokens": 400}


def gradients_in_hp(config, chats):
    trainer = Trainer(nested(config))
    batch = trainer.pack(trainer.encode([{"messages": chat} for chat in chats]))
    shared = trainer.module.mesh.gather_objects(sum(int(one.shared.sum()) for one in batch.micro_batches))
    assert bool(sum(shared)) == config["data.share_prefixes"]
    assert max(one.documents for one in batch.micro_batches) > 1
    loss, parameters = trainer.forward_backward(batch).loss, trainer.module.parameters
    return loss, {name: parameters.gather(name, gradient=True) for name in parameters.shapes}


def assert_same_gradients(config, chats, ranks=1, tolerance=2e-4):
    loss, found = (
        gradients_in_hp(config, chats) if ranks == 1 else run_ranks(ranks, gradients_in_hp, config, chats)[0]
    )
    model = oracle.load(config["model.name_or_path"])
    (expected := oracle.mean_loss(model, oracle.as_documents(chats))).backward()
    assert loss == pytest.approx(expected.item(), rel=tolerance / 10)
    assert list(found) == [name for name, _ in model.named_parameters()]
    for name, parameter in model.named_parameters():
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        assert (found[name] - gradient).norm() <= tolerance * gradient.norm(), name


@pytest.mark.parametrize("share", [True, pytest.param(False, marks=slow)])
@pytest.mark.parametrize("family", families(*ONE_FOR_EACH_MECHANISM))
def test_every_gradient_equals_plain_transformers(family, share, models, config, chats):
    assert_same_gradients(
        config | {"model.name_or_path": models(family), "data.share_prefixes": share}, chats
    )


@pytest.mark.parametrize("family", families("qwen3_5_text", "gemma4_text"))
def test_fsdp_with_recomputation_gives_the_same_gradients(family, models, config, chats):
    assert_same_gradients(config | RECOMPUTED | {"model.name_or_path": models(family)}, chats, 2)


@slow
def test_heads_of_width_512_are_exact_with_recomputation(models, config, chats):
    assert_same_gradients(
        config
        | RECOMPUTED
        | {"model.name_or_path": models("gemma4_text", global_head_dim=512, rms_norm_eps=1.0)},
        chats,
    )


@pytest.mark.parametrize("family", families("lfm2"))
def test_a_changed_token_changes_nothing_in_the_neighbours(family, models, config):
    trainer = Trainer(nested(config | {"model.name_or_path": models(family)}))

    def logprobs(token):
        answers = ([5, 6, 7], [8, 9, token, 10], [11, 12, 13])
        records = [{"prompt_ids": prompt, "completion_ids": a} for prompt in ([3, 4], [20]) for a in answers]
        batch = trainer.pack(trainer.encode(records))
        assert len(batch.micro_batches) == 1
        return trainer.logprobs(batch)

    pairs = zip(logprobs(30), logprobs(31), strict=True)
    # An expert's matmul rounds otherwise when it gets another number of tokens.
    assert [bool((a - b).abs().max() > 2e-6) for a, b in pairs] == [False, True, False] * 2


@pytest.mark.parametrize("family", families("falcon_h1"))
def test_lora_equals_plain_peft_and_adapts_the_stateful_layers(family, models, config, chats, capsys):
    config |= {"model.name_or_path": models(family), "lora.rank": 4}
    train(config | {"model.activation_checkpointing": "selective"})
    assert bool(re.search("in_proj|qkv_proj|v_proj_delayed", capsys.readouterr().out)) == (
        family not in ("gemma4_text", "llama4_text")
    )
    assert_lora_matches_plain_peft(config, chats)


@pytest.mark.parametrize("family", families())
def test_a_run_resumes_in_another_layout_and_exports(family, models, config, chats):
    config["model.name_or_path"] = models(family)
    train(config | {"training.stop_at_step": 1})
    train(config, 2)
    assert_matches_plain_loop(config, chats)


@pytest.mark.parametrize("axis", ["tp", "cp", "pp", "ep", "sp"])
@pytest.mark.parametrize("family", families())
def test_an_axis_is_exact_or_in_the_support_table(family, axis, models, config, chats):
    keys = sizes(tp=2) | {"accelerator.sequence_parallel": True} if axis == "sp" else sizes(**{axis: 2})
    config |= keys | {"model.name_or_path": models(family)}
    refused = {
        "cp": family not in ("gemma4_text", "llama4_text"),
        "sp": family != "llama4_text",
        "pp": family in ("gemma4_text", "zaya"),
        "ep": not ("moe" in family or family in ("qwen3_next", "nemotron_h", "minimax")),
    }
    if refused.get(axis):
        assert all("does not go with" in said for said in run_ranks(2, refusal, config))
    else:
        assert_same_gradients(config, chats, 2)


@pytest.mark.parametrize("family", families())
def test_plan_dry_runs_it(family, models, config, capsys):
    assert command("plan", "--json", *arguments(config | {"model.name_or_path": models(family)})) == 0
    best = json.loads(capsys.readouterr().out)["candidates"][0]
    assert best["dry_run"], best["note"]


def refusal(config):
    with pytest.raises(InputError) as error:
        Trainer(nested(config))
    return str(error.value)


@pytest.mark.parametrize("family", families())
def test_bf16_is_as_close_as_plain_bf16(family, models, config, chats):
    # Every token takes every expert, since one routing that flips would outweigh all other rounding.
    folder = models(family, **{"num_experts_per_tok": 4} if "num_experts_per_tok" in HYBRIDS[family] else {})
    config |= {"model.name_or_path": folder, "training.precision": "bf16"}
    found, gradients = gradients_in_hp(config, chats)[1], []
    for dtype in (torch.float32, torch.bfloat16):
        model = type(oracle.load(folder)).from_pretrained(folder, dtype=dtype)
        oracle.mean_loss(model, oracle.as_documents(chats)).backward()
        gradients.append({name: p.grad for name, p in model.named_parameters() if p.grad is not None})
    exact, plain = gradients

    def error(gradients):
        return sum((gradients[name] - gradient).square().sum() for name, gradient in exact.items()).sqrt()

    assert error(found) < 1.5 * error(plain)


@pytest.mark.parametrize(
    ("family", "state", "attention_widths"),
    [
        ("qwen3_5_text", 3 * 4 * 8 * 6, [128]),
        ("nemotron_h", 2 * 4 * 8 * 8, [64]),
        ("mamba", 2 * 2 * 64 * 4, []),
    ],
)
def test_flops_count_the_states_and_only_the_layers_that_attend(family, state, attention_widths):
    model = ModelWithLoss(
        build_model(tiny_config(family), attention=ExecutionPath().attention), ExecutionPath()
    )
    matrices = {name: p for name, p in model.model.named_parameters() if p.ndim > 1 and ".layers." in name}
    weights = sum(p.numel() / (2 if ".experts." in n else 1) for n, p in matrices.items() if "A_log" not in n)
    cost = FlopCounter(model)._text
    assert (cost.body.weights, [layer.width for layer in cost.attention]) == (
        weights + state,
        attention_widths,
    )
