import json
from functools import partial
from itertools import accumulate

import pytest
import torch

from hp_graph_train import APP as GRAPH
from hp_parallel import activation_checkpoint
from hp_testkit import oracle, vision
from hp_testkit.ranks import run_ranks
from hp_testkit.tiny import tiny_config, tiny_tokenizer
from hp_text_sft import APP as TEXT
from hp_trainer.config.reading import parse_override
from hp_vlm_sft import APP as VLM
from runs import arguments, command, sizes, train

GB = 2**30
WIDE = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 2048}
WHOLE = sizes(tp=1, cp=1, pp=1, ep=1)
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def plan(capsys):
    def answer(config, *flags, app=TEXT):
        capsys.readouterr()
        assert command("plan", *arguments(config), *flags, "--json", app=app) == 0
        return json.loads(capsys.readouterr().out)

    return answer


@pytest.fixture
def weightless(config, tmp_path):
    """A model of 0.27 billion parameters, of which only the config and a tokenizer exist."""
    shape = {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 1}
    tiny_config("llama", **shape).save_pretrained(folder := tmp_path / "large")
    tiny_tokenizer().save_pretrained(folder)
    return {"model.name_or_path": folder, "data.source": config["data.source"]}


def test_a_dry_run_skips_the_middle_slices_and_finds_the_same_peak(config, plan, monkeypatch, tmp_path):
    record = {"prompt_ids": [5], "completion_ids": [6 + at % 50 for at in range(99)]}
    (data := tmp_path / "ids.jsonl").write_text(json.dumps(record))
    config |= {"data.source": data, "model.mlp_chunk_tokens": 8, "data.max_seq_len": 100}
    calls, real = [], activation_checkpoint._call
    monkeypatch.setattr(activation_checkpoint, "_call", lambda *given: calls.append(1) or real(*given))

    def planned():
        calls.clear()
        best = plan(config, "--device-memory", "8GB")["candidates"][0]
        assert best["dry_run"], best["note"]
        return best["memory_gb"]["activations"], len(calls)

    peak, few = planned()
    monkeypatch.setattr(activation_checkpoint, "is_dry_run", lambda _: False)
    assert planned() == (pytest.approx(peak, rel=1e-3), few * 13 // 3)


def pasted(answer):
    return dict(map(parse_override, answer["overrides"]))


def allocated_in_training(config, graph):
    """The most that the allocator had handed out, by torch's profiler."""
    with torch.profiler.profile(profile_memory=True) as profile:
        train(config, app=GRAPH if graph else None)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize(
    ("family", "ranks", "keys"),
    [
        ("llama", 1, {}),
        slow("llama", 2, {"fsdp_config.dp_shard_size": 2, "model.activation_checkpointing": "full"}),
        slow("qwen3", 1, {"lora.rank": 4}),
        slow("gemma2", 1, {"model.activation_checkpointing": "selective", "optimizer.name": "muon"}),
        slow("llama", 1, {"training.precision": "bf16"}),
        slow("llama", 1, {"training.precision": "bf16", "training.low_precision": "fp8"}),
        slow("lfm2", 1, {}),
        slow("llama", 2, sizes(tp=2)),
        slow("llama", 2, sizes(cp=2)),
        slow("llama", 2, sizes(pp=2)),
        # A plan assumes a full micro-batch after the first, which at 256 tokens this step does not have.
        slow(
            "mixtral", 2, sizes(ep=2) | {"loss.moe_balance_weight": 0.01, "training.micro_batch_tokens": 128}
        ),
        slow("llama", 1, {"graph.inductor_mode": "off"}),
        slow("llama", 2, {"graph.inductor_mode": "off", "graph.fsdp_degree": 2}),
    ],
)
def test_the_planned_tensors_are_those_of_a_real_run(family, ranks, keys, models, config, plan):
    config |= WHOLE | {"model.name_or_path": models(family, **WIDE), "data.share_prefixes": False}
    config |= {
        "training.global_batch_size": 11,
        "training.micro_batch_tokens": 256,
        "checkpoint.export": False,
    }
    # The profiler would also count mapped weight files, and the matrices that measure the CPU's rate.
    config |= {"model.from_scratch": True, "metrics.peak_tflops": 1} | keys
    graph = "graph.inductor_mode" in keys
    answer = plan(config, "--devices", ranks, app=GRAPH if graph else TEXT)
    best = answer["candidates"][0]
    assert answer["fits"]
    assert best["dry_run"], best["note"]
    assert not pasted(answer).keys() & config.keys()
    run = partial(allocated_in_training, config | pasted(answer), graph)
    measured = run() if ranks == 1 else max(run_ranks(ranks, run))
    assert (answer["peak_memory_gb"] - best["memory_gb"]["process"]) * GB == pytest.approx(measured, rel=0.1)


@pytest.mark.slow
def test_what_does_not_fit_gets_advice_that_does(weightless, plan):
    weightless |= WHOLE
    answer = plan(weightless, "--device-memory", "3GB")
    assert (answer["fits"], answer["overrides"], answer["precision"]) == (False, [], "bf16")
    assert answer["peak_memory_gb"] > 0.25e9 * 16 / GB
    lean, lora, more = answer["advice"]
    assert "optimizer.name=adamw_8bit" in lean["overrides"]
    assert "lora.rank=16" in lora["overrides"]
    assert more["devices"] > 1
    for advice in (lora, lean, more):
        followed = plan(weightless | pasted(advice), "--devices", advice["devices"], "--device-memory", "3GB")
        assert followed["fits"]
        assert followed["peak_memory_gb"] == advice["peak_memory_gb"] < 3


@pytest.mark.slow
def test_long_samples_get_a_length_that_fits(weightless, plan, tmp_path):
    (file := tmp_path / "long.jsonl").write_text(json.dumps({"text": "word " * 4000}) + "\n")
    weightless |= {"data.source": file, "data.max_seq_len": 16384, "lora.rank": 8}
    (shorter,) = (
        one for one in plan(weightless, "--device-memory", "2GB")["advice"] if "samples" in one["change"]
    )
    assert pasted(shorter)["data.max_seq_len"] < 16384
    assert plan(weightless | pasted(shorter), "--device-memory", "2GB")["fits"]


@pytest.mark.slow
def test_a_cpu_that_is_too_small_for_lora_in_fp32_is_offered_bf16(weightless, plan):
    tiny_config("llama", hidden_size=8192, intermediate_size=32768).save_pretrained(
        weightless["model.name_or_path"]
    )
    weightless |= WHOLE | {"training.device": "cpu", "training.precision": "fp32"}
    (advice,) = (
        one for one in plan(weightless, "--device-memory", "7.5GB")["advice"] if "bf16" in one["change"]
    )
    assert {"lora.rank=16", "training.precision=bf16"} <= set(advice["overrides"])
    assert advice["memory_gb"]["weights"] == pytest.approx(2 * 2.0e9 / GB, rel=0.05)


@pytest.mark.slow
def test_each_valid_layout_is_listed_with_its_traffic(config, plan):
    rows = {row["layout"]: row for row in plan(config, "--devices", 3)["candidates"]}
    # Neither 2 key-value heads nor 2 layers go into three parts.
    assert set(rows) == {"FSDP over 3 ranks", "3 replicas", "CP 3, FSDP over 3 ranks"}
    gradients = 4 * oracle.load(config["model.name_or_path"]).num_parameters()
    assert rows["3 replicas"]["communicated_gb"] * GB == pytest.approx(2 * gradients * 2 / 3)


@pytest.mark.slow
def test_offloading_leaves_the_state_off_the_device(weightless, plan):
    weightless |= WHOLE | {"fsdp_config.dp_shard_size": 2}
    held, offloaded = (
        plan(weightless | {"fsdp_config.cpu_offload": on}, "--device-memory", "80")["candidates"][0][
            "memory_gb"
        ]
        for on in (False, True)
    )
    assert offloaded["optimizer"] == 0 < held["optimizer"]
    assert offloaded["weights"] < held["weights"]


@pytest.mark.slow
@pytest.mark.parametrize("family", vision.FAMILIES)
def test_a_vision_tower_is_dry_run_too(family, config, plan, tmp_path):
    config["model.name_or_path"] = vision.save_tiny_vlm(tmp_path / family, family)
    config["data.source"] = vision.write_mixed_records(tmp_path, video=family in vision.WITH_VIDEO)[0]
    best = plan(config | {"model.freeze": []}, app=VLM)["candidates"][0]
    if family in ("gemma4", "lfm2_vl"):  # Their towers select patches by a mask's values.
        assert not best["dry_run"] and "by arithmetic" in best["note"]
    else:
        assert best["dry_run"], best["note"]
    parameters = oracle.load(config["model.name_or_path"]).num_parameters()
    assert best["memory_gb"]["optimizer"] * GB == pytest.approx(8 * parameters)


def test_a_model_that_cannot_be_dry_run_is_planned_by_arithmetic(config, capsys, monkeypatch):
    def branching(self, hidden):
        return self.down_proj(self.up_proj(hidden)) if hidden.isfinite().all().item() else hidden

    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP.forward", branching)
    assert command("plan", *arguments(config)) == 0
    said = capsys.readouterr().out
    assert "one process: by arithmetic, since it cannot run on fake tensors" in said
    assert "shared prefixes save up to" in said
    assert "Use one process" in said
    assert not config["output_dir"].exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--device-memory", "lots"], "not a size such as 80GB"),
        (["--devices", "0"], "not a whole number above 0"),
        (["--devices", "3", "accelerator.tp_size=2"], "(--devices 2)"),
        (["accelerator.tp_size=4"], "does not divide the 2 heads"),
        (["training.device=npu"], "--device-memory 80GB"),
        (["graph.ac_mode=full"], "one of hp-graph-train's"),
    ],
)
def test_bad_input_is_refused(words, message, config, capsys):
    assert command("plan", *arguments(config), *words, "--json") == 2
    said = capsys.readouterr()
    assert message in said.err
    assert not said.out
