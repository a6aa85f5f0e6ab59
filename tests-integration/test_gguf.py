"""The GGUF export, as far as it can be checked without llama.cpp; test_serving.py has the rest."""

import json
import shutil

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM

from hp_models.gguf.modelfile import modelfile
from hp_testkit import oracle
from hp_trainer import InputError, Trainer
from runs import command, nested, train


def test_transformers_reads_a_checkpoint_back_and_the_modelfile_has_the_runs_prompt(config, tmp_path):
    run, keys = config["output_dir"], {"data.system": "Be brief.", "model.new_tokens": ["<new>"]}
    train(config | keys | {"checkpoint.export": False})
    assert command("export", run, "--to", tmp_path / "gguf", "--format", "gguf") == 0
    assert command("export", run, "--to", tmp_path / "hf") == 0
    assert sorted(file.name for file in (tmp_path / "gguf").iterdir()) == [
        "Modelfile",
        "README.md",
        "model.gguf",
    ]
    found, ids = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "gguf", gguf_file="model.gguf"),
        torch.arange(240, 260),
    )
    torch.testing.assert_close(found(ids[None]).logits, oracle.load(tmp_path / "hf")(ids[None]).logits)
    text, fields = (
        (tmp_path / "gguf/Modelfile").read_text(),
        gguf.GGUFReader(tmp_path / "gguf/model.gguf").fields,
    )
    assert 'SYSTEM """Be brief."""' in text and 'PARAMETER stop "<|im_end|>"' in text
    assert fields["tokenizer.ggml.tokens"].contents()[-1] == "<new>"
    assert fields["tokenizer.ggml.eos_token_id"].contents() == 2
    assert command("export", run, "--to", tmp_path / "gguf", "--format", "gguf") == 2


@pytest.mark.parametrize(
    ("family", "changes", "words", "said"),
    [
        ("gpt2", {}, [], "cannot write a gpt2"),
        ("llama", {"hidden_act": "gelu"}, [], "the activation gelu"),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4}}, [], "yarn"),
        ("llama", {"chat_template": "{{ messages[-1].content * 2 }}"}, [], "Ollama's language"),
        ("llama", {}, ["--quantize", "q4_k_m"], "needs llama-quantize"),
    ],
)
def test_what_would_not_convert_is_refused_without_its_weights(
    family, changes, words, said, models, tmp_path, capsys, monkeypatch
):
    shutil.copytree(
        models(family), folder := tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    settings = json.loads((folder / "config.json").read_text()) | changes
    if "chat_template" in settings:
        (folder / "chat_template.jinja").write_text(settings.pop("chat_template"))
    (folder / "config.json").write_text(json.dumps(settings))
    monkeypatch.setenv("PATH", "")
    assert command("export", folder, "--to", tmp_path / "out", "--format", "gguf", *words) == 2
    assert said in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_template_that_moves_the_system_prompt_gets_a_note():
    def render(turns):
        system = [content for role, content in turns if role == "system"]
        *earlier, last = (content for role, content in turns if role != "system")
        return "".join(f"[{text}]" for text in [*earlier, "".join([*system, last])])

    assert modelfile(render, "Hi", [])[1] == [
        "in Ollama, the prompt after the turns system, user, assistant, user differs from the chat template's"
    ]
    with pytest.raises(InputError):
        modelfile(lambda turns: str(len(turns)), None, [])


def test_a_run_with_mapped_columns_converts_and_samples_from_a_string(config, tmp_path):
    (table := tmp_path / "tickets.csv").write_text("Staff Request,Team\nIt leaks.,Facilities\n")
    config |= {"data.source": table, "data.columns": {"user": "Staff Request", "assistant": "Team"}}
    train(config)
    assert command("export", config["output_dir"], "--to", tmp_path / "gguf", "--format", "gguf") == 0
    prompts = ["It leaks.", {"Staff Request": "It leaks.", "Team": "IT"}]
    (from_text,), (from_record,) = Trainer(nested(config)).sample(prompts, max_new_tokens=1)
    assert from_text.prompt_ids == from_record.prompt_ids
