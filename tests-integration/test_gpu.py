"""The equality tests on a GPU (`nox -s gpu`). The slow run takes the same code through a CPU."""

import subprocess
import sys
import warnings

import pytest
import torch

from hp_kernels import attend, document_ranges
from hp_testkit import oracle
from hp_testkit.tiny import FAMILIES
from hp_trainer.trainer.replay import ReplayingEngine
from runs import arguments, assert_lora_matches_plain_peft, assert_matches_plain_loop, sizes, steps_of, train
from test_muon import MUON, assert_matches_plain_muon

# A path that turns itself off would pass everything else.
pytestmark = pytest.mark.filterwarnings(
    "error:.*(attention is|head is|blocks are|matmuls are|sums are|FP8 is) off"
)
GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
# Large enough for the fused head.
WIDE = {"vocab_size": 4099, "hidden_size": 64, "intermediate_size": 96}
BF16 = {"training.precision": "bf16", "optimizer.lr": 1e-4}


@pytest.fixture(params=[pytest.param("cuda", marks=GPU), pytest.param("cpu", marks=pytest.mark.slow)])
def device(request):
    torch._dynamo.reset()
    return request.param


@pytest.fixture
def config(config, device):
    return config | {"training.device": device}


def on_two_ranks(config):
    if config["training.device"] == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    words = [sys.executable, "-m", "hp_text_sft", "train", "--nproc=2", *arguments(config)]
    done = subprocess.run(words, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert "which is slower" not in done.stderr


def assert_matches_plain_fp64(config, chats):
    """With thousands of words, the plain loop in fp32 is itself off by the tolerance."""
    documents = [one._replace(weights=one.weights.double()) for one in oracle.as_documents(chats)]
    assert_matches_plain_loop(config, documents, oracle.load(config["model.name_or_path"]).double())


def assert_near_plain_fp32(config, chats, loss=5e-3, update=0.1):
    model = oracle.load(config["model.name_or_path"])
    start = oracle.weights_of(model)
    expected = oracle.train_plainly(model, steps_of(chats), lr=config["optimizer.lr"], eps=0.01)
    found = oracle.read_run(config["output_dir"])
    assert found.losses == pytest.approx(expected.losses, rel=loss)
    for name, weight in expected.weights.items():
        assert (found.weights[name] - weight).norm() < update * (weight - start[name]).norm(), name


@pytest.mark.parametrize("family", FAMILIES)
def test_fp32_matches_the_plain_loop(family, models, config, chats):
    config["model.name_or_path"] = models(family)
    train(config)
    assert_matches_plain_loop(config, chats)


def test_a_large_head_matches_across_a_resume(models, config, chats):
    config["model.name_or_path"] = models(**WIDE)
    train(config | {"training.stop_at_step": 1})
    train(config)
    assert_matches_plain_fp64(config, chats)


def test_lora_matches_plain_peft(config, chats):
    train(config := config | {"lora.rank": 4, "optimizer.lr": 0.1})
    assert_lora_matches_plain_peft(config, chats)


def test_muon_matches_the_plain_one(config, chats):
    train(config := config | MUON)
    assert_matches_plain_muon(config, chats)


@pytest.mark.parametrize(
    ("family", "recomputation"), [("llama", "none"), ("mistral", "selective"), ("llama", "full")]
)
def test_bf16_follows_fp32(family, recomputation, models, config, chats):
    config |= BF16 | {"model.name_or_path": models(family, **WIDE)}
    train(config | {"model.activation_checkpointing": recomputation})
    assert_near_plain_fp32(config, chats)


def test_fp8_follows_fp32(device, models, config, chats):
    pytest.importorskip("torchao")
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    config |= BF16 | {"model.name_or_path": models(**WIDE), "training.low_precision": "fp8"}
    train(config)
    assert_near_plain_fp32(config, chats, loss=0.02, update=0.5)


@pytest.mark.parametrize("axis", ["dp", "tp", "cp", "pp", "ep"])
def test_a_layout_matches_the_plain_loop(axis, models, config, chats):
    config["model.name_or_path"] = (
        models("mixtral") if axis == "ep" else models(**WIDE | {"vocab_size": 8201})
    )
    on_two_ranks(config | ({} if axis == "dp" else sizes(**{axis: 2})))
    (assert_matches_plain_loop if axis == "ep" else assert_matches_plain_fp64)(config, chats)


@pytest.mark.parametrize("keys", [{"fsdp_config.reshard_after_forward": True}, sizes(cp=2)], ids=["dp", "cp"])
def test_bf16_follows_fp32_on_two_ranks(keys, models, config, chats):
    config |= BF16 | {"model.name_or_path": models(**WIDE)}
    on_two_ranks(config | keys)
    assert_near_plain_fp32(config, chats)


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("value_width", [64, 32])
def test_nested_ranges_in_bf16_match_fp32_on_the_host(device, window, value_width):
    earlier = torch.tensor([[200, 700, 0, 200, 0, 200, 0], [450, 700, 200, 450, 0, 450, 200]])
    own = document_ranges(torch.tensor([0, 200, 450, 700, 701, 900]))
    own[1:3, 5:] = own[1:3, :1]
    tensors = [
        torch.randn(900, *shape).bfloat16()
        for shape in ((8, 64), (2, 64), (2, value_width), (8, value_width))
    ]

    def results(*where):
        *inputs, slope = (tensor.to(*where).requires_grad_() for tensor in tensors)
        out = attend(*inputs, torch.cat([own, earlier]), window=window)
        return [tensor.float().cpu() for tensor in (out, *torch.autograd.grad(out, inputs, slope))]

    torch.testing.assert_close(results(device), results(torch.float32), atol=4e-2, rtol=4e-2)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=GPU)])
def test_the_host_does_not_wait_for_the_gpu_in_forward_and_backward(models, config, monkeypatch):
    real, waits = ReplayingEngine.forward_backward, []

    def watched(*given):
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", ".*synchronizing")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                reported = real(*given)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits.append(
            [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]
        )
        return reported

    monkeypatch.setattr(ReplayingEngine, "forward_backward", watched)
    train(config | BF16 | {"model.name_or_path": models(**WIDE)})
    # The first step holds the checks.
    assert waits[1:] == [[], []]
