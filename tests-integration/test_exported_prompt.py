"""Plain transformers prompts an export as it was trained, and so does the next run."""

import json
import shutil

import gguf
import pytest
from transformers import AutoProcessor, AutoTokenizer

import hp_vlm_sft
from hp_models import ModelSource, PromptDefaults
from hp_testkit import oracle, vision
from hp_testkit.tiny import CHATML, VOCABULARY, save_tiny, tiny_tokenizer
from hp_trainer import Trainer
from hp_trainer.checkpoint import checksums
from runs import command, nested, train

SYSTEM = 'Answer as {{ "Ada" }} would.\nUse \\ and 🙂.'
MOODY = "{{ mood | default('plain') }}{{ '!' if loud }}\n" + CHATML
USER = [{"role": "user", "content": "Hi"}]
KEYS = {"data.system": SYSTEM, "model.chat_template_kwargs": {"mood": "calm", "loud": True}}


def prompt(folder, chat=USER, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, **options)


def written(opening, system):
    turns = [("system", system), ("user", "Hi")] if system else [("user", "Hi")]
    text = "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns)
    return f"{opening}\n{text}<|im_start|>assistant\n"


def gguf_fields(source, to):
    assert command("export", source, "--to", to, "--format", "gguf") == 0
    return {name: field.contents() for name, field in gguf.GGUFReader(to / "model.gguf").fields.items()}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A run with LoRA, a system prompt and two variables, on a model that has a second template."""
    folder = tmp_path_factory.mktemp("first")
    model = save_tiny(folder / "base", chat_template={"default": MOODY, "tool_use": "tools " + MOODY})
    keys = {"model.name_or_path": model, "output_dir": folder / "run", "lora.rank": 2}
    keys |= {"data.source": oracle.write_chats(folder / "chats.jsonl", oracle.make_chats(2))}
    return train(keys | KEYS | {"checkpoint.export_every_epochs": 1, "training.precision": "fp32"}).output_dir


def test_every_export_assumes_what_training_did_unless_its_caller_says_otherwise(first, tmp_path, capsys):
    assert command("export", first, "--to", tmp_path / "again") == 0
    assert "the system prompt is stored" in capsys.readouterr().err
    for folder in (first / "model", first / "adapter", first / "exports/epoch_1", tmp_path / "again"):
        assert prompt(folder) == written("calm!", SYSTEM)
        assert prompt(folder, chat_template="tool_use") == "tools " + written("calm!", SYSTEM)
        own = [{"role": "system", "content": "Own."}, *USER]
        assert prompt(folder, own, loud=False) == written("calm", "Own.")
        assert ModelSource(str(folder)).prompt_defaults() == PromptDefaults(*KEYS.values())
    template = gguf_fields(first, tmp_path / "gguf")["tokenizer.chat_template"]
    assert prompt(first / "model", chat_template=template) == written("calm!", SYSTEM)


@pytest.mark.parametrize(
    ("folder", "keys", "opening", "system"),
    [
        ("adapter", {}, "calm!", SYSTEM),
        ("model", {"data.system": "Two.", "model.chat_template_kwargs": {"loud": False}}, "calm", "Two."),
        ("model", {"data.system": ""}, "calm!", None),
        ("model", {"data.tool_format": "hermes"}, "calm!", SYSTEM),
    ],
)
def test_the_next_run_inherits_them_and_its_export_replaces_them(
    folder, keys, opening, system, first, config
):
    trainer = Trainer(nested(config | keys | {"model.name_or_path": first / folder}))
    (sample,) = trainer.encode([{"messages": [*USER, {"role": "assistant", "content": "Ok"}]}])
    assert tiny_tokenizer().decode(sample.input_ids).startswith(written(opening, system))
    trainer.export(export := config["output_dir"])
    assert prompt(export) == written(opening, system)
    assert (export / "chat_template.jinja").read_text().count("Ada") == (system == SYSTEM)


def test_an_earlier_releases_card_is_inherited_and_the_records_own_variables_are_exported(
    models, config, chats, tmp_path, capsys
):
    old = shutil.copytree(models(chat_template=MOODY), tmp_path / "old")
    (old / "README.md").write_text(f"---\nsystem_prompt: {json.dumps(SYSTEM)}\n---\n")
    rows = [{"messages": chat, "chat_template_kwargs": {"mood": "glad"}} for chat in chats[:2]]
    config |= {"model.name_or_path": old, "data.source": rows}
    assert prompt(train(config).model_dir) == written("glad", SYSTEM)
    assert capsys.readouterr().err.count("the system prompt is stored") == 1


def test_a_run_and_its_model_chat_alike(first, capsys):
    def answer(folder, *keys):
        assert command("chat", folder, "--prompt", "Hi", "generation.max_new_tokens=6", *keys) == 0
        return capsys.readouterr().out

    assert answer(first) == answer(first / "model") != answer(first / "model", "data.system=Other.")


def test_an_earlier_releases_checkpoint_gets_its_variables_and_a_template_for_llama_cpp(first, tmp_path):
    run = shutil.copytree(first, tmp_path / "run")
    (file,) = run.glob("checkpoints/*/state.json")
    state, sums = json.loads(file.read_text()), file.with_name(checksums.FILE)
    edits = state["run"]["tokenizer_edits"]
    del edits["template_kwargs"], edits["printed_tokens"]
    hermes = "{% if false %}{{ dict(turn.fields, role=turn.role, content=turn.text) }}{% endif %}"
    edits["chat_template"] = hermes + "{%- set tools = none -%}\n{{ '' }}" + MOODY
    file.write_text(json.dumps(state))
    sums.write_text(json.dumps(json.loads(sums.read_text()) | checksums.of([file])))
    assert command("export", run, "--to", tmp_path / "model") == 0
    assert prompt(tmp_path / "model") == written("calm!", SYSTEM)
    assert "dict(" not in (tmp_path / "model/chat_template.jinja").read_text()


def test_a_processor_assumes_the_system_prompt_wherever_its_template_lies(config, tmp_path):
    model = vision.save_tiny_vlm(tmp_path / "vlm", "idefics3")
    template = (model / "chat_template.jinja").read_text()
    (model / "chat_template.jinja").unlink()
    (model / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    config |= {"model.name_or_path": model, "data.system": SYSTEM}
    Trainer(nested(config), app=hp_vlm_sft.APP).export(tmp_path / "one")
    config |= {"model.name_or_path": tmp_path / "one", "data.system": None}
    Trainer(nested(config), app=hp_vlm_sft.APP).export(tmp_path / "two")
    system = {"role": "system", "content": [{"type": "text", "text": SYSTEM}]}
    user = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hi"}]}
    expected = AutoProcessor.from_pretrained(model).apply_chat_template([system, user])
    assert SYSTEM in expected
    assert AutoProcessor.from_pretrained(tmp_path / "two").apply_chat_template([user]) == expected


def test_special_tokens_that_were_learned_are_printed_and_the_templates_are_not(config, tmp_path):
    model, tokenizer = save_tiny(tmp_path / "tagged", vocab_size=VOCABULARY + 3), tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["[[b]]", "<|listed|>", "<|unused|>"]})
    tokenizer.save_pretrained(model)
    config |= {"model.name_or_path": model, "model.new_tokens": ["<|listed|>"], "lora.rank": 2}
    config |= {"data.source": [{"question": "Hi", "answer": "[[b]]Ok"}], "data.train_on": "all"}
    run = train(config).output_dir
    Trainer(nested(config | {"model.name_or_path": run / "adapter"})).export(tmp_path / "next")
    text = "<|im_start|>[[b]]a<|listed|><|unused|><|im_end|>"
    for folder in (run / "model", run / "adapter", tmp_path / "next"):
        exported = AutoTokenizer.from_pretrained(folder)
        assert exported.encode(text) == tokenizer.encode(text)
        assert exported.decode(exported.encode(text), skip_special_tokens=True) == "[[b]]a<|listed|>"
    kinds = gguf_fields(model, tmp_path / "gguf")["tokenizer.ggml.token_type"]
    hidden = [number for number, kind in enumerate(kinds) if kind == gguf.TokenType.CONTROL]
    assert set(tokenizer.encode("<|im_start|><|im_end|>")) <= set(hidden) and max(hidden) < VOCABULARY


def test_a_trainer_exports_what_nearly_all_its_records_were_prompted_with(config, tmp_path):
    row = {"prompt": "q", "completion": "a", "chat_template_kwargs": {"mood": "glad"}}
    trainer = Trainer(nested(config | {"model.chat_template": "{{ mood }}" + CHATML}))
    trainer.forward_backward(trainer.encode([row, *[row | {"system": "Be brief."}] * 9]))
    # These are never trained on, and so change nothing.
    trainer.logprobs(trainer.encode([row | {"system": "Be long."}] * 200)[:1])
    trainer.export(tmp_path / "out")
    chat = [{"role": "user", "content": "q"}]
    text = AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(chat, tokenize=False)
    assert text.startswith("glad<|im_start|>system\nBe brief.")
