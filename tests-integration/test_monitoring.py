import json
import math
import re
import time

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.flop_counter import FlopCounterMode

import hp_graph_train
import hp_profiler
import hp_trainer
from hp_testkit import oracle
from hp_testkit.ranks import run_ranks
from hp_testkit.tiny import save_tiny, tiny_tokenizer
from hp_trainer import TrainingError
from runs import assert_matches_plain_loop, assert_same_bits, nested, sizes, steps_of, train

ON = {"monitor.monitor_on": True}


def tags(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


@pytest.mark.parametrize(
    "keys",
    [{"fsdp_config.dp_shard_size": 1}, {}, {"model.activation_checkpointing": "full"}],
    ids=["replicas", "fsdp", "recomputed"],
)
def test_local_norms_and_losses_are_each_ranks_own(keys, config, chats):
    train(
        config
        | keys
        | ON
        | {"data.packing": False, "training.train_iters": 1, "monitor.target": ["mlp", "embed"]},
        2,
    )
    model, documents = oracle.load(config["model.name_or_path"]), steps_of(chats)[0]
    losses, dealt = [oracle.mean_loss(model, [document]) for document in documents], []
    for rank in (0, 1):
        found = {
            tag: [v for _, v in values]
            for tag, values in tags(config["output_dir"] / f"tensorboard/rank_{rank}").items()
        }
        own = [
            next(n for n, loss in enumerate(losses) if abs(loss - value) < 1e-5)
            for value in found.pop("loss/local_loss")
        ]
        share = sum(losses[n] * documents[n].weights.sum() for n in own) / sum(
            d.weights.sum() for d in documents
        )
        norms = {
            n: g.norm()
            for (n, _), g in zip(
                model.named_parameters(), torch.autograd.grad(share, model.parameters()), strict=True
            )
        }
        expected = {
            f"grad/local_norm/{name}": norm for name, norm in norms.items() if re.search("mlp|embed", name)
        }
        expected |= {
            "grad/device_local_norm": math.hypot(*norms.values()),
            "grad/device_nan_count": 0,
            "grad/device_inf_count": 0,
        }
        expected["loss/device_accum_local_loss"] = sum(losses[n].item() for n in own) / len(own)
        assert {tag: value for tag, (value,) in found.items()} == pytest.approx(
            {k: float(v) for k, v in expected.items()}, rel=1e-4
        )
        dealt += own
    assert sorted(dealt) == [0, 1, 2, 3, 4]
    assert set(tags(config["output_dir"] / "tensorboard/global")) == {
        "loss/global_loss",
        "grad/global_grad_norm",
    }


@pytest.mark.parametrize(
    ("family", "ranks", "keys", "app"),
    [
        ("llama", 1, {"model.activation_checkpointing": "selective"}, None),
        ("llama", 4, sizes(pp=2), None),
        pytest.param("mixtral", 4, sizes(tp=2, ep=2), None, marks=pytest.mark.slow),
        pytest.param("llama", 2, {"graph.inductor_mode": "off"}, hp_graph_train.APP, marks=pytest.mark.slow),
    ],
    ids=["one", "pp+fsdp", "tp+ep+fsdp", "graph"],
)
def test_watching_changes_no_bit(family, ranks, keys, app, models, config, tmp_path):
    config |= keys | {"model.name_or_path": models(family)}
    train(config | {"output_dir": tmp_path / "unwatched"}, ranks, app)
    watching = {
        "profiler.enable": True,
        "profiler.start_step": 2,
        "memory.enable": True,
        "debug.check_nan_inf": True,
    }
    train(config | ON | watching | {"profiler.rank_ids": [0], "monitor.step_interval": 2}, ranks, app)
    run = config["output_dir"]
    assert_same_bits(run, tmp_path / "unwatched")
    assert {step for step, _ in tags(run / f"tensorboard/rank_{ranks - 1}")["loss/local_loss"]} == {2}
    (trace,) = run.glob("profile/*/*")
    assert all(f'"hp/{name}' in trace.read_text() for name in ("data", "forward", "optimizer", "checkpoint"))
    assert json.loads((run / "memory/rank_0.json").read_text())["peak_bytes"]["optimizer"] > 0
    assert "<svg" in (run / "report.html").read_text()


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3", {}),
        ("mixtral", {}),
        ("llama", {"lora.rank": 8}),
        ("qwen2", {"model.freeze": ["embed", r"\.0\."]}),
    ],
    ids=str,
)
def test_flops_are_those_that_torch_counts(family, keys, models, config, chats):
    train(
        config
        | keys
        | {"model.name_or_path": models(family), "training.train_iters": 1, "metrics.peak_tflops": 2}
    )
    model = oracle.load(models(family))
    model.set_experts_implementation("eager")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(
            not any(re.search(pattern, name) for pattern in keys.get("model.freeze", ()))
        )
    if "lora.rank" in keys:
        model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))
    expected = 0
    for ids, weights, _ in steps_of(chats)[0]:
        with FlopCounterMode(display=False) as counter:
            model(input_ids=ids[None], logits_to_keep=weights.nonzero()[:, 0] - 1).logits.sum().backward()
        # Eager attention also computes the half that its mask hides.
        attention = counter.get_flop_counts()["Global"][torch.ops.aten.bmm]
        expected += counter.get_total_flops() - attention * (len(ids) - 1) / (2 * len(ids))
    (line,) = oracle.read_metrics(config["output_dir"])
    assert line["performance/tflops"] * 1e12 * line["performance/step_time"] == pytest.approx(
        expected, rel=0.02
    )
    assert line["performance/mfu"] == line["performance/tflops"] / 2


