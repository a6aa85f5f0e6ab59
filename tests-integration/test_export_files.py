"""What an export takes from its source, who may write it, and what an adapter remembers of its base."""

import json
import shutil
import stat
import warnings
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch
from peft import PeftModel

from hp_models import ModelSource, OutputFolder
from hp_testkit import oracle
from hp_trainer import InputError, Trainer
from runs import command, nested, train

CODE = {
    "network.py": "from .layers import Block\n",
    "layers.py": "from .rope import turn\n",
    "rope.py": "",
    "words.py": "FILES = {'vocab_file': 'own.tiktoken'}\n",
    "own.tiktoken": "",
}
PRIVATE = (
    *("push.py", "tokenizer_ideas.md", "tokenizer.json.bak", "vocab.csv", "churn.model"),
    *("chat_template.old", "my_processor_config.json", "additional_chat_templates/todo.txt"),
)


def files_in(folder):
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}


def test_an_export_takes_only_the_models_files_and_keeps_private_ones_private(models, config, tmp_path):
    source = shutil.copytree(models(), tmp_path / "source")
    settings = json.loads((source / "config.json").read_text())
    settings["auto_map"] = {"AutoModelForCausalLM": "network.Net", "AutoTokenizer": ["words.Words", None]}
    (source / "config.json").write_text(json.dumps(settings))
    (source / "additional_chat_templates").mkdir()
    for name, text in CODE.items():
        (source / name).write_text(text)
    needed = files_in(source)
    for name in PRIVATE:
        (source / name).write_text("a secret")
    for name in ("layers.py", "chat_template.jinja"):
        (source / name).chmod(0o400)
    keys = {"model.name_or_path": source, "lora.rank": 2, "data.system": "Be brief."}
    Trainer(nested(config | keys)).export(export := tmp_path / "export")
    own = {name for name in files_in(export) if not name.startswith("adapter/")}
    assert own == needed | {"README.md", ".hp_manifest.json"}
    assert not files_in(export / "adapter") & set(PRIVATE)
    for name in ("layers.py", "adapter/layers.py", "chat_template.jinja"):
        assert stat.S_IMODE((export / name).stat().st_mode) == 0o600


@pytest.mark.parametrize("exists", [False, True])
def test_a_second_export_to_one_folder_is_told_that_it_is_in_use(
    exists, config, tmp_path, capsys, monkeypatch
):
    run, to = train(config | {"training.train_iters": 1}).output_dir, tmp_path / "exports" / "one"
    if exists:
        to.mkdir(parents=True)
    trainer, written, go_on, commit = Trainer(nested(config)), Event(), Event(), OutputFolder.commit

    def late_commit(folder):
        if not written.is_set():
            written.set()
            assert go_on.wait(60)
        commit(folder)

    monkeypatch.setattr(OutputFolder, "commit", late_commit)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(command, "export", run, "--to", to)
        try:
            assert written.wait(60)
            for words in ([], ["--format", "gguf"]):
                assert command("export", run, "--to", to / ".." / "one", *words) == 2
                assert "is in use" in capsys.readouterr().err
            with pytest.raises(InputError, match="is in use"):
                trainer.export(to)
        finally:
            go_on.set()
        assert first.result() == 0
    assert files_in(to.parent) == {f"one/{name}" for name in files_in(run / "model")}
    assert (to / "model.safetensors").read_bytes() == (run / "model/model.safetensors").read_bytes()


def test_an_adapter_goes_on_from_the_quantized_base_that_it_was_trained_on(config, tmp_path):
    run = train(config | {"model.quantization": "nf4", "lora.rank": 2, "training.train_iters": 1}).output_dir
    merged, adapter = oracle.weights_of(oracle.load(run / "model")), run / "adapter"

    def continued(name, keys):
        Trainer(nested(config | {"model.name_or_path": adapter} | keys)).export(tmp_path / name)
        return oracle.weights_of(oracle.load(tmp_path / name))

    torch.testing.assert_close(continued("same", {}), merged)
    assert ModelSource(str(tmp_path / "same/adapter")).continued.quantization == "nf4"
    with warnings.catch_warnings(action="error", category=UserWarning):
        plain = PeftModel.from_pretrained(oracle.load(config["model.name_or_path"]), adapter)
    unrounded = oracle.weights_of(plain.merge_and_unload())
    torch.testing.assert_close(continued("plain", {"model.quantization": "none"}), unrounded)
    assert any(not torch.allclose(unrounded[name], merged[name], atol=1e-3) for name in merged)
