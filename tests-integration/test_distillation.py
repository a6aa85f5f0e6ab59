"""Distillation against its formula, in each layout."""

import json
import shutil
from functools import partial

import pytest
import torch

import hp_post_train
import runs
from hp_testkit import oracle
from hp_testkit.tiny import VOCABULARY, tiny_tokenizer
from hp_trainer import Distillation, InputError, Trainer
from post_training import adapted, assert_follows, command, distillation_loss, train
from runs import arguments, assert_same_bits, nested, sizes

MIXED = {"beta": 0.3, "temperature": 1.7, "sft_weight": 0.4}
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def config(config, models):
    return config | {"distill.teacher": models("gemma2", hidden_size=24), "optimizer.lr": 0.01}


def check(config, chats, ranks=1, teacher=None, **keys):
    config = config | {f"distill.{key}": value for key, value in keys.items()}
    train(config, ranks)
    loss = distillation_loss(teacher or oracle.load(config["distill.teacher"]), **keys)
    assert_follows(config, oracle.as_documents(chats), lambda _: loss)
    return loss


@pytest.mark.parametrize("keys", [{}, {"beta": 1, "temperature": 0.6}, MIXED], ids=str)
def test_one_process_follows_the_formula_in_training_and_evaluation(keys, models, config, chats):
    config |= {"model.name_or_path": models("granite"), "data.eval_source": config["data.source"]}
    loss = check(config, chats, **keys)
    model, documents = oracle.load(config["output_dir"] / "model"), oracle.as_documents(chats)
    last = oracle.read_metrics(config["output_dir"])[-1]
    assert last["eval/total_loss"] == pytest.approx(loss(model, documents).item(), abs=1e-5)
    assert last["eval/loss"] == pytest.approx(oracle.mean_loss(model, documents).item(), abs=1e-5)


@pytest.mark.parametrize(
    ("student", "teacher", "ranks", "keys"),
    [
        ("gemma2", "granite", 2, {}),
        ("llama", "mixtral", 2, sizes(pp=2)),
        slow("llama", "qwen3_5_text", 2, sizes(cp=2)),
        ("llama", "bloom", 1, {"lora.rank": 4, "data.share_prefixes": True}),
        slow("llama", "qwen2", 3, {"fsdp_config.dp_shard_size": 1}),
        slow("qwen3", "gpt2", 2, sizes(tp=2) | {"accelerator.loss_parallel": False}),
        slow("qwen3_moe", "llama", 2, sizes(ep=2)),
        slow("qwen3_5_text", "falcon_h1", 2, {}),
        slow("llama", "gemma2", 4, sizes(tp=2, pp=2)),
        slow("llama", "gemma2", 4, sizes(cp=2) | {"lora.rank": 4}),
    ],
    ids=str,
)
def test_each_layout_follows_the_formula(student, teacher, ranks, keys, models, config, chats):
    check(
        config | keys | {"model.name_or_path": models(student), "distill.teacher": models(teacher)},
        chats,
        ranks,
        **MIXED,
    )


@pytest.mark.parametrize(
    ("student", "teacher", "ranks"), [(600, VOCABULARY, 2), (VOCABULARY, 300, 2), (300, 270, 1)]
)
def test_heads_that_are_padded_differently_compare_their_common_ids(
    student, teacher, ranks, models, config, chats
):
    config |= {
        "model.name_or_path": models(vocab_size=student),
        "distill.teacher": models("qwen2", vocab_size=teacher),
    }
    check(config | sizes(tp=ranks), chats, ranks, **MIXED)


def test_an_adapter_teaches_as_peft_loads_it(models, config, chats, tmp_path):
    sft = {key: value for key, value in config.items() if key != "distill.teacher"}
    runs.train(sft | {"output_dir": tmp_path / "sft", "lora.rank": 4, "optimizer.lr": 0.2})
    teacher = adapted(config, tmp_path / "sft").eval()
    check(config | {"distill.teacher": tmp_path / "sft" / "adapter"}, chats, teacher=teacher)


@pytest.mark.slow
def test_a_teacher_in_nf4_is_the_plain_model_on_its_decoded_weights(models, config, chats, tmp_path):
    sft = {key: value for key, value in config.items() if key != "distill.teacher"}
    sft |= {"model.name_or_path": config["distill.teacher"], "model.quantization": "nf4", "lora.rank": 4}
    runs.train(sft | {"output_dir": tmp_path / "decoded", "optimizer.lr": 0, "training.train_iters": 1})
    decoded = oracle.load(tmp_path / "decoded" / "model")
    check(config | {"distill.teacher_quantization": "nf4"}, chats, 2, decoded)


