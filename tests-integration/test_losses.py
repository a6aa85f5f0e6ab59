import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from hp_testkit import oracle
from runs import arguments, assert_matches_plain_loop, command, train

EXTRAS = {"loss.label_smoothing": 0.1, "loss.z_loss": 0.01, "loss.moe_balance_weight": 0.5}


def smoothed_and_balanced(model, documents):
    total, balance = 0, 0
    for ids, weights, _ in documents:
        out = model(input_ids=ids[None], output_router_logits=True)
        logits = out.logits[0, :-1]
        losses = F.cross_entropy(logits, ids[1:], reduction="none", label_smoothing=0.1)
        total += (losses + 0.01 * logits.logsumexp(-1) ** 2) @ weights[1:]
        for layer in out.router_logits:
            load = layer.topk(2).indices.flatten().bincount(minlength=4) * 4 / (2 * len(ids))
            balance += load @ layer.softmax(-1).mean(0) / len(out.router_logits)
    return total / sum(weights.sum() for _, weights, _ in documents) + 0.5 * balance / len(documents)


@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (1, {}),
        (4, {"accelerator.tp_size": 2, "accelerator.cp_size": 2, "accelerator.sequence_parallel": True}),
        (4, {"accelerator.tp_size": 2, "accelerator.pp_size": 2, "model.activation_checkpointing": "full"}),
        pytest.param(
            2, {"fsdp_config.reshard_after_forward": True, "accelerator.ep_size": 2}, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_smoothing_z_loss_and_balance_match_their_formulas(ranks, keys, models, config, chats):
    config |= EXTRAS | keys | {"model.name_or_path": models("mixtral")}
    train(config, ranks)
    assert_matches_plain_loop(config, chats, loss=smoothed_and_balanced)
    line = oracle.read_metrics(config["output_dir"])[0]
    terms = [line[f"training/{name}"] for name in ("lm_loss", "z_loss", "moe_balance_loss")]
    assert min(terms) > 0.1
    assert sum(terms) == pytest.approx(line["training/total_loss"])


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "deepseek_v3"])
def test_prediction_modules_match_the_plain_formulas(family, models, config, capsys):
    config |= {"model.name_or_path": models(family), "model.mtp_depth": 2}
    config |= EXTRAS if family == "deepseek_v3" else {}
    assert command("verify", "--json", *arguments(config)) == 0
    assert (
        json.loads(capsys.readouterr().out)["parameters"]
        > len(oracle.weights_of(oracle.load(models(family)))) + 8
    )


@pytest.mark.parametrize(
    "keys",
    [
        {"accelerator.cp_size": 2},
        pytest.param(
            {"accelerator.tp_size": 2, "accelerator.pp_size": 2, "accelerator.sequence_parallel": True},
            marks=pytest.mark.slow,
        ),
    ],
    ids=str,
)
def test_prediction_modules_train_alike_in_a_layout_and_are_saved_beside_the_model(
    keys, models, config, tmp_path
):
    config |= {"model.name_or_path": models("qwen3"), "model.mtp_depth": 2}
    train(config | {"output_dir": tmp_path / "one"})
    train(config | keys | {"training.stop_at_step": 1}, 4)
    train(config | keys, 4)
    run, start = config["output_dir"], oracle.weights_of(oracle.load(models("qwen3")))
    oracle.assert_same_training(oracle.read_run(run), oracle.read_run(tmp_path / "one"), start)
    found, expected = (load_file(folder / "mtp/model.safetensors") for folder in (run, tmp_path / "one"))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    assert "mtp.1.mtp_block.self_attn.q_proj.weight" in found
    # Near 0.3 of the loss of a blind guess.
    assert oracle.read_metrics(run)[0]["training/mtp_loss"] == pytest.approx(0.3 * 5.6, rel=0.15)
