"""What a key does to a run, for those keys whose other tests show only that the result stays the same."""

import gc
import json
import re
import shutil
import sys
import threading
from collections import Counter
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
import torch.distributed as dist
from pyiceberg.catalog import load_catalog
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributed.tensor import DTensor
from torch.nn.modules import module as modules
from torch.utils._python_dispatch import TorchDispatchMode

import hp_graph_train
import hp_vlm_sft
from hp_testkit import oracle, vision
from hp_testkit.ranks import run_ranks
from hp_testkit.tiny import CHATML, save_tiny, tiny_tokenizer
from hp_text_sft import APP
from hp_trainer import InputError, StepEnded, TrainingError
from hp_trainer.checkpoint import tensors
from hp_trainer.config.reading import validate
from hp_trainer.run.callbacks.resources import Profiling
from runs import arguments, command, nested, sizes, train

slow = pytest.mark.slow
ONE_STEP = {"training.train_iters": 1}
ON_STEP = []


def after_each_step(event):
    if isinstance(event, StepEnded):
        ON_STEP[-1](event.step)


@pytest.fixture
def run(config, tmp_path):
    """Trains in a new folder, which it returns."""

    def trained(keys, ranks=1, app=None, on_step=None):
        out = tmp_path / f"run_{len(list(tmp_path.glob('run_*')))}"
        ON_STEP[:] = [on_step]
        hook = {"training.callbacks": "test_keys:after_each_step"} if on_step else {}
        train(config | {"output_dir": out, "checkpoint.export": False} | hook | keys, ranks, app)
        return out

    return trained


@pytest.fixture
def data(config, capsys):
    def report(keys, app=APP):
        capsys.readouterr()
        assert command("data", "--json", "--show", 99, *arguments(config | keys), app=app) == 0
        return json.loads(capsys.readouterr().out)

    return report


def column(folder, name):
    return [line[name] for line in oracle.read_metrics(folder) if name in line]


def text_of(sample, learned=False):
    pairs = zip(sample["input_ids"], sample["weights"], strict=True)
    return tiny_tokenizer().decode([token for token, weight in pairs if weight or not learned])


def peaks(folder, rank=0):
    return json.loads((folder / f"memory/rank_{rank}.json").read_text())["peak_bytes"]


def test_revision_chooses_the_commit_and_the_run_pins_it(run, models, tmp_path, monkeypatch):
    repository, commits = tmp_path / "hub/models--owner--tiny", {"main": "a" * 40, "older": "b" * 40}
    (repository / "refs").mkdir(parents=True)
    for (branch, commit), family in zip(commits.items(), ("llama", "qwen2"), strict=True):
        shutil.copytree(models(family), repository / "snapshots" / commit)
        (repository / "refs" / branch).write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    out = run(
        ONE_STEP | {"model.name_or_path": "owner/tiny", "model.revision": "older", "checkpoint.export": True}
    )
    assert oracle.load(out / "model").config.model_type == "qwen2"
    assert f"revision: {commits['older']}" in (out / "config.yaml").read_text()


def test_trust_remote_code_lets_a_models_own_files_run(data, config, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = shutil.copytree(config["model.name_or_path"], tmp_path / "own")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}
    (source / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | own))
    (source / "own.py").write_text(
        "from transformers import LlamaConfig\nclass Own(LlamaConfig):\n    model_type = 'own'\n"
    )
    assert command("data", *arguments(config | {"model.name_or_path": source})) == 2
    assert "runs code of its own" in capsys.readouterr().err
    assert data({"model.name_or_path": source, "model.trust_remote_code": True})["records"] == 11


def test_columns_system_and_template_variables_make_the_text(data, tmp_path):
    (tmp_path / "t.csv").write_text("subject,body,reply,persona\nA,b,c,Kind\nD,e,f,\n")
    columns = {"user": "{subject}: {body}", "assistant": "reply", "system": "persona"}
    keys = {"data.source": tmp_path / "t.csv", "data.columns": columns, "data.system": "Usual"}
    keys["model.name_or_path"] = save_tiny(tmp_path / "model", chat_template="{{ mood }}" + CHATML)
    samples = data(keys | {"model.chat_template_kwargs": {"mood": "calm"}})["samples"]
    assert [re.sub(r"<\|\w+\|>|\s+", " ", text_of(sample)).split() for sample in samples] == [
        ["calm", "system", "Kind", "user", "A:", "b", "assistant", "c"],
        ["calm", "system", "Usual", "user", "D:", "e", "assistant", "f"],
    ]


