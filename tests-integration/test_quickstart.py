import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hp_graph_train
import hp_vlm_sft
from hp_testkit import oracle
from hp_text_sft import APP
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
