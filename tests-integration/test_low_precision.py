import random

import pytest
import torch

import hp_graph_train
from hp_mesh import choose_device
from hp_testkit import oracle
from hp_trainer import InputError
from runs import sizes, train

FP8 = {"training.low_precision": "fp8", "training.precision": "bf16"}
slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error:FP8 is off")


def losses(config, name, ranks=1, app=None, key="training/total_loss"):
    train(config | {"output_dir": (run := config["output_dir"].with_name(name))}, ranks, app)
    return torch.tensor([line[key] for line in oracle.read_metrics(run) if key in line])


@pytest.fixture
def config(config):
    pytest.importorskip("torchao")
    return config


@pytest.mark.parametrize(
    "keys",
    [{}, pytest.param({"lora.rank": 16, "model.activation_checkpointing": "selective"}, marks=slow)],
    ids=str,
)
def test_fp8_rounds_more_than_bf16_and_stays_near_it(keys, config):
    config |= keys | FP8
    fp8, bf16 = losses(config, "fp8"), losses(config | {"training.low_precision": "off"}, "bf16")
    assert 0 < (fp8 / bf16 - 1).abs().max() < 0.01


@slow
@pytest.mark.parametrize(
    ("ranks", "keys", "app"),
    [
        (1, {"data.packing": False}, None),
        (2, {}, None),
        (2, sizes(cp=2), None),
        (2, sizes(pp=2), None),
        (1, {"graph.inductor_mode": "off"}, hp_graph_train.APP),
    ],
    ids=["unpacked", "fsdp", "cp", "pp", "graph"],
)
def test_fp8s_rounding_depends_on_neither_packing_nor_layout(ranks, keys, app, config):
    """In fp32 around it, so that FP8's is the only coarse rounding."""
    config |= {"training.precision": "auto", "training.low_precision": "fp8", "training.train_iters": 1}
    if choose_device("cpu").fast_bf16:
        pytest.skip("auto is bf16 here")
    start = oracle.weights_of(oracle.load(config["model.name_or_path"]))
    for name, changes in {"one": {}, "exact": {"training.low_precision": "off"}}.items():
        losses(config | changes, name)
    losses(config | keys, "laid", ranks, app)
    one, exact, laid = (
        oracle.read_run(config["output_dir"].with_name(n)).weights for n in ("one", "exact", "laid")
    )
    for name in start:
        assert (laid[name] - one[name]).norm() < 0.2 * (exact[name] - one[name]).norm(), name


@slow
def test_100_steps_in_bf16_end_near_fp32_and_fp8_follows_bf16(models, config, tmp_path):
    rng, words = random.Random(0), ["red", "green", "blue", "north", "south", "stone", "river", "cloud"]
    chats = [
        [{"role": "user", "content": word}, {"role": "assistant", "content": f"{word} {rng.choice(words)}"}]
        for word in rng.choices(words, k=1000)
    ]
    config |= {
        "model.name_or_path": models(hidden_size=64, intermediate_size=128),
        "model.from_scratch": True,
        "data.source": oracle.write_chats(tmp_path / "words.jsonl", chats[:800]),
        "data.eval_source": oracle.write_chats(tmp_path / "eval.jsonl", chats[800:]),
        "training.global_batch_size": 8,
        "training.micro_batch_tokens": 512,
        "training.eval_steps": 25,
        "optimizer.lr": 1e-3,
        "optimizer.eps": 1e-8,
        "lr_scheduler.name": "cosine",
    }
    kinds = {"fp32": {}, "bf16": {"training.precision": "bf16"}, "fp8": FP8}
    fp32, bf16, fp8 = (losses(config | keys, name, key="eval/loss") for name, keys in kinds.items())
    print(f"evaluation losses: fp32 {fp32}, bf16 {bf16}, fp8 {fp8}")
    assert len(fp32) == 5
    assert fp32[-1] < 0.5 * fp32[0]
    assert 0 < abs(bf16[-1] / fp32[-1] - 1) < 0.01
    assert 0 < (fp8 / bf16 - 1).abs().max() < 0.01


def test_a_device_without_fp8_trains_without_it_and_says_so(config, monkeypatch):
    def unsupported(*_, **__):
        raise RuntimeError("needs compute capability 8.9")

    monkeypatch.setattr("torchao.float8.convert_to_float8_training", unsupported)
    config |= FP8 | {"training.train_iters": 1}
    with pytest.warns(UserWarning, match=r"FP8 is off on cpu.*8\.9"):
        found = losses(config, "fp8")
    assert found == losses(config | {"training.low_precision": "off"}, "bf16")


@pytest.mark.parametrize(
    ("family", "ranks", "keys", "message"),
    [
        ("llama", 1, {"training.precision": "fp32"}, "precision=fp32"),
        ("gpt2", 1, {}, "no layer could use it"),
        pytest.param("llama", 2, sizes(tp=2), "depend on the layout", marks=slow),
    ],
)
def test_what_fp8_does_not_go_with_is_refused(family, ranks, keys, message, models, config):
    with pytest.raises(InputError, match=message):
        train(config | FP8 | keys | {"model.name_or_path": models(family)}, ranks)