def test_columns_name_a_conversation_its_tools_or_plain_text(data, tmp_path):
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    (file := tmp_path / "t.jsonl").write_text(
        json.dumps({"log": chat, "kit": [{"name": "rain"}], "essay": "e"})
    )
    keys = {"data.source": file, "data.columns": {"messages": "log", "tools": "kit"}}
    (talk,) = data(keys | {"data.tool_format": "hermes"})["samples"]
    (plain,) = data(keys | {"data.columns": {"text": "essay"}})["samples"]
    assert '"rain"' in text_of(talk) and text_of(talk, learned=True) == "a<|im_end|>"
    assert text_of(plain) == "e<|im_end|>"


def test_train_on_and_the_length_keys_choose_the_targets(data, tmp_path):
    chat = [{"role": r, "content": c} for r, c in zip(("user", "assistant") * 2, "abcd", strict=True)]
    keys = {"data.source": oracle.write_chats(tmp_path / "t.jsonl", [chat, chat[:2]])}
    whole = data(keys)["samples"][0]
    assert text_of(whole, learned=True) == "b<|im_end|>d<|im_end|>"
    last, everything = (data(keys | {"data.train_on": on})["samples"][0] for on in ("last_turn", "all"))
    assert text_of(last, learned=True) == "d<|im_end|>" and all(everything["weights"][1:])
    keys["data.max_seq_len"] = limit = len(whole["input_ids"]) - 2
    cut, dropped = (data(keys | {"data.too_long": policy}) for policy in ("cut", "drop"))
    assert (cut["cut"], cut["samples"][0]["input_ids"]) == (1, whole["input_ids"][:limit])
    assert (dropped["dropped"], [sample["record"] for sample in dropped["samples"]]) == (1, [1])


def test_the_media_keys_find_the_files_and_set_their_tokens(data, tmp_path):
    (root := tmp_path / "elsewhere").mkdir()
    vision.picture(64, 64).save(root / "a.png")
    vision.write_video(root / "a.mkv", [vision.picture(24, 16, frame) for frame in range(8)])
    rows = [{"question": "q", "answer": "a"} | medium for medium in ({"photo": "a.png"}, {"video": "a.mkv"})]
    (file := tmp_path / "t.json").write_text(json.dumps(rows))
    keys = {"data.source": file, "data.media_root": root, "data.columns": {"images": "photo"}}
    keys["model.name_or_path"] = vision.save_tiny_vlm(tmp_path / "model", "smolvlm")
    fewer = {"data.processor": {"do_image_splitting": False}, "data.video_frames": 2}
    found = [data(keys | more, hp_vlm_sft.APP)["media"] for more in ({}, fewer)]
    # Four tokens for a frame or a tile; a split image is four tiles and the whole.
    assert [(one["image"]["tokens"], one["video"]["tokens"]) for one in found] == [(20, 16), (4, 8)]


def test_shuffle_and_seed_set_the_order(run, chats):
    single = {"training.global_batch_size": 1, "training.train_iters": 4}
    orders = [
        column(run(single | {"data.shuffle": shuffle, "training.seed": seed}), "data/step_tokens")
        for shuffle, seed in ((False, 1), (True, 1), (True, 2))
    ]
    assert orders[0] == [len(document.ids) for document in oracle.as_documents(chats[:4])]
    assert len(set(map(tuple, orders))) == 3


@pytest.mark.parametrize(
    ("keys", "count"),
    [
        ({"training.micro_batch_tokens": 2000}, 1),
        ({"training.micro_batch_tokens": 1}, 5),
        ({"training.micro_batch_tokens": "auto", "training.micro_batch_size": 2}, 3),
        ({"training.micro_batch_tokens": 2000, "data.packing": False}, 5),
    ],
    ids=str,
)
def test_a_step_is_cut_into_the_micro_batches_that_were_asked_for(keys, count, run, capsys):
    logged = {"monitor.monitor_on": True, "monitor.local_loss_format": "log", "data.share_prefixes": False}
    run(ONE_STEP | logged | keys)
    assert capsys.readouterr().out.count("loss/local_loss") == count


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls[func.__name__.partition(".")[0]] += 1
        return func(*args, **kwargs or {})


