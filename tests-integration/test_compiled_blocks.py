"""What CUDA does by default, asked for on a CPU."""

import warnings
from dataclasses import replace

import pytest
import torch
from torch._dynamo.utils import counters

from hp_parallel import compiled
from hp_parallel.data_parallel import fsdp
from hp_testkit import oracle
from hp_testkit.ranks import run_ranks
from hp_text_sft import APP
from hp_trainer.trainer.engine import default_engine
from quantized import dequantized
from runs import assert_lora_matches_plain_peft, assert_matches_plain_loop, sizes, train

slow = pytest.mark.slow


def compiling_engine(stage, plan, mesh, parallel, config):
    return default_engine(stage, plan, mesh, replace(parallel, compile_blocks=True), config)


def train_compiled(config, backend):
    """The number of graphs, and the warnings about them."""
    torch._dynamo.reset()
    before = counters["stats"]["unique_graphs"]
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(compiled, "_BACKEND", backend)
        patch.setattr(fsdp, "_PREFETCHING", ("cpu",))
        patch.setattr("hp_trainer.trainer.setup.check_parity", lambda *_: None)  # it would add its own graphs
        train(config, app=replace(APP, engine=compiling_engine))
    said = [str(warning.message) for warning in caught if "compiled blocks" in str(warning.message)]
    # One graph is the tiny function that tries the compiler.
    return counters["stats"]["unique_graphs"] - before - 1, said


@pytest.mark.parametrize(
    ("backend", "recomputation"),
    [
        ("eager", "none"),
        pytest.param("inductor", "selective", marks=slow),
        pytest.param("aot_eager", "full", marks=slow),
    ],
)
def test_one_graph_serves_every_layer_length_and_number_of_documents(backend, recomputation, config, chats):
    assert train_compiled(config | {"model.activation_checkpointing": recomputation}, backend) == (1, [])
    assert_matches_plain_loop(config, chats)


@slow
@pytest.mark.parametrize(
    ("family", "keys", "graphs"),
    [
        (
            "gemma3_text",
            {"fsdp_config.reshard_after_forward": True, "model.activation_checkpointing": "full"},
            2,
        ),
        ("qwen2", sizes(tp=2), 1),
        ("llama", sizes(cp=2), 1),
        ("llama", sizes(pp=2), 1),
        ("deepseek_v3", sizes(ep=2) | {"fsdp_config.reshard_after_forward": True}, 1),
    ],
    ids=str,
)
def test_compiled_blocks_and_prefetch_in_a_layout(family, keys, graphs, models, config, chats):
    config |= keys | {"model.name_or_path": models(family), "debug.check_fsdp_runtime": True}
    assert run_ranks(2, train_compiled, config, "aot_eager") == [(graphs, [])] * 2
    assert_matches_plain_loop(config, chats)


@slow
def test_lora_has_one_graph_for_training_and_one_for_evaluation(models, config, chats, tmp_path):
    config["model.name_or_path"] = models(num_hidden_layers=4)
    held_out = oracle.write_chats(tmp_path / "eval.jsonl", oracle.make_chats(3, seed=1))
    config |= {"lora.rank": 4, "optimizer.lr": 0.1, "data.eval_source": held_out}
    assert train_compiled(config, "aot_eager") == (2, [])
    assert_lora_matches_plain_peft(config, chats)


@slow
def test_dropout_passes_the_check(config):
    assert train_compiled(config | {"lora.rank": 4, "lora.dropout": 0.3}, "aot_eager")[1] == []


@slow
def test_fp8_blocks_pass_the_check_in_one_graph(config):
    pytest.importorskip("torchao")
    config |= {"training.low_precision": "fp8", "training.precision": "bf16"}
    assert train_compiled(config, "inductor") == (1, [])


def no_compiler(graph, inputs):
    raise RuntimeError("no compiler")


def miscompiling(graph, inputs):
    return lambda *given: [1.01 * result for result in graph(*given)]


@slow
@pytest.mark.parametrize(
    ("backend", "why"), [(no_compiler, "slower: no compiler"), (miscompiling, "other results")]
)
def test_blocks_that_fail_their_check_run_uncompiled(backend, why, config, chats):
    _, (said,) = train_compiled(config, backend)
    assert why in said
    assert_matches_plain_loop(config, chats)


@slow
def test_compiled_blocks_take_quantized_weights(config, tmp_path):
    config |= {"lora.rank": 4, "model.quantization": "nf4"}
    # The first layer's input needs no gradient.
    assert train_compiled(config, "aot_eager") == (1, [])
    train(config | {"output_dir": tmp_path / "eager"})
    found, expected = (oracle.read_run(run) for run in (config["output_dir"], tmp_path / "eager"))
    oracle.assert_same_training(found, expected, oracle.weights_of(dequantized(config["model.name_or_path"])))
