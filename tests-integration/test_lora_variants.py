"""LoRA on stacked experts, and rsLoRA, against peft's own."""

import pytest

import hp_graph_train
from hp_testkit.ranks import run_ranks
from hp_trainer import InputError
from runs import arguments, assert_lora_matches_plain_peft, command, sizes, train

slow = pytest.mark.slow
EXPERTS = {"lora.experts": True}
FULL = {"model.activation_checkpointing": "full"}


@pytest.fixture
def config(config):
    return config | {"lora.rank": 3}


@pytest.mark.parametrize(
    ("family", "shape", "ranks", "keys"),
    [
        ("llama", {}, 1, {"lora.use_rslora": True}),
        ("gpt_oss", {}, 1, EXPERTS | {"lora.use_rslora": True}),
        ("mixtral", {}, 2, EXPERTS | sizes(ep=2)),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("mixtral", {"intermediate_size": 20}, 1, EXPERTS),  # too odd for the grouped matmul
                ("gpt_oss", {"intermediate_size": 20}, 1, EXPERTS),
                ("llama4_text", {}, 1, EXPERTS),
                ("nemotron_h", {}, 1, EXPERTS),
                ("qwen3_5_moe_text", {}, 2, EXPERTS | FULL),
                ("deepseek_v3", {}, 2, EXPERTS | sizes(tp=2)),
                ("mixtral", {}, 2, EXPERTS | sizes(pp=2)),
                ("mixtral", {}, 4, EXPERTS | sizes(ep=2) | FULL),
            ]
        ),
    ],
    ids=str,
)
def test_an_adapter_trains_as_pefts_and_loads_in_it(
    family, shape, ranks, keys, models, config, chats, capsys
):
    config |= keys | {"model.name_or_path": models(family, **shape)}
    train(config, ranks)
    assert ("the experts' down_proj" in capsys.readouterr().out) == ("lora.experts" in keys)
    saved = (config["output_dir"] / "adapter/adapter_config.json").read_text()
    assert ('"use_rslora": true' in saved) == ("lora.use_rslora" in keys)
    assert_lora_matches_plain_peft(config, chats)


def test_the_grouped_path_forms_no_adapted_stack(models, config, monkeypatch):
    monkeypatch.delattr("torch.baddbmm")
    assert (
        train(config | EXPERTS | {"model.name_or_path": models("mixtral"), "training.train_iters": 1}).step
        == 1
    )


def verify(words):
    return command("verify", *words)


@slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_verify_covers_the_experts_adapters(family, precision, models, config):
    config |= EXPERTS | sizes(ep=2) | {"model.name_or_path": models(family), "lora.use_rslora": True}
    assert run_ranks(2, verify, ["--precision", precision, *arguments(config)]) == [0, 0]


@slow
def test_graph_mode_and_plan_take_the_experts_adapters(models, config, chats):
    config |= EXPERTS | {"model.name_or_path": models("mixtral")}
    assert command("plan", *arguments(config)) == 0
    train(config | {"graph.inductor_mode": "off"}, app=hp_graph_train.APP)
    assert_lora_matches_plain_peft(config, chats)


@pytest.mark.parametrize(
    ("family", "keys", "said"),
    [("llama", {}, "no experts left"), ("mixtral", {"lora.dropout": 0.1}, "no dropout")],
)
def test_what_cannot_be_adapted_is_refused(family, keys, said, models, config):
    with pytest.raises(InputError, match=said):
        train(config | EXPERTS | keys | {"model.name_or_path": models(family)})
