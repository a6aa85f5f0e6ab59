import json
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

import hp_graph_train
import hp_post_train
import hp_trainer
import hp_vlm_sft
from hp_testkit import oracle
from hp_text_sft import APP
from post_training import distillation_loss
from runs import command


@pytest.mark.slow
def test_the_quickstart_teaches_json_tickets(tmp_path, capsys):
    torch.set_num_threads(2)
    assert command("train", "--example", "quickstart", "--out", tmp_path) == 0
    losses = [line["eval/loss"] for line in oracle.read_metrics(tmp_path) if "eval/loss" in line]
    assert losses[-1] < 0.7 * losses[0]
    before, _, after = capsys.readouterr().out.partition("Before:")[2].partition("After:")
    assert "{" not in before

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    chat = [{"role": "user", "content": APP.examples["quickstart"].prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = AutoModelForCausalLM.from_pretrained(tmp_path / "model").generate(**prompt, max_new_tokens=100)
    *answer, end = tokens[0, prompt["input_ids"].shape[1] :].tolist()
    assert tokenizer.decode(end) == "<|im_end|>"
    assert json.loads(tokenizer.decode(answer))["name"] == "Ingrid"
    assert tokenizer.decode(answer) in after


@pytest.mark.slow
@pytest.mark.parametrize(
    ("app", "answer"),
    [(hp_vlm_sft.APP, '{"colour": "blue", "shape": "triangle"}'), (hp_graph_train.APP, "1989-07-14")],
    ids=["vlm", "graph"],
)
def test_the_other_quickstarts_teach_their_answers(app, answer, tmp_path, capsys):
    torch.set_num_threads(2)
    assert command("train", "--example", "quickstart", "--out", tmp_path, app=app) == 0
    before, _, after = capsys.readouterr().out.partition("Before:")[2].partition("After:")
    assert answer in after and answer not in before


@pytest.mark.slow
def test_the_dpo_example_prefers_the_right_team_for_messages_that_it_never_saw(tmp_path, capsys):
    torch.set_num_threads(2)
    assert command("train", "--example", "dpo", "--out", tmp_path, app=hp_post_train.APP) == 0
    assert oracle.read_metrics(tmp_path)[-1]["eval/reward_accuracy"] > 0.9
    assert capsys.readouterr().out.partition("After:")[2].split()[0] == "delivery"


@pytest.mark.slow
def test_the_vision_example_learns_to_name_colors_from_a_reward(tmp_path):
    torch.set_num_threads(2)
    assert command("train", "--example", "vision-grpo", "--out", tmp_path, app=hp_post_train.APP) == 0
    first, *_, last = oracle.read_metrics(tmp_path)
    assert first["eval/reward"] < 0.4 and last["eval/reward"] > 0.8


@pytest.mark.slow
def test_the_distillation_example_comes_nearer_to_its_teacher_than_fine_tuning_does(tmp_path):
    torch.set_num_threads(2)
    config = yaml.safe_load(hp_post_train.APP.examples["distill"].text())
    student, teacher = config["model"]["name_or_path"], config["distill"]["teacher"]
    assert command("train", "--example", "distill", "--out", tmp_path / "distill", app=hp_post_train.APP) == 0
    sft = {key: value for key, value in config.items() if key not in ("method", "distill")}
    hp_trainer.train(sft | {"output_dir": tmp_path / "sft"})

    tokenizer, documents = AutoTokenizer.from_pretrained(student), []
    for record in map(json.loads, Path(config["data"]["eval_source"]).read_text().splitlines()):
        chat = [{"role": "user", "content": record["question"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        ids = torch.tensor(prompt + tokenizer.encode(record["answer"] + "<|im_end|>"))
        documents.append(oracle.Document(ids, (torch.arange(len(ids)) >= len(prompt)).float()))
    load = partial(AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    with torch.no_grad():
        kl, models = (
            distillation_loss(load(teacher)),
            (student, tmp_path / "sft/model", tmp_path / "distill/model"),
        )
        before, tuned, distilled = (kl(load(model), documents).item() for model in models)
    print(
        f"held-out KL: {before:.3f} before, {tuned:.3f} after fine-tuning, {distilled:.3f} after distillation"
    )
    assert distilled < min(tuned, before / 2)
    # The example is in bf16 where the CPU has it, in which transformers' own figure is 2% off.
    exact = ["--out", tmp_path / "fp32", "training.precision=fp32", "training.train_iters=1"]
    assert command("train", "--example", "distill", *exact, app=hp_post_train.APP) == 0
    assert oracle.read_metrics(tmp_path / "fp32")[0]["eval/total_loss"] == pytest.approx(before, abs=1e-3)
