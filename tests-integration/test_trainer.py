"""The Trainer against plain transformers on one process: losses, log-probabilities, gradients and updates."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel

import hp_graph_train
from hp_testkit import oracle
from hp_testkit.ranks import run_ranks
from hp_trainer import Trainer
from runs import nested, sizes, train

slow = pytest.mark.slow
TEMPERATURE, LR, EPS = 0.7, 0.02, 0.01
LORA = {"lora.rank": 4, "lora.also_train": "model.norm"}
GRAPH = {"graph.inductor_mode": "off"}


@pytest.fixture
def config(config):
    keys = {key: value for key, value in config.items() if key not in ("output_dir", "data.source")}
    return keys | {"training.micro_batch_tokens": 128}


@pytest.fixture
def chats():
    """Two are the same, and a third has their prompt and an answer that begins like theirs."""
    chats = oracle.make_chats(8)
    prompt = {"role": "user", "content": "a prompt that several samples begin with"}
    for index, answer in {
        1: "same start, one end",
        4: "same start, one end",
        6: "same start, but more",
    }.items():
        chats[index] = [prompt, {"role": "assistant", "content": answer}]
    chats[0][1]["weight"] = 0.25
    return chats


def records_of(chats):
    return [{"messages": chat} for chat in chats]


def listwise(logprobs, samples):
    """It couples all samples and treats each position differently, so it is no sum over samples or tokens."""
    scores = torch.stack([(own * torch.linspace(-1, 2, len(own))).mean() for own in logprobs])
    ranks = torch.arange(len(scores)) - 2.0
    return scores.log_softmax(0) @ ranks / 8 + scores.std(), {"best": scores.max(), "count": len(samples)}


def plain_logprobs(model, documents, temperature=1.0):
    return [
        -F.cross_entropy(model(input_ids=ids[None]).logits[0, :-1] / temperature, ids[1:], reduction="none")[
            weights[1:] > 0
        ]
        for ids, weights, _ in documents
    ]


def trainer_for(config):
    return Trainer(nested(config), app=hp_graph_train.APP if "graph.inductor_mode" in config else None)


def steps_in_hp(config, chats, out):
    """A first update moves LoRA's B off zero. The second step is the one that is compared."""
    trainer = trainer_for(config)
    samples = trainer.encode(records_of(chats))
    trainer.forward_backward(samples[:3])
    trainer.optimizer_step()
    trainer.export(out)
    found = {"first": trainer.forward_backward(samples[:1]).loss}
    # The reference is asked for between two calls, whose gradients it must not disturb.
    found["reference"] = trainer.logprobs(samples, reference=True)
    custom = trainer.forward_backward([*samples, samples[1]], loss=listwise, temperature=TEMPERATURE)
    found |= {"second": custom.loss, "metrics": custom.metrics, "logprobs": trainer.logprobs(samples)}
    parameters = trainer.module.parameters
    found["gradients"] = {name: parameters.gather(name, gradient=True) for name in parameters.shapes}
    return found | {"norm": trainer.optimizer_step().grad_norm}