def test_recomputation_runs_all_again_or_all_but_the_matmuls(run):
    def calls(mode):
        with Counting() as counting:
            run(ONE_STEP | {"model.activation_checkpointing": mode, "metrics.peak_tflops": 1})
        return counting.calls

    none, selective, full = map(calls, ("none", "selective", "full"))
    assert none["add"] < selective["add"] == full["add"]  # of the residual
    assert none["mm"] == selective["mm"] < full["mm"]


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_init_device_is_where_the_constructor_runs(device, run, models):
    # A width that the probe's small copy does not keep.
    source, seen = models(intermediate_size=56), set()

    def note(_, name, parameter):
        seen.update([parameter.device.type] if name == "weight" and 56 in parameter.shape else [])

    with modules.register_module_parameter_registration_hook(note):
        run(ONE_STEP | {"model.name_or_path": source, "training.init_device": device})
    assert ("cpu" in seen) == (device == "cpu")


def test_a_device_that_is_missing_is_refused(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="device=cuda, but"):
        run({"training.device": "cuda"})


def test_evaluation_comes_when_asked_and_on_so_many_batches(run, config, tmp_path):
    held_out = oracle.make_chats(7, seed=1)
    keys = {"data.eval_source": oracle.write_chats(tmp_path / "eval.jsonl", held_out), "training.epochs": 3}
    out = run(keys | {"training.eval_steps": 4, "training.eval_epochs": 2, "training.eval_iters": 1})
    losses = {line["step"]: line["eval/loss"] for line in oracle.read_metrics(out) if "eval/loss" in line}
    assert list(losses) == [0, 4, 6, 8, 9]
    expected = oracle.mean_loss(oracle.load(config["model.name_or_path"]), oracle.as_documents(held_out[:5]))
    assert losses[0] == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize(("style", "shown"), [("line", r"step (\d)/3  loss"), ("bar", r"step ([1-9])/3 \|")])
def test_the_console_reports_every_so_many_steps_and_the_file_gets_all(style, shown, run, capsys):
    out = run({"training.logging_steps": 2, "metrics.log_style": style})
    assert set(re.findall(shown, capsys.readouterr().out)) == {"2", "3"}
    assert column(out, "step") == [1, 2, 3] and not (out / "tensorboard").exists()


def test_housekeeping_comes_at_its_steps_and_the_process_is_put_back(run, monkeypatch):
    done, seen = [], {}
    monkeypatch.setattr(gc, "collect", lambda: done.append("gc"))
    monkeypatch.setattr("hp_trainer.run.callbacks.resources.empty_cache", lambda _: done.append("loop"))
    monkeypatch.setattr("hp_trainer.trainer.engine.empty_cache", lambda _: done.append("engine"))

    def look(step):
        seen[step] = (done.copy(), gc.isenabled(), torch.are_deterministic_algorithms_enabled())
        done.clear()

    keys = {"training.gc_steps": 2, "training.empty_cache_steps": 3, "training.micro_batch_tokens": 2000}
    keys |= {"training.empty_cache_before_backward": True, "training.enable_full_determinism": True}
    run(keys, on_step=look)
    assert [seen[step][0] for step in (1, 2, 3)] == [["engine"], ["engine", "gc"], ["engine", "loop"]]
    assert {state[1:] for state in seen.values()} == {(False, True)}
    assert gc.isenabled() and not torch.are_deterministic_algorithms_enabled()


def test_warmup_steps_raise_the_rate_evenly(run):
    assert column(run({"lr_scheduler.warmup_steps": 2}), "training/lr") == [0.01, 0.02, 0.02]


def test_a_save_blocks_when_told_to(run, monkeypatch):
    save, on_main = tensors.save, []

    def watched(*given):
        on_main.append(threading.current_thread() is threading.main_thread())
        save(*given)

    monkeypatch.setattr(tensors, "save", watched)
    run({"checkpoint.every_steps": 1, "checkpoint.async_save": False})
    assert on_main == [True] * 3


def test_the_lora_keys_reach_the_saved_adapter(run):
    keys = {"lora.rank": 2, "lora.alpha": 3, "lora.targets": "q_proj", "lora.also_train": "model.norm"}
    saved = json.loads(
        (run(ONE_STEP | keys | {"checkpoint.export": True}) / "adapter/adapter_config.json").read_text()
    )
    names = ("r", "lora_alpha", "target_modules", "modules_to_save")
    assert [saved[name] for name in names] == [2, 3, ["q_proj"], ["model.norm"]]