def test_on_policy_learns_on_what_the_current_student_samples(models, config, chats, monkeypatch):
    keys = {
        "distill.on_policy": True,
        "distill.beta": 1,
        "distill.sft_weight": 0.4,
        "generation.max_new_tokens": 9,
    }
    config |= keys | {"model.name_or_path": models(vocab_size=300)}
    steps, sample = [], Trainer.sample
    monkeypatch.setattr(Trainer, "sample", lambda *a, **k: steps.append(sample(*a, **k)) or steps[-1])
    train(config)
    divergence, left = distillation_loss(oracle.load(config["distill.teacher"]), beta=1), iter(steps)

    def loss(model, documents):
        own = []
        for (found,), record in zip(next(left), documents, strict=True):
            prompt = found.prompt_ids
            assert record.ids[: len(prompt)].tolist() == prompt and record.weights[len(prompt) : -1].all()
            kept = next((at + 1 for at, token in enumerate(found.token_ids) if token >= VOCABULARY), 9)
            ids = torch.tensor(prompt + found.token_ids[:kept])
            logits = model(input_ids=ids[None]).logits[0, len(prompt) - 1]
            assert logits.log_softmax(-1)[found.token_ids[0]].item() == pytest.approx(
                found.logprobs[0], abs=1e-3
            )
            own.append(oracle.Document(ids, (torch.arange(len(ids)) >= len(prompt)).float()))
        return divergence(model, own) + 0.4 * oracle.mean_loss(model, documents)

    assert_follows(config, oracle.as_documents(chats), lambda _: loss)
    assert any(max(found.token_ids[:-1], default=0) >= VOCABULARY for step in steps for (found,) in step)


@pytest.mark.parametrize("on_policy", [True, slow(False)])
def test_a_run_resumes_bit_for_bit_and_on_other_ranks_to_rounding(on_policy, config, tmp_path):
    config |= {"distill.on_policy": on_policy, "generation.max_new_tokens": 6}
    train(config | {"output_dir": tmp_path / "whole"})
    train(config | {"training.stop_at_step": 1})
    shutil.copytree(config["output_dir"], tmp_path / "wider")
    train(config)
    assert_same_bits(config["output_dir"], tmp_path / "whole")
    train(config | {"output_dir": tmp_path / "wider"}, 2)
    start = oracle.weights_of(oracle.load(config["model.name_or_path"]))
    oracle.assert_same_training(
        oracle.read_run(tmp_path / "wider"), oracle.read_run(tmp_path / "whole"), start
    )


def test_a_resume_refuses_another_teacher_and_accepts_one_that_moved(models, config, tmp_path):
    train(config | {"training.stop_at_step": 1})
    with pytest.raises(InputError, match="the model in distill.teacher: was"):
        train(config | {"distill.teacher": models("qwen2")})
    moved = shutil.copytree(config["distill.teacher"], tmp_path / "moved")
    assert train(config | {"distill.teacher": moved}).status == "finished"


def test_a_teacher_that_cannot_read_the_samples_is_refused_before_anything_is_written(
    models, config, tmp_path
):
    other, tokenizer = shutil.copytree(models(), tmp_path / "other"), tiny_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(other)
    for teacher, cause in (
        (other, "tokenizer .* differs .* id 259 is '<new>'"),
        (models("gpt2", max_position_embeddings=32), "has 32 positions"),
        (tmp_path / "absent", "distill.teacher: .* no such model folder"),
    ):
        with pytest.raises(InputError, match=cause):
            train(config | {"distill.teacher": teacher})
    assert not config["output_dir"].exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [{f"distill.{key}": value for key, value in MIXED.items()}, {"distill.on_policy": True}], ids=str
)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_verify_checks_the_distillation(keys, precision, config):
    given = arguments(config | keys | {"generation.max_new_tokens": 6})
    assert command("verify", "--precision", precision, *given) == 0


@pytest.mark.slow
def test_plan_counts_the_teacher(config, capsys):
    assert command("plan", "--json", *arguments(config)) == 0
    weights = sum(p.nbytes for p in oracle.load(config["distill.teacher"]).parameters())
    assert json.loads(capsys.readouterr().out)["candidates"][0]["memory_gb"]["teacher"] * 2**30 == weights


def test_a_loop_of_ones_own_distils(config, chats):
    trainer = Trainer(nested(config), app=hp_post_train.APP)
    found = trainer.forward_backward(trainer.encode([{"messages": c} for c in chats]), Distillation(**MIXED))
    student, teacher = (oracle.load(config[key]) for key in ("model.name_or_path", "distill.teacher"))
    expected = distillation_loss(teacher, **MIXED)(student, oracle.as_documents(chats))
    assert found.loss == pytest.approx(expected.item(), abs=1e-5)
