"""DPO, IPO, SimPO, ORPO and KTO against their formulas, in each layout."""

import json
import shlex
import shutil
from functools import partial

import pytest
import torch

import hp_post_train
import runs
from hp_base import cache_root
from hp_testkit import oracle
from hp_trainer import StepEnded
from hp_trainer.trainer.module import TrainModule
from manual import ROOT
from post_training import (
    KEYS,
    adapted,
    as_labelled,
    assert_follows,
    command,
    kto_loss,
    make_pairs,
    pair_loss,
    preference_loss,
    train,
    with_method,
    write,
)
from runs import arguments, assert_same_bits, sizes

LAYOUTS = {
    "fsdp": (2, {}),
    "replicas": (3, {"fsdp_config.dp_shard_size": 1}),
    "tp": (2, sizes(tp=2)),
    "tp_whole_head": (
        2,
        sizes(tp=2) | {"accelerator.loss_parallel": False, "accelerator.sequence_parallel": True},
    ),
    "cp": (2, sizes(cp=2)),
    "pp": (2, sizes(pp=2)),
    "zero_bubble": (2, sizes(pp=2) | {"accelerator.pp_schedule": "zero_bubble"}),
    "ep": (2, sizes(ep=2)),
    "tp_cp": (4, sizes(tp=2, cp=2)),
    "pp_fsdp": (4, sizes(pp=2)),
}
QUICK = {
    ("dpo", "tp"),
    ("dpo", "pp"),
    ("ipo", "cp"),
    ("kto", "fsdp"),
    ("orpo", "tp_whole_head"),
    ("simpo", "ep"),
}


@pytest.fixture(autouse=True)
def cache():
    """Each test computes its own reference."""
    shutil.rmtree(folder := cache_root() / "reference", ignore_errors=True)
    return folder


@pytest.fixture
def config(config):
    """IPO's gradients are large, so the rate is lower than in fine-tuning."""
    return config | {"optimizer.lr": 0.005}


def check(config, method, tmp_path, ranks=1):
    config, records = with_method(config, method, tmp_path)
    train(config, ranks)
    assert_follows(config, records, partial(preference_loss, method))


@pytest.mark.parametrize("method", KEYS)
def test_one_process_follows_the_formula(method, config, tmp_path):
    check(config | {"training.epochs": 2}, method, tmp_path)


@pytest.mark.parametrize(
    ("method", "layout"),
    [
        pytest.param(m, name, marks=() if (m, name) in QUICK else pytest.mark.slow)
        for m in KEYS
        for name in LAYOUTS
    ],
)
def test_each_layout_follows_the_formula(method, layout, models, config, tmp_path):
    ranks, keys = LAYOUTS[layout]
    changes = {"num_hidden_layers": 4} if layout == "zero_bubble" else {}
    model = models("qwen3_moe" if layout == "ep" else "llama", **changes)
    check(config | keys | {"model.name_or_path": model}, method, tmp_path, ranks)