def steps_in_transformers(config, chats, out):
    base, documents = oracle.load(config["model.name_or_path"]), oracle.as_documents(chats)
    with torch.no_grad():
        expected = {"reference": plain_logprobs(base, documents)}
    if "lora.rank" in config:
        model = PeftModel.from_pretrained(base, out / "adapter", is_trainable=True)
    else:
        start, model = oracle.weights_of(base), oracle.load(out)
        updated = oracle.train_plainly(base, [documents[:3]], lr=LR, eps=EPS)
        exported = oracle.Trained(updated.losses, updated.norms, oracle.weights_of(model))
        oracle.assert_same_training(exported, updated, start)
    first = oracle.mean_loss(model, documents[:1])
    both = [*documents, documents[1]]
    second, metrics = listwise(plain_logprobs(model, both, TEMPERATURE), both)
    (first + second).backward()
    gradients = {
        name.removeprefix("base_model.model.").replace(".modules_to_save.default", ""): parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    return expected | {
        "first": first.item(),
        "second": second.item(),
        "metrics": {"best": metrics["best"].item(), "count": float(len(both))},
        "logprobs": [own.detach() for own in plain_logprobs(model, documents)],
        "gradients": gradients,
        "norm": torch.cat([gradient.flatten() for gradient in gradients.values()]).norm().item(),
    }


def on_ranks(ranks, function, *arguments):
    return [function(*arguments)] if ranks == 1 else run_ranks(ranks, function, *arguments)


def assert_same_gradients(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= tolerance * gradient.norm(), name


@pytest.mark.parametrize(
    ("family", "ranks", "keys"),
    [
        pytest.param("llama", 1, {}, id="one"),
        pytest.param("gemma2", 1, LORA, id="lora-capped-logits"),
        pytest.param("bloom", 1, {}, id="unpacked"),
        pytest.param("llama", 2, {"fsdp_config.dp_shard_size": 1}, id="replicas"),
        pytest.param("llama", 2, LORA, id="fsdp-lora"),
        pytest.param("qwen3", 2, sizes(tp=2) | {"accelerator.sequence_parallel": True}, id="tp"),
        pytest.param("llama", 2, sizes(cp=2), id="cp"),
        pytest.param("llama", 2, sizes(pp=2), id="pp"),
        pytest.param("mixtral", 2, sizes(ep=2), id="ep"),
        pytest.param("llama", 1, GRAPH, id="graph"),
        pytest.param("llama", 2, {}, id="fsdp", marks=slow),
        pytest.param("llama", 2, GRAPH, id="graph-fsdp", marks=slow),
        pytest.param("granite", 1, {"data.packing": False}, id="scaled-logits", marks=slow),
        pytest.param(
            "llama", 1, {"model.activation_checkpointing": "full"} | LORA, id="recomputed", marks=slow
        ),
        pytest.param("llama", 1, {"fsdp_config.cpu_offload": True}, id="offload", marks=slow),
        pytest.param(
            "llama", 2, sizes(tp=2) | {"accelerator.loss_parallel": False}, id="whole-head", marks=slow
        ),
        pytest.param(
            "llama",
            4,
            {"fsdp_config.dp_shard_size": 2, "debug.check_fsdp_runtime": True},
            id="hsdp",
            marks=slow,
        ),
        pytest.param("llama", 4, sizes(tp=2, cp=2) | LORA, id="tp-cp-lora", marks=slow),
        pytest.param("llama", 4, sizes(pp=2), id="pp-fsdp", marks=slow),
        pytest.param("llama", 4, sizes(pp=2, tp=2) | LORA, id="pp-tp-lora", marks=slow),
        pytest.param(
            "deep", 4, sizes(pp=2) | {"accelerator.pp_schedule": "zero_bubble"}, id="zero-bubble", marks=slow
        ),
        pytest.param(
            "deep", 2, sizes(pp=2) | {"accelerator.pp_schedule": "interleaved"}, id="interleaved", marks=slow
        ),
        pytest.param("mixtral", 4, sizes(ep=2, tp=2), id="ep-tp", marks=slow),
    ],
)
def test_two_calls_and_a_custom_loss_equal_plain_transformers(
    family, ranks, keys, config, models, chats, tmp_path
):
    config |= keys | {
        "model.name_or_path": models(num_hidden_layers=4) if family == "deep" else models(family)
    }
    if config.get("fsdp_config.cpu_offload"):  # It opens a process group, which must not outlast the test.
        everyones = run_ranks(1, steps_in_hp, config, chats, tmp_path / "out")
    else:
        everyones = on_ranks(ranks, steps_in_hp, config, chats, tmp_path / "out")
    torch.testing.assert_close(everyones, everyones[:1] * ranks, rtol=0, atol=0)
    found, expected = everyones[0], steps_in_transformers(config, chats, tmp_path / "out")
    assert_same_gradients(found.pop("gradients"), expected.pop("gradients"), 2e-4)
    assert (found["logprobs"][0] - found["reference"][0]).abs().max() > 1e-2
    torch.testing.assert_close(found, expected, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_bf16_is_as_close_as_its_rounding_allows(ranks, config, chats, tmp_path):
    config |= LORA | {"training.precision": "bf16"}
    found = on_ranks(ranks, steps_in_hp, config, chats, tmp_path / "out")[0]
    expected = steps_in_transformers(config, chats, tmp_path / "out")
    assert_same_gradients(found.pop("gradients"), expected.pop("gradients"), 0.1)
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0.03)


def test_a_custom_loss_has_none_of_the_default_ones_terms_or_dropout(config, models, chats):
    def one_step(keys):
        trainer = trainer_for(config | {"model.name_or_path": models("mixtral"), "lora.rank": 4} | keys)
        samples = trainer.encode(records_of(chats))
        loss = trainer.forward_backward(samples, loss=listwise).loss
        return trainer.logprobs(samples), loss, trainer.optimizer_step().grad_norm

    terms = {
        "loss.label_smoothing": 0.1,
        "loss.z_loss": 0.1,
        "loss.moe_balance_weight": 0.1,
        "model.mtp_depth": 1,
    }
    torch.testing.assert_close(one_step(terms | {"lora.dropout": 0.5}), one_step({}))


def test_a_loop_of_ones_own_equals_train(config, chats, tmp_path):
    config |= {"lora.rank": 4, "lora.dropout": 0.2, "loss.z_loss": 0.01}
    train(config | {"output_dir": tmp_path / "run", "data.source": records_of(chats)})
    trainer, losses = trainer_for(config), []
    for start in (0, 5):
        losses.append(trainer.forward_backward(trainer.encode(records_of(chats[start : start + 5]))).loss)
        trainer.optimizer_step()
    trainer.export(tmp_path / "own")
    run = oracle.read_run(tmp_path / "run")
    assert losses == run.losses
    torch.testing.assert_close(oracle.weights_of(oracle.load(tmp_path / "own")), run.weights, rtol=0, atol=0)


def test_token_ids_are_taken_as_they_are(config):
    trainer, ids = trainer_for(config), torch.tensor([5, 6, 7, 8, 9])
    (found,) = trainer.logprobs(trainer.encode([{"prompt_ids": ids[:2], "completion_ids": ids[2:]}]))
    document = oracle.Document(ids, torch.tensor([0.0, 0, 1, 1, 1]))
    torch.testing.assert_close([found], plain_logprobs(oracle.load(config["model.name_or_path"]), [document]))
    assert (found.dtype, found.requires_grad) == (torch.float32, False)


def test_a_rate_for_one_update_keeps_the_groups_ratio(config, chats, tmp_path):
    trainer = trainer_for(config | {"optimizer.groups": [{"match": "norm", "lr": 2 * LR}]})
    loss = trainer.forward_backward(trainer.encode(records_of(chats))).loss
    update = trainer.optimizer_step(lr=0.005)
    trainer.export(tmp_path / "out")
    model = oracle.load(config["model.name_or_path"])
    start, named = oracle.weights_of(model), list(model.named_parameters())
    groups = [
        {"params": [p for name, p in named if ("norm" in name) == (lr == 0.01)], "lr": lr}
        for lr in (0.01, 0.005)
    ]
    expected = oracle.train_plainly(model, [oracle.as_documents(chats)], groups=groups, eps=EPS)
    found = oracle.Trained([loss], [update.grad_norm], oracle.weights_of(oracle.load(tmp_path / "out")))
    oracle.assert_same_training(found, expected, start)
    assert update.lr == pytest.approx(0.01)


def two_updates(config, chats, load=None, save=None):
    trainer, losses = trainer_for(config), []
    samples = trainer.encode(records_of(chats))
    if load:
        trainer.forward_backward(samples)  # Loading drops these gradients.
        trainer.load(load)
    for part in (samples[:4], samples[4:]):
        losses.append(trainer.forward_backward(part).loss)
        trainer.optimizer_step()
    if save:
        trainer.save(save)
        trainer.save(save)
    return losses, trainer.logprobs(samples), trainer.logprobs(samples, reference=True)


@pytest.mark.parametrize(
    "keys", [{}, pytest.param(LORA, marks=slow), pytest.param({"optimizer.name": "muon"}, marks=slow)]
)
def test_a_checkpoint_goes_on_in_another_layout(keys, config, chats, tmp_path):
    config, saved = config | keys, tmp_path / "new" / "checkpoint"
    trainer = trainer_for(config)
    samples, losses = trainer.encode(records_of(chats)), []
    reference = trainer.logprobs(samples)
    for part in (samples[:4], samples[4:]) * 2:
        losses.append(trainer.forward_backward(part).loss)
        trainer.optimizer_step()
    run_ranks(2, two_updates, config | sizes(tp=2), chats, None, saved)
    found = two_updates(config, chats, saved)
    torch.testing.assert_close(
        found, (losses[2:], trainer.logprobs(samples), reference), rtol=1e-4, atol=1e-4
    )


def test_a_released_runs_checkpoint_loads(tmp_path):
    folder = Path(__file__).parent / "format_1"
    trainer = Trainer({"model": {"name_or_path": folder / "base"}, "training": {"precision": "fp32"}})
    samples = trainer.encode([{"prompt_ids": [5], "completion_ids": [6, 7]}])
    before = trainer.logprobs(samples)
    trainer.load(folder / "run/checkpoints/step_000001")
    assert not torch.equal(trainer.logprobs(samples)[0], before[0])
    assert torch.equal(trainer.logprobs(samples, reference=True)[0], before[0])
