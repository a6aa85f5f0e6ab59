import math
import subprocess
import sys

import pytest
import torch
import transformers.integrations.moe  # noqa: F401  (registers its operators)

from hp_graph_train import APP
from hp_kernels.cpu import matmul
from hp_testkit import oracle
from hp_testkit.ranks import run_ranks
from hp_testkit.tiny import FAMILIES, save_tiny
from hp_trainer import InputError
from runs import arguments, assert_lora_matches_plain_peft, assert_matches_plain_loop, command, sizes, train

LAYOUTS = {
    "one": (1, {}),
    "ddp": (2, {"graph.dp_mode": "ddp"}),
    "fsdp3": (3, {"graph.fsdp_reshard_after_forward": True, "graph.ac_mode": "full"}),
    "hsdp": (4, {"graph.dp_mode": "hsdp", "graph.fsdp_degree": 2, "graph.fsdp_bucketing": False}),
    "tp+fsdp": (4, sizes(tp=2) | {"graph.ac_mode": "selective"}),
    "sp": (2, sizes(tp=2) | {"accelerator.sequence_parallel": True}),
}
DEFAULT = {"llama-one", "mixtral-one", "qwen3-sp"}
needs_traceable_experts = pytest.mark.skipif(
    not hasattr(torch.ops.transformers, "grouped_mm_fallback_backward"),
    reason="this transformers loops over fp32 experts in Python, so graph mode refuses them",
)


@pytest.fixture
def config(config):
    return config | {"graph.inductor_mode": "off"}


def cases():
    pairs = [
        (family, layout) for family in ("llama", "qwen3", "gemma2") for layout in LAYOUTS if layout != "one"
    ]
    for pair in pairs + [(family, "one") for family in FAMILIES if family != "bloom"]:
        marks = [] if "-".join(pair) in DEFAULT else [pytest.mark.slow]
        yield pytest.param(*pair, marks=marks + [needs_traceable_experts] * (pair[0] == "mixtral"))


@pytest.mark.parametrize(("family", "layout"), list(cases()))
def test_a_layout_matches_the_plain_loop(family, layout, models, config, chats, capfd):
    ranks, keys = LAYOUTS[layout]
    config |= keys | {"model.name_or_path": models(family), "model_integration.mode": "runtime"}
    train(config, ranks, APP)
    assert_matches_plain_loop(config, chats)
    assert "again" not in capfd.readouterr().err


@pytest.mark.slow
def test_inductor_under_fsdp_matches_the_plain_loop(config, chats, capfd):
    train(config | {"graph.inductor_mode": "max-autotune"}, 2, APP)
    assert "graph: compiling part 1" in capfd.readouterr().err
    assert_matches_plain_loop(config, chats)


