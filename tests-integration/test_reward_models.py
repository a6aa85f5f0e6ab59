"""Reward models against transformers' own sequence classifiers, trained by the formula."""

import pytest
import torch
import torch.nn.functional as F
from peft import AutoPeftModelForSequenceClassification, PeftModel
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import hp_post_train
from hp_base import InputError
from hp_data import as_parts
from hp_eval import RewardModel, against_length, pair_scores
from hp_testkit import oracle, vision
from post_training import command, make_pairs, train, write
from quantized import dequantized
from runs import arguments, sizes

SIDES = ("chosen", "rejected")
slow = pytest.mark.slow
NF4 = {"model.quantization": "nf4"}


@pytest.fixture
def config(config, tmp_path):
    return config | {"method": "reward", "data.source": write(tmp_path / "pairs.jsonl", make_pairs())}


def exported(folder):
    model, found = AutoModelForSequenceClassification.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(found.values()), found
    return model


def new_classifier(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    model = AutoModelForSequenceClassification.from_pretrained(
        folder, num_labels=1, dtype=torch.float32, attn_implementation="eager"
    )
    model.config.get_text_config().pad_token_id = pad
    torch.nn.init.zeros_(model.score.weight)
    return model


def margins(model, tokenizer, pairs):
    def score(chat):
        return model(**tokenizer.apply_chat_template(chat, return_tensors="pt", return_dict=True)).logits[
            0, 0
        ]

    return torch.stack([score(p["prompt"] + p["chosen"]) - score(p["prompt"] + p["rejected"]) for p in pairs])


def assert_matches_the_formula(config, model, load=lambda run: exported(run / "model")):
    tokenizer, pairs = AutoTokenizer.from_pretrained(config["model.name_or_path"]), make_pairs()
    start, run = oracle.weights_of(model), config["output_dir"]
    expected = oracle.train_plainly(
        model,
        [pairs[at : at + 5] for at in range(0, len(pairs), 5)],
        loss=lambda model, some: -F.logsigmoid(margins(model.eval(), tokenizer, some)).mean(),
        lr=config["optimizer.lr"],
        eps=config["optimizer.eps"],
    )
    steps = [line for line in oracle.read_metrics(run) if line["step"]]
    losses, norms = ([step[f"training/{key}"] for step in steps] for key in ("total_loss", "grad_norm"))
    weights = dict(oracle.weights_of(load(run)))
    # A pair's two scores cancel the last norm's bias, so its true update is 0.
    cancelled = {name: expected.weights[name] for name in weights if name.endswith("ln_f.bias")}
    oracle.assert_same_training(oracle.Trained(losses, norms, weights | cancelled), expected, start)


@pytest.mark.parametrize(
    ("family", "changes", "ranks", "keys"),
    [
        pytest.param("llama", {}, 1, {}, id="one"),
        pytest.param(
            "llama", {"tie_word_embeddings": True}, 1, {"data.packing": False}, id="tied", marks=slow
        ),
        *(pytest.param(one, {}, 1, {}, id=one, marks=slow) for one in ("gpt2", "gemma2", "bloom", "gpt_oss")),
        pytest.param("llama", {}, 2, {}, id="fsdp", marks=slow),
        pytest.param("llama", {}, 2, sizes(tp=2), id="tp", marks=slow),
        pytest.param(
            "llama",
            {"tie_word_embeddings": True},
            2,
            sizes(tp=2) | {"accelerator.sequence_parallel": True},
            id="sp",
            marks=slow,
        ),
        pytest.param("llama", {}, 2, sizes(cp=2), id="cp", marks=slow),
        pytest.param("llama", {}, 2, sizes(pp=2), id="pp", marks=slow),
        pytest.param("llama", {"tie_word_embeddings": True}, 2, sizes(pp=2), id="pp-tied", marks=slow),
        pytest.param("mixtral", {}, 2, sizes(ep=2), id="ep", marks=slow),
    ],
)
def test_it_learns_as_the_formula_says(family, changes, ranks, keys, models, config):
    config |= keys | {"model.name_or_path": models(family, **changes)}
    train(config, ranks)
    assert_matches_the_formula(config, new_classifier(config["model.name_or_path"]))


@slow
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        pytest.param("llama", {"lora.also_train": ["score"]}, id="fsdp"),  # as TRL's manual has it
        pytest.param("llama", sizes(tp=2) | {"accelerator.sequence_parallel": True}, id="sp"),
        pytest.param("llama", sizes(pp=2) | {"accelerator.pp_schedule": "zero_bubble"}, id="zero_bubble"),
        pytest.param("mixtral", sizes(ep=2), id="ep"),
        pytest.param("llama", NF4, id="nf4-fsdp"),
        pytest.param("llama", NF4 | sizes(cp=2), id="nf4-cp"),
        pytest.param("llama", NF4 | sizes(pp=2), id="nf4-pp"),
    ],
)
def test_an_adapter_learns_as_peft_does_in_each_layout(family, keys, models, config, tmp_path):
    folder = models(family, **{"num_hidden_layers": 4} if "accelerator.pp_schedule" in keys else {})
    config |= {"model.name_or_path": folder, "lora.rank": 4}
    train(config | {"output_dir": tmp_path / "start", "optimizer.lr": 0, "training.train_iters": 1})
    train(config | keys, 2)

    def adapted(run):
        base = new_classifier(folder)
        if "model.quantization" in keys:
            base.model.load_state_dict(dequantized(folder).model.state_dict())
        return PeftModel.from_pretrained(base, run / "adapter", is_trainable=True)

    assert_matches_the_formula(config, adapted(tmp_path / "start"), adapted)