def test_mtp_weight_scales_its_term(run):
    usual, double = (
        column(run(ONE_STEP | {"model.mtp_depth": 1} | keys), "training/mtp_loss")[0]
        for keys in ({}, {"loss.mtp_weight": 0.6})
    )
    assert double == pytest.approx(2 * usual)


def test_lora_dropout_acts_on_the_adapters_input_alone(run):
    plain, dropped = (
        oracle.read_metrics(run(ONE_STEP | {"lora.rank": 4, "lora.dropout": rate}))[0] for rate in (0, 0.5)
    )
    # B starts at zero, so only its gradient can show the mask.
    assert dropped["training/total_loss"] == pytest.approx(plain["training/total_loss"])
    assert dropped["training/grad_norm"] != pytest.approx(plain["training/grad_norm"], rel=1e-2)


def test_the_monitors_tags_go_where_each_is_sent(run, tmp_path, capsys):
    keys = {
        "monitor.monitor_on": True,
        "monitor.dump_path": tmp_path / "there",
        "monitor.target": "layers|norm",
    }
    keys |= {"monitor.invert": True, "monitor.local_loss_format": None, "monitor.local_norm_format": "both"}
    keys |= {"monitor.device_local_loss_format": "log", "monitor.device_local_norm_format": None}
    run(ONE_STEP | keys)
    embedding = "grad/local_norm/model.embed_tokens.weight"
    assert re.findall(r"rank 0  (\S+)", capsys.readouterr().out) == [
        "loss/device_accum_local_loss",
        embedding,
    ]
    assert EventAccumulator(str(tmp_path / "there/tensorboard/rank_0")).Reload().Tags()["scalars"] == [
        embedding
    ]


@pytest.mark.parametrize("key", [None, "monitor.check_for_nan_in_loss_and_grad", "debug.check_nan_inf"])
def test_a_check_traces_a_bad_gradient_under_a_finite_loss_to_its_rank(key, run):
    steps = []

    def spoil(module, _, output):
        if steps and type(module).__name__ == "LlamaMLP":
            output.register_hook(lambda gradient: gradient * torch.nan)

    said = "step 2 on rank 0 has grad/local_norm/" if key else "step 2 has grad/global_grad_norm"
    with modules.register_module_forward_hook(spoil), pytest.raises(TrainingError, match=said):
        run({key: True} if key else {}, on_step=steps.append)


def test_the_table_gets_the_metrics(run, tmp_path, monkeypatch):
    with load_catalog("test", uri=f"sqlite:///{tmp_path}/catalog.db", warehouse=tmp_path.as_uri()) as catalog:
        monkeypatch.setattr("pyiceberg.catalog.load_catalog", lambda _: catalog)
        out = run(ONE_STEP | {"metrics.iceberg": "iceberg://test/runs.metrics"})
        rows = catalog.load_table("runs.metrics").scan("name = 'training/total_loss'").to_arrow()
    assert rows["value"].to_pylist() == column(out, "training/total_loss")


@slow
def test_wandb_gets_the_project_and_the_entity(run, tmp_path, monkeypatch):
    offline = {"MODE": "offline", "ERROR_REPORTING": "false", "CONFIG_DIR": tmp_path, "CACHE_DIR": tmp_path}
    for key, value in offline.items():
        monkeypatch.setenv(f"WANDB_{key}", str(value))
    import wandb

    seen = []
    keys = {"wandb.enabled": True, "wandb.project": "coffee", "wandb.entity": "team"}
    out = run(ONE_STEP | keys, on_step=lambda _: seen.append((wandb.run.project, wandb.run.entity)))
    (file,) = out.glob("wandb/offline-run-*/*.wandb")
    assert seen == [("coffee", "team")] and b"training/total_loss" in file.read_bytes()


@pytest.mark.parametrize("detail", [False, True])
def test_a_trace_has_the_window_the_place_and_the_detail_that_were_asked_for(
    detail, run, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.profiler, "schedule", schedule := MagicMock(wraps=torch.profiler.schedule))
    keys = {
        "profiler.enable": True,
        "profiler.start_step": 3,
        "profiler.stop_step": 3,
        "training.train_iters": 4,
    }
    keys |= {"profiler.warmup_steps": 2 * detail, "profiler.memory": detail, "profiler.with_stack": detail}
    run(keys | {"profiler.output_path": tmp_path / "there"})
    trace = (tmp_path / "there/rank_0/steps_3-3.pt.trace.json").read_text()
    assert ('"[memory]"' in trace, '"python_function"' in trace) == (detail, detail)
    assert schedule.call_args.kwargs["warmup"] == 2 * detail