@pytest.fixture
def poisoned(config, chats, tmp_path):
    """Record 7, of step 2, alone has a token whose embedding is NaN."""
    model = save_tiny(tmp_path / "poisoned", "qwen2")
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][tiny_tokenizer().encode("Z")] = torch.nan
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    chats[7][0]["content"] += "Z"
    return config | {
        "model.name_or_path": model,
        "data.source": oracle.write_chats(tmp_path / "poisoned.jsonl", chats),
    }


def fail(config):
    with pytest.raises(TrainingError) as caught:
        hp_trainer.train(nested(config))
    return str(caught.value)


def abnormal(config, name="abnormal_training_state.json"):
    return json.loads((config["output_dir"] / name).read_text())


@pytest.mark.parametrize(
    "keys", [{}, ON | {"monitor.check_for_nan_in_loss_and_grad": True}], ids=["unchecked", "checked"]
)
def test_a_nan_is_named_by_step_rank_and_record(keys, poisoned):
    (said,) = set(run_ranks(3, fail, poisoned | keys))
    (entry,) = abnormal(poisoned)
    assert (entry["step"], entry["records"], entry["value"], entry["parameter"]) == (
        2,
        [7],
        "NaN",
        "model.embed_tokens.weight",
    )
    assert f"step 2 on rank {entry['rank']} " in said and "poisoned.jsonl, line 8" in said
    assert abnormal(poisoned, f"abnormal_training_state_rank_{entry['rank']}.json") == [entry]
    for rank in range(3) if keys else ():
        step, count = tags(poisoned["output_dir"] / f"tensorboard/rank_{rank}")["grad/device_nan_count"][-1]
        assert step == 2 and (count > 0) == (rank == entry["rank"])


@pytest.mark.parametrize(
    ("action", "ranks", "every"), [("skip", 1, 0), ("warn", 2, 0), ("rollback", 2, 1), ("rollback", 1, 0)]
)
def test_a_bad_step_leaves_weights_and_moments_alone_across_a_resume(action, ranks, every, poisoned, chats):
    config = poisoned | {"monitor.on_abnormal": action, "checkpoint.every_steps": every}
    train(config | {"training.stop_at_step": 2}, ranks)
    train(config, ranks)
    model = oracle.load(config["model.name_or_path"])
    expected = oracle.train_plainly(model, steps_of(chats)[::2], lr=0.02, eps=0.01)
    found = oracle.weights_of(oracle.load(config["output_dir"] / "model"))
    torch.testing.assert_close(found, expected.weights, equal_nan=True)
    assert [line.get("training/skipped") for line in oracle.read_metrics(config["output_dir"])] == [
        None,
        1,
        None,
    ]
    assert [(entry["step"], entry["records"]) for entry in abnormal(config)] == [(2, [7])]


@pytest.mark.parametrize(("action", "every"), [("skip", 0), ("rollback", 0), ("rollback", 1)])
def test_recovery_gives_up_after_its_tries(action, every, config):
    config["checkpoint.every_steps"] = every
    config |= {
        "monitor.on_abnormal": action,
        "monitor.max_tries": 2,
        "monitor.global_norm_spike_threshold": 1e-3,
    }
    assert "monitor.max_tries=2" in fail(config)
    assert [(entry["step"], entry["action"]) for entry in abnormal(config)] == [
        (1, action),
        (2, action),
        (3, "stop"),
    ]


def test_a_corrected_run_owes_nothing_to_the_rollbacks_before_it(config, chats):
    config |= {"monitor.on_abnormal": "rollback", "monitor.max_tries": 1}
    fail(config | {"monitor.global_norm_spike_threshold": 1e-3, "optimizer.lr": 5})
    train(config)
    assert_matches_plain_loop(config, chats)
    assert not list(config["output_dir"].glob("abnormal*"))


