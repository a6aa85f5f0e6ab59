import pytest
import torch

from hp_testkit import oracle
from hp_testkit.tiny import FAMILIES
from runs import assert_matches_plain_loop, steps_of, train

LAYOUTS = {"fsdp2": (2, {}), "fsdp3": (3, {}), "hsdp2x2": (4, {"fsdp_config.dp_shard_size": 2})}
DEFAULT = {
    "fsdp2": ("llama", "qwen3"),
    "fsdp3": ("gemma2", "gpt2", "mixtral"),
    "hsdp2x2": ("llama", "mixtral"),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_one_process_matches_the_plain_loop(family, models, config, chats):
    config["model.name_or_path"] = models(family)
    train(config)
    assert_matches_plain_loop(config, chats)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        pytest.param(family, layout, marks=() if family in DEFAULT[layout] else pytest.mark.slow)
        for family in FAMILIES
        for layout in LAYOUTS
    ],
)
def test_data_parallel_layouts_match_the_plain_loop(family, layout, models, config, chats):
    ranks, keys = LAYOUTS[layout]
    config |= keys | {"model.name_or_path": models(family)}
    train(config, ranks)
    assert_matches_plain_loop(config, chats)


@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (2, {"fsdp_config.dp_shard_size": 1}),
        (2, {"fsdp_config.reshard_after_forward": True, "model.activation_checkpointing": "full"}),
        (2, {"fsdp_config.cpu_offload": True, "model.activation_checkpointing": "selective"}),
        (1, {"fsdp_config.cpu_offload": True}),
        (1, {"model.activation_checkpointing": "full", "data.packing": False}),
        (1, {"model.activation_checkpointing": "selective", "training.init_device": "cpu"}),
        (1, {"training.micro_batch_tokens": "auto", "training.micro_batch_size": 2, "training.gc_steps": 1}),
        (1, {"training.enable_full_determinism": True, "training.empty_cache_before_backward": True}),
    ],
    ids=str,
)
def test_memory_and_layout_keys_leave_the_result_alone(ranks, keys, config, chats):
    train(config | keys, ranks)
    assert_matches_plain_loop(config, chats)


@pytest.mark.parametrize("ranks", [1, 2])
def test_frozen_weights_groups_and_decay_follow_torch(ranks, config, chats):
    config |= {
        "model.freeze": [r"layers\.0\.", "embed_tokens"],
        "optimizer.weight_decay": 0.1,
        "optimizer.betas": [0.8, 0.9],
        "optimizer.groups": [{"match": "norm", "lr": 0.05, "weight_decay": 0}],
        "training.max_grad_norm": 0,
    }
    train(config, ranks)
    model = oracle.load(config["model.name_or_path"])
    for part in (model.model.layers[0], model.model.embed_tokens):
        part.requires_grad_(False)
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    groups = [
        {"params": [p for name, p in trainable.items() if "norm" in name], "lr": 0.05, "weight_decay": 0},
        {"params": [p for name, p in trainable.items() if "norm" not in name]},
    ]
    assert_matches_plain_loop(
        config, chats, model, groups=groups, weight_decay=0.1, betas=(0.8, 0.9), max_grad_norm=torch.inf
    )


def test_rank_average_is_the_mean_of_each_slices_mean(config, chats):
    def mean_of_means(model, documents):
        slices = [part for part in (documents[:3], documents[3:]) if part]
        return sum(oracle.mean_loss(model, part) for part in slices) / len(slices)

    train(config | {"training.loss_aggregation": "rank_average"}, 2)
    assert_matches_plain_loop(config, chats, loss=mean_of_means)


@pytest.mark.parametrize("ranks", [1, 3])
def test_evaluation_is_the_plain_loss_before_and_after(ranks, config, tmp_path):
    held_out = oracle.make_chats(7, seed=1)
    train(config | {"data.eval_source": oracle.write_chats(tmp_path / "eval.jsonl", held_out)}, ranks)
    found = {m["step"]: m["eval/loss"] for m in oracle.read_metrics(config["output_dir"]) if "eval/loss" in m}
    folders = {0: config["model.name_or_path"], 3: config["output_dir"] / "model"}
    documents = oracle.as_documents(held_out)
    expected = {step: oracle.mean_loss(oracle.load(at), documents).item() for step, at in folders.items()}
    assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_from_scratch_starts_from_the_same_weights_on_any_layout(family, models, config, tmp_path):
    config |= {"model.name_or_path": models(family), "model.from_scratch": True}
    train(config | {"output_dir": tmp_path / "start", "optimizer.lr": 0})
    train(config | {"output_dir": tmp_path / "one"})
    train(config, 2)
    start = oracle.read_run(tmp_path / "start").weights
    oracle.assert_same_training(
        oracle.read_run(config["output_dir"]), oracle.read_run(tmp_path / "one"), start
    )
    embedding = next(iter(start.values()))
    assert embedding.std() == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize("ranks", [1, 2])
def test_bf16_follows_fp32_with_updates_too_small_for_bf16(ranks, config, chats):
    config |= {"training.precision": "bf16", "optimizer.lr": 1e-4}
    train(config, ranks)
    model = oracle.load(config["model.name_or_path"])
    start = oracle.weights_of(model)
    expected = oracle.train_plainly(model, steps_of(chats), lr=1e-4, eps=0.01)
    found = oracle.read_run(config["output_dir"])
    assert found.losses == pytest.approx(expected.losses, rel=5e-3)
    assert found.losses != pytest.approx(expected.losses, rel=1e-6)
    for name, weight in expected.weights.items():
        assert (found.weights[name] - weight).norm() < 0.1 * (weight - start[name]).norm(), name