def traces(config):
    """Run the command in a new process, and return whether it traced."""
    words = [sys.executable, "-m", "hp_graph_train", "train", *map(str, arguments(config))]
    done = subprocess.run(words, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return "graph: capturing" in done.stderr


@pytest.mark.slow
def test_a_stored_graph_serves_another_rate_and_no_other_loss(config, chats, tmp_path, monkeypatch):
    monkeypatch.setenv("HP_CACHE", str(tmp_path / "cache"))
    config |= {"graph.inductor_mode": "default"}
    assert traces(config)
    warm = config | {"output_dir": tmp_path / "warm", "optimizer.lr": 0.01}
    other = config | {"output_dir": tmp_path / "other", "loss.z_loss": 0.1}
    damaged = config | {"output_dir": tmp_path / "damaged"}
    assert (traces(warm), traces(other)) == (False, True)
    assert_matches_plain_loop(warm, chats)
    assert oracle.read_run(other["output_dir"]).losses[0] > oracle.read_run(warm["output_dir"]).losses[0]
    for file in (tmp_path / "cache" / "graphs").iterdir():
        file.write_bytes(file.read_bytes()[:1000])
    assert traces(damaged)
    assert_matches_plain_loop(damaged, chats)


@pytest.mark.parametrize(
    "keys",
    [
        {"training.precision": "bf16"},
        pytest.param({"training.precision": "bf16", "lora.rank": 4}, marks=pytest.mark.slow),
        pytest.param({"model.activation_checkpointing": "full"}, marks=pytest.mark.slow),
        pytest.param({"model.quantization": "nf4", "lora.rank": 4}, marks=pytest.mark.slow),
        pytest.param({"model.freeze": [r"layers\.0\.mlp", "embed_tokens"]}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_one_rank_adds_up_micro_batches_as_eager_mode_does(keys, models, config, tmp_path):
    """Both modes run the same kernels there, so even bf16 rounds alike."""
    config |= keys | {"model.name_or_path": models(hidden_size=64, intermediate_size=128)}
    config |= {"graph.inductor_mode": "default", "data.eval_fraction": 0.3}
    train(config, app=APP)
    train(config | {"output_dir": tmp_path / "eager"})
    found, expected = map(oracle.read_run, (config["output_dir"], tmp_path / "eager"))
    torch.testing.assert_close(found.losses, expected.losses, rtol=1e-5, atol=0)
    torch.testing.assert_close(found.weights, expected.weights)


@pytest.mark.slow
def test_twenty_shapes_of_batch_use_one_capture(config, tmp_path, monkeypatch):
    from hp_graph_train.engine import GraphEngine

    shapes, run = set(), GraphEngine._micro_batch

    def watched(self, batch, *others):
        shapes.add((len(batch.input_ids), batch.documents))
        run(self, batch, *others)

    monkeypatch.setattr(GraphEngine, "_micro_batch", watched)
    chats = [
        *oracle.make_chats(90),
        [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}],
    ]
    config |= {
        "data.source": oracle.write_chats(tmp_path / "many.jsonl", chats),
        "training.micro_batch_tokens": 300,
    }
    train(config | {"graph.dump_path": tmp_path / "graphs"}, app=APP)
    assert len({length for length, _ in shapes}) >= 20 and {count for _, count in shapes} >= {1, 2, 3, 4}
    assert [folder.name for folder in (tmp_path / "graphs").iterdir()] == ["graph_1"]


@pytest.mark.slow
def test_checkpoints_move_between_graph_mode_and_eager_mode(config, chats):
    train(config | {"training.stop_at_step": 1}, 2, APP)
    train({key: value for key, value in config.items() if "graph" not in key} | {"training.stop_at_step": 2})
    train(config, 1, APP)
    assert_matches_plain_loop(config, chats)


@pytest.mark.slow
def test_lora_matches_plain_peft(config, chats):
    config |= {"lora.rank": 4, "optimizer.lr": 0.1}
    train(config, 2, APP)
    assert_lora_matches_plain_peft(config, chats, APP)


@pytest.mark.slow
def test_bf16_and_evaluation_follow_eager_mode(config, tmp_path):
    config |= {"training.precision": "bf16", "data.eval_fraction": 0.3, "model.freeze": [r"layers\.0\.mlp"]}
    train(config, 2, APP)
    train(config | {"output_dir": tmp_path / "eager", "graph.inductor_mode": "default"})
    for found, expected in zip(
        *map(oracle.read_metrics, (config["output_dir"], tmp_path / "eager")), strict=True
    ):
        for key in {"eval/loss", "training/total_loss", "training/grad_norm"} & set(expected):
            assert math.isclose(found[key], expected[key], rel_tol=0.02), key


@pytest.mark.slow
def test_dropout_is_that_of_eager_mode(models, config, tmp_path):
    config["model.name_or_path"] = models("gpt2", resid_pdrop=0.3, attn_pdrop=0.3)
    train(config, app=APP)
    train(config | {"output_dir": tmp_path / "eager", "graph.inductor_mode": "default"})
    found, expected = map(oracle.read_run, (config["output_dir"], tmp_path / "eager"))
    torch.testing.assert_close(found.losses, expected.losses, rtol=0, atol=1e-5)


def verify(words):
    return command("verify", *words, app=APP)


@pytest.mark.slow
@needs_traceable_experts
def test_verify_covers_experts_and_every_loss_term(models, config):
    config |= {"model.name_or_path": models("qwen3_moe"), "model.mtp_depth": 1}
    assert run_ranks(2, verify, arguments(config | {"loss.moe_balance_weight": 0.5, "loss.z_loss": 0.1})) == [
        0,
        0,
    ]


@pytest.mark.parametrize(
    ("family", "ranks", "keys", "said"),
    [
        ("llama", 2, sizes(cp=2), "does not go with graph mode"),
        ("lfm2", 1, {}, "does not go with graph mode"),
        ("llama", 1, {"graph.dp_mode": "ddp", "graph.fsdp_degree": 2}, "contradict each other"),
        ("llama", 1, {"graph.dp_mode": "hsdp"}, "Set graph.fsdp_degree"),
    ],
    ids=str,
)
def test_what_graph_mode_lacks_is_refused(family, ranks, keys, said, models, config):
    with pytest.raises(InputError, match=said):
        train(config | keys | {"model.name_or_path": models(family)}, ranks, APP)
    assert not config["output_dir"].exists()


def test_eager_mode_does_not_pass_over_graph_keys(config, capsys):
    assert command("train", *arguments(config)) == 2
    assert "one of hp-graph-train's" in capsys.readouterr().err


def test_wide_layers_take_the_own_matmul_in_both_modes(config, chats, tmp_path, monkeypatch):
    if not matmul.CHECK.passes():
        pytest.skip("this CPU keeps torch's matmul")
    calls, own = [], matmul._cpp_addmm
    monkeypatch.setattr(matmul, "_cpp_addmm", lambda start, a, b: calls.append(b.shape) or own(start, a, b))
    config |= {"model.name_or_path": save_tiny(tmp_path / "wide", hidden_size=144, intermediate_size=192)}
    config |= {"optimizer.lr": 0.002}  # at the usual rate, so wide a model amplifies any rounding
    for app, keys in ((APP, config), (None, {k: v for k, v in config.items() if "graph" not in k})):
        calls.clear()
        train(keys := keys | {"output_dir": tmp_path / f"run {bool(app)}"}, app=app)
        assert {(144, 192), (192, 144)} <= set(calls)
        assert_matches_plain_loop(keys, chats)