def test_an_accelerators_own_keys_reach_its_library(config, tmp_path, monkeypatch):
    """The library is a stand-in: this shows what it is told, and not what it then does."""
    monkeypatch.setitem(sys.modules, "torch_npu", npu := MagicMock())
    monkeypatch.setattr("hp_profiler.npu.torch_npu", npu)
    monkeypatch.setattr(torch, "get_device_module", lambda _: npu.npu)
    keys = {"profiler.enable": True, "profiler.level": 2, "profiler.data_simplification": False}
    keys |= {"profiler.analysis": {"enable": False, "async_mode": True}, "memory.enable": True}
    settings = validate(nested(config | keys | {"memory.stacks": "all"}))
    with Profiling(
        settings, tmp_path, SimpleNamespace(rank=0, device=SimpleNamespace(type="npu"))
    ).around_step(SimpleNamespace(number=1)):
        pass
    profiler = npu.profiler
    profiler._ExperimentalConfig.assert_called_once_with(
        profiler_level=profiler.ProfilerLevel.Level2, data_simplification=False
    )
    told = profiler.tensorboard_trace_handler.call_args.kwargs
    assert (told["analyse_flag"], told["async_mode"]) == (False, True)
    npu.npu.memory._record_memory_history.assert_called_once_with(enabled="all", stacks="all")


def test_the_memory_window_has_its_steps_and_its_place(run, tmp_path, capsys):
    keys = {"memory.enable": True, "memory.start_step": 2, "memory.end_step": 3, "training.train_iters": 4}
    run(keys | {"memory.mem_info": True, "memory.save_path": tmp_path / "memory"})
    assert re.findall(r"step (\d)/4.*\nrank 0, memory in GB", capsys.readouterr().out) == ["2", "3"]
    assert peaks(tmp_path)["optimizer"] == 2 * peaks(tmp_path)["gradients"] > 0


def test_a_key_that_this_run_has_no_use_for_is_named(run, capsys):
    run(ONE_STEP)
    assert "nothing" not in capsys.readouterr().err
    idle = {"wandb.project": "p", "profiler.memory": True, "lr_scheduler.decay_ratio": 0.5, "lora.alpha": 2}
    idle |= {"monitor.invert": True, "memory.mem_info": True, "accelerator.loss_parallel": False}
    run(ONE_STEP | idle)
    assert sorted(re.findall(r"note: (\S+) does nothing", capsys.readouterr().err)) == sorted(idle)


def test_build_mode_leaves_out_the_checks_of_a_step(run):
    report = json.loads(
        (run(ONE_STEP | {"model_integration.mode": "build"}) / "model_integration.json").read_text()
    )
    assert report["ok"] and len(report["checks"]) == 3


def test_offloading_and_the_runtime_check_reach_fsdp(run, monkeypatch):
    from hp_parallel.data_parallel import fsdp

    monkeypatch.setattr(fsdp, "CPUOffloadPolicy", policy := MagicMock(wraps=fsdp.CPUOffloadPolicy))
    monkeypatch.setattr(fsdp.FSDPRuntimeCheck, "before_micro_batch", lambda *_, **__: None)
    keys = ONE_STEP | {"fsdp_config.cpu_offload": True}
    run(keys)
    policy.assert_called_once()
    with pytest.raises(RuntimeError, match="were reduced 1 times, not 0"):
        run(keys | {"debug.check_fsdp_runtime": True})
    assert not dist.is_initialized()


@slow
def test_the_shard_sizes_set_what_a_rank_holds(run, models):
    def held(keys, ep=1):
        watched = {"memory.enable": True, "memory.dump_ranks": [1], "model.name_or_path": models("mixtral")}
        out = run(
            ONE_STEP | watched | sizes(ep=ep) | {f"fsdp_config.{key}": size for key, size in keys.items()}, 2
        )
        assert [file.name for file in (out / "memory").iterdir()] == ["rank_1.json"]
        return peaks(out, 1)["optimizer"] // 8

    named = dict(oracle.load(models("mixtral")).named_parameters())
    whole, experts = (sum(p.numel() for name, p in named.items() if part in name) for part in ("", "experts"))
    assert held({"dp_shard_size": 1}) == whole
    assert held({"dp_shard_size": 1, "edp_shard_size": 2}) == whole - experts // 2
    assert held({"dp_shard_size": 1}, ep=2) == whole - experts // 2
    assert held({}) == pytest.approx(whole / 2, rel=0.01)