@pytest.mark.parametrize(
    ("family", "ranks", "keys"),
    [
        ("llama", 1, {"training.micro_batch_tokens": "auto", "model.activation_checkpointing": "full"}),
        ("llama", 2, {"training.micro_batch_tokens": 80}),  # Some pairs fit, and some do not.
        ("gemma2", 1, {"data.packing": False}),
        ("bloom", 1, {}),
        ("llama", 1, {"lora.rank": 4, "lora.dropout": 0.3}),
        ("qwen3_5_text", 1, {}),
        pytest.param("llama", 1, {"data.share_prefixes": False}, marks=pytest.mark.slow),
        pytest.param("llama", 2, {"lora.rank": 4} | sizes(tp=2), marks=pytest.mark.slow),
        pytest.param("lfm2", 2, {"lora.rank": 4}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_micro_batches_adapters_and_families_leave_the_formula_alone(
    family, ranks, keys, models, config, tmp_path
):
    config, records = with_method(config | keys | {"model.name_or_path": models(family)}, "dpo", tmp_path)
    train(config, ranks)
    assert_follows(config, records, partial(preference_loss, "dpo"))


def test_dropout_in_the_model_is_off(models, config, tmp_path):
    config, records = with_method(
        config | {"model.name_or_path": models(attention_dropout=0.5)}, "dpo", tmp_path
    )
    train(config)
    assert_follows(config, records, partial(preference_loss, "dpo"), oracle.load(models()))


def test_the_decoder_sees_each_prompt_once_for_the_reference_and_once_to_learn(config, tmp_path, monkeypatch):
    config, pairs = with_method(config | {"training.micro_batch_tokens": "auto"}, "dpo", tmp_path)
    seen, build = {True: 0, False: 0}, TrainModule.__init__

    def count(_, given):
        seen[torch.is_grad_enabled()] += given[0].numel()

    def watched(self, *given):
        build(self, *given)
        self.model.model.get_input_embeddings().register_forward_pre_hook(count)

    monkeypatch.setattr(TrainModule, "__init__", watched)
    train(config)
    both = sum(
        len(oracle.as_documents([p["prompt"] + p[s]])[0].ids) for p in pairs for s in ("chosen", "rejected")
    )
    prompts = sum(len(oracle.as_documents([pair["prompt"]])[0].ids) for pair in pairs)
    assert seen[True] == seen[False] <= both - prompts
    seen[False] = 0
    train(config | {"output_dir": tmp_path / "again", "training.global_batch_size": 4, "preference.beta": 1})
    assert seen[False] == 0


@pytest.mark.parametrize("method", ["dpo", "simpo", "kto"])
def test_evaluation_and_steps_log_the_rewards(method, config, tmp_path):
    config, records = with_method(config, method, tmp_path)
    held_out = write(tmp_path / "eval.jsonl", records[:5])
    train(config | {"data.eval_source": held_out, "checkpoint.export": "best", "training.train_iters": 3})
    train(config | {"output_dir": tmp_path / "on", "training.train_iters": 4})
    model, start = oracle.load(config["output_dir"] / "model"), oracle.load(config["model.name_or_path"])
    if method == "kto":
        loss, _, accuracy = kto_loss(KEYS[method], model, start, records[:5])
        expected = {"total_loss": loss.item(), "reward_accuracy": accuracy}
    else:
        losses, margins = map(
            torch.stack,
            zip(*(pair_loss(method, KEYS[method], model, start, p) for p in records[:5]), strict=True),
        )
        expected = {"total_loss": losses, "reward_accuracy": (margins > 0).double(), "reward_margin": margins}
        expected = {name: values.mean().item() for name, values in expected.items()}
    evaluation, step = (oracle.read_metrics(run)[-1] for run in (config["output_dir"], tmp_path / "on"))
    for name, value in expected.items():
        assert evaluation[f"eval/{name}"] == pytest.approx(value, abs=1e-4)
        assert step[f"training/{name}"] == pytest.approx(value, abs=1e-4)
    timed = [
        line["step"] for line in oracle.read_metrics(tmp_path / "on") if "performance/reference_time" in line
    ]
    assert timed == ([] if method == "simpo" else [1])


def test_ktos_baseline_is_above_zero_against_a_worse_reference(models, config, tmp_path):
    other = models(initializer_range=0.5)
    config, records = with_method(config | {"preference.reference": other}, "kto", tmp_path)
    train(config)
    assert oracle.read_metrics(config["output_dir"])[0]["training/kl"] > 1
    assert_follows(config, records, lambda _: preference_loss("kto", oracle.load(other)))


def test_a_reference_of_another_family_serves_a_split_model(models, config, tmp_path):
    keys = sizes(tp=2) | {"preference.reference": models("qwen2"), "lora.rank": 4}
    config, records = with_method(config | keys, "dpo", tmp_path)
    train(config, 2)
    assert_follows(config, records, lambda _: preference_loss("dpo", oracle.load(models("qwen2"))))


def test_a_continued_adapter_is_the_reference_through_a_resume(config, tmp_path):
    runs.train(config | {"output_dir": tmp_path / "sft", "lora.rank": 4, "optimizer.lr": 0.05})
    config, records = with_method(config, "dpo", tmp_path)
    for stop in (1, None):
        train(config | {"model.name_or_path": tmp_path / "sft" / "adapter", "training.stop_at_step": stop})
    start = adapted(config, tmp_path / "sft")
    assert_follows(config | {"lora.rank": 4}, records, partial(preference_loss, "dpo"), start)


class Killed(BaseException):
    pass


def kill_after_step_3(event):
    if isinstance(event, StepEnded) and event.step == 3:
        raise Killed


@pytest.mark.parametrize(
    ("method", "precision"),
    [
        ("dpo", "bf16"),
        ("kto", "fp32"),
        *(pytest.param(m, "fp32", marks=pytest.mark.slow) for m in KEYS if m != "kto"),
    ],
)
def test_a_killed_run_resumes_bit_for_bit_without_its_cache(method, precision, config, cache, tmp_path):
    keys = {
        "training.epochs": 2,
        "data.shuffle": True,
        "checkpoint.every_steps": 2,
        "checkpoint.async_save": False,
    }
    config, _ = with_method(config | keys | {"training.precision": precision}, method, tmp_path)
    train(config | {"output_dir": tmp_path / "whole"})
    with pytest.raises(Killed):
        train(config | {"training.callbacks": [kill_after_step_3]})
    shutil.rmtree(cache, ignore_errors=True)
    train(config)
    assert_same_bits(config["output_dir"], tmp_path / "whole")


@pytest.mark.parametrize(
    "method", ["dpo", *(pytest.param(m, marks=pytest.mark.slow) for m in KEYS if m != "dpo")]
)
def test_a_run_resumes_on_other_ranks_with_a_damaged_cache(method, config, cache, tmp_path):
    config, records = with_method(config, method, tmp_path)
    train(config | {"training.stop_at_step": 1})
    for file in cache.glob("*"):
        file.write_bytes(b"no database" * 100)
    train(config, 2)
    assert_follows(config, records, partial(preference_loss, method))


def test_the_cache_follows_the_weights_in_a_folder(models, config, tmp_path):
    folder = shutil.copytree(models(), tmp_path / "model")
    config, _ = with_method(config | {"model.name_or_path": folder}, "dpo", tmp_path)
    train(config)
    shutil.copy(config["output_dir"] / "model" / "model.safetensors", folder)
    check(config | {"output_dir": tmp_path / "second"}, "dpo", tmp_path)


@pytest.mark.parametrize(
    ("method", "ranks", "keys", "flags"),
    [
        ("dpo", 2, sizes(cp=2), []),
        ("kto", 1, {"lora.rank": 4, "model.quantization": "nf4"}, []),
        ("orpo", 1, {}, ["--precision", "bf16"]),
    ],
)
def test_verify_checks_the_methods_own_step(method, ranks, keys, flags, config, tmp_path, capfd):
    config, records = with_method(config | keys, method, tmp_path)
    verify = partial(command, "verify", "--json", *flags, *arguments(config))
    assert not any(runs.run_ranks(ranks, verify) if ranks > 1 else [verify()])
    verdict, model = (
        json.loads(capfd.readouterr().out.splitlines()[-1]),
        oracle.load(config["model.name_or_path"]),
    )
    expected = preference_loss(method, model)(model, records[:5]).item()
    assert verdict["ok"] and verdict["reference_loss"] == pytest.approx(expected, abs=1e-4)


def test_a_precomputed_reference_has_the_bits_of_the_first_step(config, tmp_path, monkeypatch):
    monkeypatch.setenv("HP_CACHE", str(tmp_path / "own cache"))
    config, _ = with_method(config, "dpo", tmp_path)
    train(
        config
        | {"training.micro_batch_tokens": 256, "training.global_batch_size": 11, "training.train_iters": 1}
    )
    assert oracle.read_metrics(config["output_dir"])[0]["training/reward_margin"] == 0


def test_verify_finds_a_wrong_gradient(config, tmp_path, monkeypatch):
    config, _ = with_method(config, "dpo", tmp_path)
    monkeypatch.setattr("hp_trainer.trainer.losses.to_device", lambda weights, _: weights.abs())
    assert command("verify", *arguments(config)) == 1


def test_the_refusal_of_fine_tuning_gives_the_command_that_trains(config, tmp_path, capsys):
    for method, records in (("dpo", make_pairs()), ("kto", as_labelled(make_pairs()))):
        out, data = tmp_path / f"a {method}", write(tmp_path / "data.jsonl", records)
        flags = ["--model", config["model.name_or_path"], "--data", data, "--out", out]
        assert runs.command("train", *flags, "training.precision=fp32") == 2
        name, *words = shlex.split(capsys.readouterr().err.rpartition("run: ")[2])
        assert name == hp_post_train.APP.name and command(*words) == 0
        assert f"method: {method}, since" in capsys.readouterr().out
        assert oracle.read_metrics(out)[0]["training/lr"] > 0
    assert command("eval", out, "--data", data, "generation.max_new_tokens=2", "--json") == 0
    assert json.loads(capsys.readouterr().out)["records"] == 7  # those that are labelled good
    assert command("export", out, "--to", tmp_path / "export") == 0
    assert command("plan", out / "config.yaml") == 0
    assert command("train", out / "config.yaml", "preference.beta=1") == 2
    assert "preference.beta: was" in capsys.readouterr().err


def test_labels_out_of_balance_get_weights_that_balance_them(config, tmp_path, capsys):
    records = [record | {"label": index > 1} for index, record in enumerate(as_labelled(make_pairs()))]
    given = arguments(config | {"data.source": write(tmp_path / "data.jsonl", records)})
    assert command("data", *given) == 0
    weights = capsys.readouterr().err.rpartition("set ")[2].split()
    assert weights == ["preference.good_weight=1", "preference.bad_weight=4.5"]
    assert command("data", *given, *weights) == 0 and not capsys.readouterr().err
    write(tmp_path / "data.jsonl", records[2:])
    assert command("data", *given, "method=kto") == 0
    assert "all 9 answers are labelled good" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dpo", "ipo"])
def test_trl_agrees_on_the_same_tokens(method, config, tmp_path, capsys, monkeypatch):
    pytest.importorskip("trl", reason="it is in the group benchmark")
    monkeypatch.syspath_prepend(ROOT / "tools" / "benchmarks")
    import trl_dpo_peer

    config |= {"method": method, "data.source": write(tmp_path / "data.jsonl", make_pairs())}
    assert command("data", "--json", "--show", 11, *arguments(config)) == 0
    samples, base = json.loads(capsys.readouterr().out)["samples"], config["model.name_or_path"]
    train(config)
    rates = {"learning_rate": config["optimizer.lr"], "adam_epsilon": config["optimizer.eps"], "bf16": False}
    peer = trl_dpo_peer.train(
        str(base),
        samples,
        str(tmp_path),
        [],
        loss_type=method.replace("dpo", "sigmoid"),
        per_device_train_batch_size=5,
        **rates,
    )
    steps = [line for line in peer.state.log_history if "loss" in line]
    losses, norms = ([step[key] for step in steps] for key in ("loss", "grad_norm"))
    expected = oracle.Trained(losses, norms, oracle.weights_of(peer.model))
    oracle.assert_same_training(
        oracle.read_run(config["output_dir"]), expected, oracle.weights_of(oracle.load(base))
    )