def test_a_rollback_undoes_a_whole_spike_wherever_a_save_fell(config, chats):
    config |= {"monitor.global_norm_spike_threshold": 1e-3, "monitor.global_norm_spike_count_threshold": 2}
    train(config | {"monitor.on_abnormal": "rollback", "checkpoint.every_steps": 1, "checkpoint.keep": 1})
    expected = oracle.train_plainly(
        oracle.load(config["model.name_or_path"]), steps_of(chats)[2:], lr=0.02, eps=0.01
    )
    torch.testing.assert_close(oracle.read_run(config["output_dir"]).weights, expected.weights)


def test_spikes_count_in_a_row_across_a_resume(config, tmp_path):
    config |= {"monitor.global_norm_spike_threshold": 1e-3, "monitor.global_norm_spike_count_threshold": 3}
    train(config | {"training.stop_at_step": 2})
    assert "step 3 has grad/global_grad_norm" in fail(
        config | {"monitor.abnormal_record_path": tmp_path / "bad.json"}
    )
    assert json.loads((tmp_path / "bad.json").read_text())[0]["records"] == [10]


def test_a_warning_about_the_embedding_leaves_the_result_alone(config, chats, capsys):
    formats = {"monitor.local_loss_format": "log", "metrics.log_style": "megatron"}
    train(
        config
        | ON
        | formats
        | {"monitor.embedding_local_norm_threshold": 1e-6, "monitor.on_abnormal": "warn"}
    )
    assert_matches_plain_loop(config, chats)
    assert [entry["metric"] for entry in abnormal(config)] == [
        "grad/local_norm/model.embed_tokens.weight"
    ] * 3
    said = capsys.readouterr().out
    assert "step 3  rank 0  loss/local_loss" in said and " iteration        3/       3 |" in said
    assert "loss/local_loss" not in tags(config["output_dir"] / "tensorboard/rank_0")


def test_the_load_on_experts_is_that_of_the_real_tokens(models, config, chats):
    config |= ON | sizes(cp=2) | {"model.name_or_path": models("mixtral"), "training.train_iters": 1}
    train(config, 2)
    model, chosen = oracle.load(models("mixtral")), []
    model.model.layers[1].mlp.experts.register_forward_pre_hook(lambda _, given: chosen.append(given[1]))
    oracle.mean_loss(model, steps_of(chats)[0])
    load = torch.cat(chosen).flatten().bincount() / torch.cat(chosen).numel()
    found = tags(config["output_dir"] / "tensorboard/global")
    assert [found[f"moe/load/1/{expert}"][0][1] for expert in range(4)] == pytest.approx(load.tolist())
    assert oracle.read_metrics(config["output_dir"])[0]["moe/imbalance/1"] == pytest.approx(
        4 * load.max().item()
    )


def test_answers_at_evaluation_are_the_models_own(config, chats, tmp_path):
    held_out = oracle.make_chats(3, seed=1)
    config |= {
        "data.eval_source": oracle.write_chats(tmp_path / "eval.jsonl", held_out),
        "monitor.eval_answers": 1,
    }
    train(config | sizes(tp=2), 2)
    assert_matches_plain_loop(config, chats)
    before, after = json.loads((config["output_dir"] / "answers.json").read_text())
    tokenizer = tiny_tokenizer()
    prompt = tokenizer.apply_chat_template(held_out[0][:-1], add_generation_prompt=True, return_tensors="pt")
    tokens = oracle.load(config["output_dir"] / "model").generate(**prompt, max_new_tokens=64)[
        0, prompt["input_ids"].shape[1] :
    ]
    assert (before["step"], after["step"], after["reference"]) == (0, 3, held_out[0][-1]["content"])
    assert after["answer"] == tokenizer.decode(tokens).removesuffix("<|im_end|>")
    assert after["finish_reason"] == ("length" if len(tokens) == 64 else "stop")


def train_with_a_slow_reader_on_rank_1(config):
    from hp_trainer.data.loader import DataLoader

    read = DataLoader.records
    DataLoader.records = lambda self, step: time.sleep(0.5 * dist.get_rank()) or read(self, step)
    hp_trainer.train(nested(config))


@pytest.mark.slow
def test_the_summary_finds_the_rank_with_a_slow_reader_under_fsdp(config):
    run_ranks(
        2,
        train_with_a_slow_reader_on_rank_1,
        config
        | {"profiler.enable": True, "training.epochs": 2, "profiler.start_step": 2, "profiler.stop_step": 5},
    )
    found = hp_profiler.summarize(config["output_dir"])
    assert (found["straggler"], found["bottleneck"]) == (1, "data")
    assert {line["performance/slowest_rank"] for line in oracle.read_metrics(config["output_dir"])[2:5]} == {
        1
    }


def test_a_sink_that_fails_does_not_stop_training(config, chats, capsys):
    train(config | {"metrics.iceberg": "iceberg://undefined/runs.metrics"})
    assert "warning: iceberg://undefined/runs.metrics fails" in capsys.readouterr().err
    assert_matches_plain_loop(config, chats)