@slow
def test_neither_it_nor_its_adapter_is_taken_for_a_language_model(models, config, tmp_path, capsys):
    config |= {"model.name_or_path": models(tie_word_embeddings=True), "training.train_iters": 1}
    run = train(config | {"lora.rank": 4}).output_dir
    with pytest.raises(InputError, match="is a sequence classifier, which writes no text"):
        train(config | {"method": "dpo", "model.name_or_path": run / "model", "output_dir": tmp_path / "dpo"})
    assert command("chat", run / "adapter", "--prompt", "a") == 2
    assert "is a reward model's adapter" in capsys.readouterr().err


@slow
def test_a_reward_model_goes_on_from_its_own_head(config, tmp_path):
    first = train(config).model_dir
    train(config := config | {"model.name_or_path": first, "output_dir": tmp_path / "further"})
    assert_matches_the_formula(config, exported(first))


@slow
@pytest.mark.parametrize(
    "keys",
    [{}, {"lora.rank": 4, "model.new_tokens": ["abc"]}, {"lora.rank": 4, "model.quantization": "nf4"}],
    ids=["full", "lora", "nf4"],
)
def test_the_export_gives_the_runs_scores(keys, config, models, tmp_path, capsys):
    held = [pair | {"prompt": [{"role": "user", "content": f"x{n}"}]} for n, pair in enumerate(make_pairs(7))]
    config |= keys | {"data.eval_source": write(tmp_path / "held.jsonl", held), "training.epochs": 3}
    config |= {"model.name_or_path": models(hidden_size=64, intermediate_size=64)}
    run = train(config).output_dir
    last, tokenizer = oracle.read_metrics(run)[-1], AutoTokenizer.from_pretrained(run / "model")
    with torch.no_grad():
        expected = margins(exported(run / "model"), tokenizer, held)
    assert expected.abs().min() > 1e-4
    assert last["eval/reward_margin"] == pytest.approx(expected.mean().item(), abs=1e-4)
    assert last["eval/total_loss"] == pytest.approx(-F.logsigmoid(expected).mean().item(), abs=1e-4)
    found = hp_post_train.evaluate(run)
    assert (found["records"], found["held_out"]) == (7, True)
    accuracy = pytest.approx((expected > 0).float().mean().item())
    assert found["scores"]["reward_accuracy"]["value"] == last["eval/reward_accuracy"] == accuracy
    assert found["scores"]["length_accuracy"]["value"] == last["eval/length_accuracy"]
    function = RewardModel(str(run), torch.device("cpu"))
    chosen, rejected = (
        torch.tensor(function([p["prompt"] for p in held], [p[s] for p in held])) for s in SIDES
    )
    torch.testing.assert_close(chosen - rejected, expected, rtol=0, atol=1e-4)
    assert command("export", run, "--to", tmp_path / "again") == 0
    torch.testing.assert_close(*(oracle.weights_of(exported(f)) for f in (tmp_path / "again", run / "model")))
    if keys.get("lora.rank") and "model.quantization" not in keys:
        adapted = AutoPeftModelForSequenceClassification.from_pretrained(run / "adapter", num_labels=1)
        torch.testing.assert_close(margins(adapted, tokenizer, held).detach(), expected, rtol=0, atol=1e-4)
    assert (
        command("chat", run, "--prompt", "a")
        == command("export", run, "--format", "gguf", "--to", tmp_path / "g")
        == 2
    )
    assert capsys.readouterr().err.count("is a reward model, which writes no text") == 2


@slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("keys", [{}, {"lora.rank": 4}], ids=["full", "lora"])
def test_verify_follows_it_and_a_resume_is_bit_for_bit(precision, keys, config, tmp_path, capsys):
    config |= keys | {"training.precision": precision}
    assert command("verify", *arguments(config)) == 0
    assert "tokens are shared" in capsys.readouterr().out
    whole = train(config | {"output_dir": tmp_path / "whole"}).model_dir
    train(config | {"training.stop_at_step": 1})
    found, expected = (oracle.weights_of(exported(one)) for one in (train(config).model_dir, whole))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@slow
@pytest.mark.parametrize(
    ("signal", "headline"), [("word", "It worked."), ("length", "It is not clearly better")]
)
def test_the_verdict_tells_a_real_signal_from_length(signal, headline, models, tmp_path):
    def pair(n):
        answers = ("good", "evil") if signal == "word" else ("a" * (12 + n % 5), "a" * (1 + n % 5))
        return {"prompt": f"q{n}", **dict(zip(SIDES, answers, strict=True))}

    data = write(tmp_path / "pairs.jsonl", list(map(pair, range(120))))
    keys = {"model.name_or_path": models(), "data.source": data, "output_dir": tmp_path / "run"}
    result = train(keys | {"method": "reward", "optimizer.lr": 3e-3, "data.eval_fraction": 0.3})
    assert result.history[-1]["eval/reward_accuracy"] == 1
    assert result.verdict.startswith(headline)


def test_the_rule_of_length_takes_its_better_side():
    scores = pair_scores([1, 1, -1, 0, 2, 2], [-3, -1, -2, 4, 0, 0])
    assert scores == {"reward_accuracy": [1, 1, 0, 0, 1, 1], "length_accuracy": [1, 1, 1, 0, 0.5, 0.5]}
    assert against_length(scores) == {"better_than_length": 1, "worse_than_length": 1}


def test_scores_of_answers_are_refused(config):
    with pytest.raises(InputError, match="a reward model writes none"):
        train(config | {"eval.metrics": ["exact_match"]})


@slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_vision_language_model_scores_text(family, config, tmp_path):
    model = vision.save_tiny_vlm(tmp_path / "vlm", family)
    run = train(config | {"model.name_or_path": model, "data.eval_source": config["data.source"]}).output_dir
    pairs = [
        {
            key: [turn | {"content": as_parts(turn["content"])} for turn in turns]
            for key, turns in pair.items()
        }
        for pair in make_pairs()
    ]
    with torch.no_grad():
        expected = margins(exported(run / "model"), AutoTokenizer.from_pretrained(run / "model"), pairs)
    function, first = RewardModel(str(run), torch.device("cpu")), make_pairs()[0]
    chosen, rejected = function([first["prompt"]] * 2, [first[side] for side in SIDES])
    assert chosen - rejected == pytest.approx(expected[0].item(), abs=1e-5)
    assert oracle.read_metrics(run)[-1]["eval/reward_margin"] == pytest.approx(
        expected.mean().item(), abs=1e-5
    )


def test_a_family_without_a_classifier_is_refused(models, config):
    with pytest.raises(InputError, match="no sequence classifier for granitemoe"):
        train(config | {"model.name_or_path": models("granitemoe")})