def shapes_at_work(config):
    """Whether the first layer is sharded while the second runs, and what a rank's modules see."""
    seen, layers = {}, []

    def note(module, given, _):
        kind = type(module).__name__.removeprefix("FSDP")
        if kind == "LlamaDecoderLayer" and module.mlp.intermediate_size == 48:
            layers.append(module)
            seen["tokens between layers"] = given[0].shape[1]
            seen["rows of q_proj"] = len(module.self_attn.q_proj.weight)
            seen["released"] = isinstance(layers[0].mlp.up_proj.weight, DTensor)
        elif kind == "LlamaForCausalLM":
            seen["rows of the head"] = len(module.lm_head.weight)

    modules.register_module_forward_hook(note)
    train(config | ONE_STEP | {"training.micro_batch_tokens": 2000})
    return seen


@slow
def test_the_layout_keys_change_what_a_rank_computes_on(config, tmp_path):
    def seen(name, keys):
        return run_ranks(2, shapes_at_work, config | keys | {"output_dir": tmp_path / name})[0]

    usual = seen("usual", sizes(tp=2))
    keys = {"sequence_parallel": True, "loss_parallel": False, "plan_overrides": {"self_attn": "replicate"}}
    other = seen("other", sizes(tp=2) | {f"accelerator.{key}": value for key, value in keys.items()})
    half = (usual["tokens between layers"] + 1) // 2
    assert (usual["rows of q_proj"], usual["rows of the head"]) == (16, 130)
    assert (other["rows of q_proj"], other["rows of the head"], other["tokens between layers"]) == (
        32,
        259,
        half,
    )
    assert seen("cp", sizes(cp=2))["tokens between layers"] == half
    for reshard in (False, True):
        assert seen(str(reshard), {"fsdp_config.reshard_after_forward": reshard})["released"] == reshard


def schedules_made(config):
    from torch.distributed.pipelining.schedules import _PipelineSchedule

    made, real = set(), _PipelineSchedule.__init__
    _PipelineSchedule.__init__ = lambda self, *a, **k: made.add(type(self).__name__) or real(self, *a, **k)
    train(config)
    return made


@slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [("1f1b", "1F1B"), ("interleaved", "Interleaved1F1B"), ("zero_bubble", "InterleavedZeroBubble")],
)
def test_pp_schedule_chooses_torchs_schedule(name, kind, config, models):
    config |= ONE_STEP | sizes(pp=2) | {"model.name_or_path": models(num_hidden_layers=4)}
    assert (
        run_ranks(2, schedules_made, config | {"accelerator.pp_schedule": name}) == [{f"Schedule{kind}"}] * 2
    )


@slow
def test_the_graph_keys_choose_the_passes_and_the_collectives(run, tmp_path):
    def dumped(name, **keys):
        keys |= {"inductor_mode": "off", "dump_path": tmp_path / name}
        run(ONE_STEP | {f"graph.{key}": value for key, value in keys.items()}, 2, hp_graph_train.APP)
        files = sorted((tmp_path / name).glob("graph_1/*.txt"))
        counts = re.findall(
            r"^# (all_gather|reduce_scatter|all_reduce)\w*: (\d+)", files[-1].read_text(), re.M
        )
        passes = [file.stem[2:] for file in files if "own_matmul" not in file.stem]  # Only some CPUs get it.
        return passes, {op: int(count) for op, count in counts}

    passes, counts = dumped("all", ac_mode="full", fsdp_reshard_after_forward=True, fsdp_degree=2)
    assert passes == ["captured", "recompute", "data_parallel", "bucketing", "overlap"]
    # The root and two blocks, which are gathered again for the backward.
    assert counts == {"all_gather": 5, "reduce_scatter": 3}
    passes, counts = dumped(
        "none", fsdp_bucketing=False, enable_overlap=False, fsdp_reshard_after_forward=False
    )
    assert (passes, counts) == (["captured", "data_parallel"], {"all_gather": 20, "reduce_scatter": 20})
    for key, value in {"dp_mode": "ddp", "fsdp_enabled": False, "fsdp_degree": 1}.items():
        assert dumped(key, **{key: value})[1] == {"all_reduce": 3}
