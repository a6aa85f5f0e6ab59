"""8-bit moments and bf16 master weights."""

import bitsandbytes
import pytest
import torch

from hp_testkit import oracle
from hp_testkit.ranks import run_ranks
from hp_trainer import InputError, Trainer
from hp_trainer.optim import lean_adamw
from runs import assert_same_bits, nested, sizes, train

slow = pytest.mark.slow
EIGHT_BITS = {"optimizer.name": "adamw_8bit"}
BF16 = {"training.precision": "bf16", "training.master_weights": "bf16"}
NAME = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture
def config(config, models):
    """Most matrices are large enough for 8 bits, and their rows end inside a block."""
    return config | {"model.name_or_path": models(hidden_size=72, intermediate_size=104)}


def trainer_for(config):
    return Trainer(nested({k: v for k, v in config.items() if k not in ("output_dir", "data.source")}))


def test_8_bit_moments_are_those_of_bitsandbytes(config, chats, monkeypatch):
    monkeypatch.setattr(lean_adamw, "_CHUNK", 1000)
    trainer = trainer_for(
        config | EIGHT_BITS | {"optimizer.weight_decay": 0.1, "training.max_grad_norm": 0.5}
    )
    ours = trainer.module.parameters.trainable
    theirs = {name: parameter.detach().clone() for name, parameter in ours.items()}
    optimizer = bitsandbytes.optim.AdamW8bit(theirs.values(), lr=0.02, eps=0.01, weight_decay=0.1)
    for step in range(3):
        trainer.forward_backward(trainer.encode([{"messages": chat} for chat in chats[step::3]]))
        gradients = {name: parameter.grad.clone() for name, parameter in ours.items()}
        norm = trainer.optimizer_step().grad_norm
        for name, parameter in theirs.items():
            parameter.grad = gradients[name] / max((norm + 1e-6) / 0.5, 1)
        optimizer.step()
    torch.testing.assert_close({name: p.detach() for name, p in ours.items()}, theirs, rtol=0, atol=1e-6)
    assert sum(m.nbytes for m in trainer.module.optimizer.moments[NAME]) < 2.1 * ours[NAME].numel()


def updated_by_a_tiny_step(config, chats):
    """The gradient is made the same in every layout, and each update is far below bf16's spacing."""
    trainer = trainer_for(config | BF16 | {"optimizer.lr": 2e-5, "training.max_grad_norm": 0})
    parameters = trainer.module.parameters
    before = {name: parameters.gather(name) for name in parameters.shapes}
    for _ in range(3):
        trainer.forward_backward(trainer.encode([{"messages": chats[0]}]))
        for name, parameter in parameters.trainable.items():
            for shard in parameters.pieces(name, parameter.grad):
                shard.values.fill_(1e3)
        trainer.optimizer_step()
    own = [shard.values.clone() for shard in parameters.pieces(NAME)]
    return {name: parameters.gather(name) - before[name] for name in before}, own


@pytest.mark.parametrize(
    "keys",
    [{"fsdp_config.dp_shard_size": 1}, {}, pytest.param(sizes(tp=2), marks=slow)],
)
def test_rounding_has_no_bias_and_knows_no_rank(config, chats, keys):
    changes, (own,) = updated_by_a_tiny_step(config, chats)
    assert own.dtype == torch.bfloat16
    every = torch.cat([change.flatten() for change in changes.values()])
    assert (every == 0).float().mean() > 0.5
    assert every.mean() == pytest.approx(-6e-5, rel=0.05)
    first, second = run_ranks(2, updated_by_a_tiny_step, config | keys, chats)
    torch.testing.assert_close(first[0], changes, rtol=0, atol=0)
    if "fsdp_config.dp_shard_size" in keys:
        assert torch.equal(first[1][0], own)
        assert torch.equal(second[1][0], own)
    other_seed, _ = updated_by_a_tiny_step(config | {"training.seed": 1}, chats)
    assert not torch.equal(other_seed[NAME], changes[NAME])


@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (1, EIGHT_BITS | BF16),
        pytest.param(2, EIGHT_BITS | BF16, marks=slow),
        pytest.param(1, BF16 | {"lora.rank": 4}, marks=slow),
    ],
)
def test_a_resume_is_bit_for_bit(config, tmp_path, ranks, keys):
    config |= keys | {"model_integration.mode": "runtime"}
    train(config | {"output_dir": tmp_path / "whole"}, ranks)
    train(config | {"training.stop_at_step": 2, "checkpoint.every_steps": 1}, ranks)
    train(config, ranks)
    assert_same_bits(config["output_dir"], tmp_path / "whole")


def moments_after(config, chats, load, save):
    trainer = trainer_for(config | EIGHT_BITS)
    if load:
        trainer.load(load)
    else:
        trainer.forward_backward(trainer.encode([{"messages": chat} for chat in chats]))
        trainer.optimizer_step()
    trainer.save(save)
    return {name: own[0].decode() for name, own in trainer.module.optimizer.packed.items() if own}


@pytest.mark.parametrize("keys", [sizes(tp=2), pytest.param({}, marks=slow)])
def test_another_layout_loads_8_bit_moments_within_a_requantization(config, chats, models, tmp_path, keys):
    config |= {"model.name_or_path": models("phi3", hidden_size=72, intermediate_size=104)}
    expected = moments_after(config, chats, None, tmp_path / "one")
    run_ranks(2, moments_after, config | keys, chats, tmp_path / "one", tmp_path / "two")
    found = moments_after(config, chats, tmp_path / "two", tmp_path / "back")
    assert len(expected) > 5
    for name, moments in expected.items():
        assert ((found[name] - moments).flatten(1).norm(dim=1) < 0.03 * moments.flatten(1).norm(dim=1)).all()
    with pytest.raises(InputError, match=r"it has no optimizer\.exp_avg"):
        trainer_for(config).load(tmp_path / "two")


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (BF16 | {"training.precision": "fp32"}, r"Remove it, or set training\.precision=bf16"),
        (BF16 | {"optimizer.name": "muon"}, "does not go with Muon"),
    ],
)
def test_what_is_not_rounded_stochastically_is_refused(config, keys, said):
    with pytest.raises(InputError, match=said):
        train(config | keys)


@slow
def test_over_100_steps_the_loss_falls_as_with_fp32_state_and_not_with_nearest_rounding(
    config, tmp_path, monkeypatch
):
    config |= {
        "data.source": oracle.write_chats(tmp_path / "many.jsonl", oracle.make_chats(450)),
        "data.eval_fraction": 0.1,
        "training.train_iters": 100,
        "training.global_batch_size": 4,
        "training.precision": "bf16",
        "optimizer.lr": 5e-5,
        "optimizer.eps": 1e-8,
    }

    def fall(name, keys):
        train(config | keys | {"output_dir": tmp_path / name})
        losses = [line["eval/loss"] for line in oracle.read_metrics(tmp_path / name) if "eval/loss" in line]
        print(name, losses[0] - losses[-1])
        return losses[0] - losses[-1]

    default = fall("default", {})
    assert default > 0.5
    assert fall("lean", EIGHT_BITS | BF16) > 0.95 * default
    assert fall("fp16", {"training.precision": "fp16"}) > 0.95 * default
    monkeypatch.setattr(lean_adamw, "round_to_bf16", lambda values, _: values.bfloat16())
    assert fall("nearest", EIGHT_BITS | BF16) < 0.95 * default
