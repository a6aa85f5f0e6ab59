import io
import json
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import replace

import pytest
import torch

from hp_parallel.data_parallel import parameters as weights
from hp_parallel.data_parallel.placement import ParameterPlacement
from hp_parallel.expert_parallel import dispatch
from hp_parallel.tensor_parallel import layers
from hp_testkit import oracle
from hp_testkit.ranks import run_ranks
from hp_testkit.tiny import save_tiny, tiny_model
from hp_trainer import InputError, TrainingError
from runs import arguments, command, train

TP, EP = {"accelerator.tp_size": 2}, {"accelerator.ep_size": 2}


# Each fault is planted inside a rank's own process.
def no_fault():
    pass


def missing_gradient_sum():
    real = weights.all_reduce_gradients
    weights.all_reduce_gradients = lambda axis, parameters: real(
        axis, [p for p in parameters if p.shape != (8,)]
    )


def doubled_expert_gradient():
    real = dispatch._dispatch_tokens

    def doubled(forward, *rest):
        def with_twice_the_gradient(tokens, chosen, scales):
            # The inputs' own gradients stay right, so that only the experts' weights are wrong.
            out = forward(tokens / 2 + tokens.detach() / 2, chosen, scales / 2 + scales.detach() / 2)
            return 2 * out - out.detach()

        return real(with_twice_the_gradient, *rest)

    dispatch._dispatch_tokens = doubled


def bias_added_twice():
    layers._without_bias = lambda core: None


def misrouted():
    real = torch.topk
    torch.topk = lambda x, k, **options: real(
        -x if torch.distributed.is_initialized() and len(x) > 130 else x, k, **options
    )


def two_owners():
    real = ParameterPlacement.of
    ParameterPlacement.of = lambda *given: replace(real(*given), copies=())


def verify_with(fault, config):
    fault()
    with redirect_stdout(io.StringIO()) as out:
        status = command("verify", "--json", *arguments(config))
    return status, out.getvalue() and json.loads(out.getvalue())


def train_with(fault, config):
    fault()
    train(config)


@pytest.mark.parametrize(
    ("fault", "family", "shape", "keys", "worst"),
    [
        (missing_gradient_sum, "qwen3", {}, TP, "_norm.weight"),
        (doubled_expert_gradient, "mixtral", {}, EP | {"fsdp_config.dp_shard_size": 1}, ".experts."),
        (bias_added_twice, "llama", {"mlp_bias": True}, TP, ""),
    ],
)
def test_verify_passes_a_sound_layout_and_catches_a_planted_fault(
    fault, family, shape, keys, worst, models, config
):
    config |= keys | {"model.name_or_path": models(family, **shape)}
    status, found = run_ranks(2, verify_with, no_fault, config)[0]
    assert (status, found["ok"]) == (0, True)
    assert found["max_relative_error"] < 1e-5
    assert found["parameters"] == len(oracle.weights_of(oracle.load(config["model.name_or_path"])))

    status, found = run_ranks(2, verify_with, fault, config)[0]
    assert (status, found["ok"]) == (1, False)
    assert found["max_relative_error"] > 0.01
    assert worst in found["worst_parameter"]


def test_train_refuses_a_layout_that_fails_on_a_small_copy(models, config):
    config |= TP | {"model.name_or_path": models("qwen3")}
    with pytest.raises(
        InputError, match=r"does not give the one-device result with TP 2.*_norm\.weight is off"
    ):
        run_ranks(2, train_with, missing_gradient_sum, config)
    assert not config["output_dir"].exists()


def test_the_reference_loss_is_the_plain_one_and_zeros_hide_nothing(config, chats, tmp_path):
    _, found = verify_with(no_fault, config)
    model, documents = oracle.load(config["model.name_or_path"]), oracle.as_documents(chats[:5])
    assert found["reference_loss"] == pytest.approx(oracle.mean_loss(model, documents).item(), abs=1e-5)
    _, adapted = verify_with(no_fault, config | {"lora.rank": 2})
    assert (adapted["ok"], adapted["parameters"]) == (True, 2 * 7 * 2)
    assert abs(adapted["loss"] - found["loss"]) > 1e-4


