"""Models and settings with which a run could go wrong without an error."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AddedToken, AutoModelForCausalLM, AutoTokenizer

from hp_mesh import choose_device
from hp_models import ModelSource
from hp_testkit import oracle
from hp_testkit.tiny import VOCABULARY, save_tiny, tiny_model, tiny_tokenizer
from manual import ROOT, blocks_of
from runs import arguments, command, train


def one_chat(file, answer):
    chat = [{"role": "user", "content": "up?"}, {"role": "assistant", "content": answer}]
    return oracle.write_chats(file, [chat])


@pytest.mark.parametrize("rows", [320, pytest.param(VOCABULARY + 2, marks=pytest.mark.slow)])
def test_spare_and_new_tokens_train_and_the_manual_loads_their_adapter(rows, config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, tokenizer = save_tiny(tmp_path / "MODEL", "qwen2", vocab_size=rows), tiny_tokenizer()
    tokenizer.add_tokens([AddedToken(f"<r{n}>", special=True) for n in range(2)], special_tokens=True)
    tokenizer.save_pretrained(source)
    config |= {"model.name_or_path": source, "output_dir": tmp_path / "runs/lora", "lora.rank": 2}
    config |= {
        "data.source": one_chat(tmp_path / "one.jsonl", "<r1><yes>"),
        "model.new_tokens": ["<r1>", "<yes>"],
    }
    merged = oracle.load(train(config).model_dir)
    changed = (
        merged.lm_head.weight[: VOCABULARY + 2] != oracle.load(source).lm_head.weight[: VOCABULARY + 2]
    ).any(1)
    assert changed.nonzero().flatten().tolist() == [VOCABULARY + 1]
    (steps,) = [block.text for block in blocks_of(ROOT / "docs/models.md") if "PeftModel" in block.text]
    exec(steps, names := {})
    ids = torch.arange(VOCABULARY - 3, VOCABULARY + 3)[None]
    torch.testing.assert_close(names["model"](input_ids=ids).logits, merged(ids).logits, atol=1e-4, rtol=0)


@pytest.fixture
def with_adapter(config, tmp_path):
    folder = save_tiny(tmp_path / "with_adapter", "qwen2")
    torch.manual_seed(0)
    lora = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, modules_to_save=["lm_head"])
    get_peft_model(tiny_model("qwen2"), lora).save_pretrained(folder)
    return config | {"model.name_or_path": folder}


def test_a_run_starts_from_the_adapter_beside_the_weights(with_adapter, chats, capsys):
    folder, run = with_adapter["model.name_or_path"], train(with_adapter | {"lora.rank": 2}).output_dir
    expected = oracle.mean_loss(AutoModelForCausalLM.from_pretrained(folder), oracle.as_documents(chats[:5]))
    assert oracle.read_metrics(run)[0]["training/total_loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert not (run / "adapter").exists() and "not exported alone" in capsys.readouterr().err
    assert command("chat", folder, "--prompt", "a", "--max-new-tokens", 1) == 0


@pytest.mark.slow
def test_a_run_that_began_without_the_adapter_goes_on_without_it(with_adapter, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ModelSource, "adapter_files", [])
        whole = train(with_adapter | {"output_dir": tmp_path / "whole", "lora.rank": 2}).model_dir
        train(with_adapter | {"training.stop_at_step": 1, "lora.rank": 2})
    resumed = train(with_adapter | {"lora.rank": 2})
    assert command("export", resumed.output_dir, "--to", tmp_path / "x") == 0
    assert (
        len({(at / "model.safetensors").read_bytes() for at in (whole, resumed.model_dir, tmp_path / "x")})
        == 1
    )


def test_a_long_warm_up_and_a_best_step_that_did_not_help_are_reported(config, capsys):
    config |= {"data.eval_fraction": 0.2, "checkpoint.export": "best", "lr_scheduler.warmup_steps": 100}
    train(config | {"optimizer.lr": 500})
    said = capsys.readouterr()
    assert "only 2% of optimizer.lr; lower lr_scheduler.warmup_steps" in said.err
    assert "Training did not help" in said.out and "lowest" not in said.out


def test_a_resume_under_auto_keeps_the_runs_precision(config, monkeypatch, capsys):
    def device(fast_bf16):
        return lambda *given: replace(choose_device(*given), fast_bf16=fast_bf16)

    for stop, fast_bf16 in [(1, False), (2, True)]:
        monkeypatch.setattr("hp_trainer.runtime.mesh.choose_device", device(fast_bf16))
        train(config | {"training.precision": "auto", "training.stop_at_step": stop})
    said = capsys.readouterr()
    assert said.out.count(", fp32;") == 2 and "goes on in fp32" in said.err


def test_llama_cpp_finds_the_learned_end_token_and_the_new_tokens(config, tmp_path):
    source = save_tiny(tmp_path / "base", chat_template=None, eos_token_id=0)
    tokenizer = tiny_tokenizer(None)
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(source)
    (source / "tokenizer.model").write_bytes(b"")
    config |= {"model.name_or_path": source, "model.chat_template": "chatml", "model.new_tokens": ["<yes>"]}
    export = train(config | {"training.train_iters": 1}).model_dir

    def read(name):
        return json.loads((export / f"{name}.json").read_text())

    assert read("tokenizer_config")["eos_token"] == "<|im_end|>" and read("config")["eos_token_id"] == 2
    assert read("generation_config")["eos_token_id"] == [2, 0] and read("added_tokens") == {
        "<yes>": VOCABULARY
    }
    assert AutoTokenizer.from_pretrained(export)("<yes><|im_end|>")["input_ids"] == [VOCABULARY, 2]


def test_control_characters_in_names_and_answers_are_shown_escaped(config, tmp_path, capsys):
    source = shutil.copytree(config["model.name_or_path"], tmp_path / "m\x1b[2J")
    config |= {"model.name_or_path": source, "output_dir": tmp_path / "run\x9b\x07", "training.epochs": 25}
    run = train(config | {"data.source": one_chat(tmp_path / "one.jsonl", "\x1b]0")}).output_dir
    assert command("train", *arguments(config | {"data.source": "no\x1b[1m.jsonl"})) == 2
    assert command("export", run, "--to", tmp_path / "to\x08") == 0
    assert command("chat", run, "--prompt", "up?") == 0
    said = "".join(capsys.readouterr())
    assert said.replace("\n", "").isprintable()
    assert all(shown in said for shown in (r"m\x1b[2J", r"run\x9b\x07", r"no\x1b[1m", "\\x1b]0\n"))
