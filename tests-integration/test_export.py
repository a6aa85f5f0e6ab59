import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from hp_testkit import oracle
from hp_testkit.tiny import VOCABULARY, save_tiny
from runs import command, train


def tensors(folder):
    return load_file(folder / "model.safetensors")


def outline(folder):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors(folder).items()}


@pytest.mark.parametrize("family", ["llama", "mixtral", "granitemoe"])
def test_the_export_has_the_sources_names_types_and_files(family, models, config, tmp_path):
    source = shutil.copytree(models(family), tmp_path / "source")
    oracle.load(source).bfloat16().save_pretrained(source)
    settings = json.loads((source / "config.json").read_text())
    settings["rope_theta"] = settings.pop("rope_parameters")["rope_theta"]
    (source / "config.json").write_text(json.dumps(settings))
    export = train(config | {"model.name_or_path": source}).model_dir
    assert outline(export) == outline(source)
    files = [
        {f.name: f.read_bytes() for f in at.iterdir() if f.suffix != ".safetensors"}
        for at in (export, source)
    ]
    assert files[0].pop("README.md") and files[0] == files[1]


@pytest.mark.parametrize("keys", [{}, {"lora.rank": 4}, {"training.precision": "bf16"}], ids=str)
def test_a_bf16_export_keeps_updates_that_are_smaller_than_its_spacing(keys, config, tmp_path):
    source = shutil.copytree(config["model.name_or_path"], tmp_path / "source")
    oracle.load(source).bfloat16().save_pretrained(source)
    config |= keys | {"model.name_or_path": source, "optimizer.lr": 3e-5, "optimizer.eps": 1e-8}
    export = train(config).model_dir
    for name, more in {"exact": ["checkpoint.export_dtype=fp32"], "again": []}.items():
        assert command("export", config["output_dir"], "--to", tmp_path / name, *more) == 0
    start, found, exact, again = (
        torch.cat([tensor.double().flatten() for _, tensor in sorted(tensors(folder).items())])
        for folder in (source, export, tmp_path / "exact", tmp_path / "again")
    )

    def share_kept(weights):
        return float((weights - start) @ (exact - start) / (exact - start).square().sum())

    nearest = exact.bfloat16().double()
    assert torch.equal(found, again) and share_kept(nearest) < 0.6
    assert share_kept(found) == pytest.approx(1, abs=0.15)
    # A dithered weight keeps an offset of the size of the spacing where it began.
    size = exact.abs().maximum(start.abs()) if "training.precision" in keys else exact.abs()
    assert ((found - exact).abs() <= size / 128).all()
    assert torch.equal(found[exact == start], start[exact == start])


def test_tied_tensors_that_the_source_holds_twice_stay_equal_in_bf16(config, tmp_path):
    source = shutil.copytree(config["model.name_or_path"], tmp_path / "source")
    both = {name: tensor.bfloat16() for name, tensor in oracle.load(source).state_dict().items()}
    save_file(both, source / "model.safetensors", {"format": "pt"})
    found = tensors(train(config | {"model.name_or_path": source}).model_dir)
    assert torch.equal(found["lm_head.weight"], found["model.embed_tokens.weight"])
    assert not torch.equal(found["lm_head.weight"], both["lm_head.weight"])


def test_export_dtype_changes_tensors_and_config_alike(config):
    export = train(config | {"checkpoint.export_dtype": "bf16"}).model_dir
    assert {tensor.dtype for tensor in tensors(export).values()} == {torch.bfloat16}
    assert json.loads((export / "config.json").read_text())["dtype"] == "bfloat16"


def test_the_export_command_writes_any_kept_step(config, tmp_path, capsys):
    config |= {"model.freeze": ["layers.0"]}
    train(config | {"output_dir": tmp_path / "short", "training.train_iters": 2}, 2)
    train(config | {"checkpoint.every_steps": 1, "checkpoint.export": False}, 2)
    run = config["output_dir"]
    assert not (run / "model").exists()
    assert command("export", run, "--to", tmp_path / "two", "--step", 2) == 0
    torch.testing.assert_close(tensors(tmp_path / "two"), tensors(tmp_path / "short/model"), rtol=0, atol=0)
    assert command("export", run, "--to", tmp_path / "one", "--step", 1) == 2
    assert "It has step 2, 3" in capsys.readouterr().err
    assert command("export", run, "--to", tmp_path / "two") == 2


def test_best_exports_the_step_with_the_lowest_eval_loss(config, tmp_path):
    # Answers in other letters: training helps at first, and then hurts.
    held_out = [[{"role": "user", "content": "a"}, {"role": "assistant", "content": "XYZ"}]]
    config |= {
        "data.eval_source": oracle.write_chats(tmp_path / "eval.jsonl", held_out),
        "training.epochs": 2,
    }
    export = train(config | {"checkpoint.export": "best", "training.eval_steps": 1}).model_dir
    losses = [line["eval/loss"] for line in oracle.read_metrics(config["output_dir"])[1:]]
    assert min(losses) < losses[-1] - 0.01
    found = oracle.mean_loss(oracle.load(export), oracle.as_documents(held_out)).item()
    assert found == pytest.approx(min(losses), abs=1e-5)


def test_each_epoch_can_be_exported(config, tmp_path):
    train(config | {"output_dir": tmp_path / "short"})
    train(config | {"training.epochs": 2, "checkpoint.export_every_epochs": 1})
    first = config["output_dir"] / "exports/epoch_1"
    torch.testing.assert_close(tensors(first), tensors(tmp_path / "short/model"), rtol=0, atol=0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_base_model_learns_new_tokens_and_stops_on_its_new_end_token(ranks, config, tmp_path, capsys):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<done>{% endfor %}{% if add_generation_prompt "
        "%}assistant:{% endif %}"
    )
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "<wave>ok"}]
    config |= {
        "model.name_or_path": save_tiny(tmp_path / "base", "qwen3", chat_template=None),
        "model.chat_template": template,
        "model.new_tokens": ["<wave>"],
        "model.eos_token": "<done>",
        "data.source": oracle.write_chats(tmp_path / "one.jsonl", [chat]),
        "training.epochs": 25,
    }
    export = train(config, ranks).model_dir
    tokenizer, model = AutoTokenizer.from_pretrained(export), oracle.load(export)
    assert len(tokenizer) == model.lm_head.out_features == VOCABULARY + 2
    prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.convert_ids_to_tokens(answer) == ["<wave>", "o", "k", "<done>"]

    capsys.readouterr()
    assert command("chat", config["output_dir"], "--prompt", "hi") == 0
    assert capsys.readouterr().out == "<wave>ok\n"
    assert command("chat", export, "--data", config["data.source"], "--to", tmp_path / "answers.jsonl") == 0
    line = json.loads((tmp_path / "answers.jsonl").read_text())
    assert (line["prompt"], line["reference"], line["answer"]) == ("hi", "<wave>ok", "<wave>ok")