def test_verify_keeps_the_first_layers(models, config, capsys):
    config |= {"model.name_or_path": models("gemma2")}
    assert command("verify", "--layers", 1, "--json", *arguments(config)) == 0
    assert json.loads(capsys.readouterr().out)["parameters"] == 11 + 2


def test_verify_takes_a_model_from_scratch(config):
    assert verify_with(no_fault, config | {"model.from_scratch": True})[1]["ok"]


@pytest.mark.slow
def test_a_near_tie_is_told_from_a_wrong_route(config, tmp_path):
    model = tiny_model("mixtral")
    with torch.no_grad():
        router = model.model.layers[1].mlp.gate.weight
        router[1:] = router[0] + 1e-8 * torch.randn_like(router[1:])
    model.save_pretrained(save_tiny(tmp_path / "ties", "mixtral"))
    config |= {"training.micro_batch_tokens": 512, "model.name_or_path": tmp_path / "ties"}
    _, found = run_ranks(2, verify_with, no_fault, config | TP)[0]
    assert (found["ok"], found["misrouted"]) == (True, 0)
    assert found["near_ties"] > 0

    _, found = run_ranks(1, verify_with, misrouted, config)[0]
    assert not found["ok"]
    assert found["misrouted"] > 0


@pytest.mark.slow
def test_verify_under_nproc_prints_one_object(config):
    words = [sys.executable, "-m", "hp_text_sft", "verify", "--json", "--nproc", "2", *arguments(config | TP)]
    done = subprocess.run(words, capture_output=True, text=True, timeout=300)
    assert (done.returncode, json.loads(done.stdout)["ok"]) == (0, True)
    assert "q_proj" in done.stderr


def test_model_integration_reports_its_evidence(config):
    train(config | {"model_integration.mode": "runtime", "lora.rank": 2})
    report = json.loads((config["output_dir"] / "model_integration.json").read_text())
    assert (report["ok"], len(report["checks"])) == (True, 5)
    assert len(report["zero_gradients"]) == 14
    assert all(".lora_A." in name for name in report["zero_gradients"])


def unchecked(fault, config):
    from hp_trainer.trainer import setup

    setup.check_parity = lambda *_: None
    train_with(fault, config)


@pytest.mark.parametrize(
    ("fault", "said"), [(two_owners, "has one owner"), (missing_gradient_sum, "replicas agree")]
)
def test_model_integration_stops_a_faulty_run(fault, said, models, config):
    config |= TP | {"model.name_or_path": models("qwen3"), "model_integration.mode": "runtime"}
    with pytest.raises(TrainingError, match=said):
        run_ranks(2, unchecked, fault, config)
    assert not json.loads((config["output_dir"] / "model_integration.json").read_text())["ok"]


@pytest.mark.parametrize(
    ("family", "keys", "said"),
    [
        (
            "lfm2",
            {"accelerator.cp_size": 2},
            "cp_size does not go with convolution",
        ),
        ("llama", EP, "a model without experts"),
        ("llama", {"accelerator.pp_size": 2, "accelerator.pp_schedule": "interleaved"}, "makes 4 stages"),
        ("llama", TP | {"accelerator.plan_overrides": {"mpl": "replicate"}}, "'mpl' matches no module"),
        ("llama", TP | {"accelerator.plan_overrides": {"lm_head": "replicate"}}, "are one tensor"),
        ("llama", {"loss.moe_balance_weight": 0.1}, "no routers"),
    ],
)
def test_what_does_not_go_together_is_refused(family, keys, said, models, config):
    with pytest.raises(InputError, match=said):
        train(config | keys | {"model.name_or_path": models(family)}, 2)


@pytest.mark.slow
@pytest.mark.parametrize(("key", "ranks"), [("tp_size", 3), ("cp_size", 2), ("pp_size", 2)])
def test_verify_passes_on_real_weights(key, ranks):
    words = ["verify", "--example", "quickstart", "--nproc", str(ranks), f"accelerator.{key}={ranks}"]
    done = subprocess.run([sys.executable, "-m", "hp_text_sft", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "of 272 gradients" in done.stdout
