"""An export's model card, and `export --push` against a stand-in for the Hub."""

import json
import shutil
import subprocess
import sys
import threading

import pytest
from huggingface_hub import ModelCard, constants

import hp_post_train
from hp_models import CardContent
from hp_monitor import read_metrics
from hp_testkit import oracle
from hp_testkit.tiny import save_tiny
from hp_trainer import Trainer
from runs import command, nested, train, write_lines
from stand_in_hub import TOKEN, Hub, Repository

NAME = "ada/tuned"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Two epochs of a step each, with LoRA. All that must not be in a card has the word `secret` in it."""
    folder = tmp_path_factory.mktemp("secret")
    base = save_tiny(folder / "tiny-base")
    settings = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(settings | {"_name_or_path": str(folder / "first")}))
    rows = [{"question": f"secret {n}?", "answer": f"secret {n}"} for n in range(10)]
    (folder / "scores.py").write_text("def length(completions, **_):\n    return [*map(len, completions)]\n")
    keys = {"model.name_or_path": base, "output_dir": folder / "run", "lora.rank": 2, "optimizer.lr": 0.03}
    keys |= {"data.source": [write_lines(folder / f"secret{n}.jsonl", rows[n::2]) for n in range(2)]}
    keys |= {"data.system": "A secret.", "model.chat_template_kwargs": {"mood": "secret"}}
    keys |= {"data.eval_fraction": 0.4, "eval.metrics": f"{folder}/scores.py:length", "training.epochs": 2}
    keys |= {"generation.max_new_tokens": 2, "checkpoint.export_every_epochs": 1, "checkpoint.every_steps": 1}
    return train(keys | {"training.precision": "fp32", "metrics.tensorboard": False}).output_dir


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        # huggingface_hub reads most of its variables once, when it is imported.
        settings = {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_TOKEN_PATH": str(tmp_path / "token")}).items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("HP_CACHE", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def card_in(folder):
    return (folder / "README.md").read_text()


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def push(folder, *words):
    return command("export", folder, "--push", NAME, *words)


def test_every_export_has_a_card_of_its_own_step_and_nothing_private(trained, tmp_path):
    assert command("export", trained, "--to", tmp_path / "one", "--step", 1, "optimizer.lr=7") == 0
    assert command("export", trained, "--to", tmp_path / "gguf", "--format", "gguf") == 0
    logged = read_metrics(trained / "metrics.jsonl")
    assert "eval/loss/secret0" in str(logged)
    for folder, step, library in [
        (trained / "model", 2, "transformers"),
        (trained / "adapter", 2, "peft"),
        (trained / "exports/epoch_1", 1, "transformers"),
        (tmp_path / "one/adapter", 1, "peft"),
        (tmp_path / "gguf", 2, "gguf"),
    ]:
        card = ModelCard(text := card_in(folder))
        assert (card.data.library_name, card.data.base_model) == (library, None)
        for name in ("loss", "length"):
            before, after = (logged[at][f"eval/{name}"] for at in (0, step))
            assert f"| `{name}` | {before:.4f} | {after:.4f} |" in text
        for fact in ("`tiny-base`", "SFT with LoRA", "| `optimizer.lr` | `0.03` |", "were held out"):
            assert fact in text
        assert "secret" not in text and "/" not in text


def test_only_a_base_on_the_hub_is_metadata_and_names_stay_text():
    def card(*base, **more):
        return ModelCard(CardContent(*base, **more).text("llama"))

    assert card("owner/tiny", "a" * 40).data.base_model == "owner/tiny"
    assert card("owner/tiny", "a" * 40, from_scratch=True).data.base_model is None
    assert "Base: the local model `a  img  b  # c`\n" in card("owner/a`<img>|b\n\n# c").text
    assert "Base: a local model\n" in card("~").text


@pytest.mark.slow
def test_the_card_has_the_best_step_and_says_what_was_not_held_out(config, chats, tmp_path):
    config |= {"data.eval_source": config["data.source"], "checkpoint.export": "best", "optimizer.lr": 5}
    run = train(config | {"training.eval_steps": 1, "training.epochs": 2}).output_dir
    losses = {step: one["eval/loss"] for step, one in read_metrics(run / "metrics.jsonl").items() if step}
    best, text = min(losses, key=losses.get), card_in(run / "model")
    assert best != max(losses) and f"Step: {best}\n" in text and f"| {losses[best]:.4f} |\n" in text
    assert "**not held out**" in text and "chose its best step" in text


@pytest.mark.slow
def test_scores_on_other_evaluation_data_are_not_compared_or_relabelled(config, tmp_path):
    run = train(config | {"data.eval_source": config["data.source"]}).output_dir
    unseen = write_lines(tmp_path / "unseen.jsonl", [{"question": "New?", "answer": "Yes"}])
    train(config | {"data.eval_source": unseen, "training.epochs": 2})
    assert "were held out" in card_in(run / "model") and "before training" not in card_in(run / "model")
    assert command("export", run, "--to", tmp_path / "early", "--step", 3) == 0
    assert "did not note" in card_in(tmp_path / "early")


@pytest.mark.slow
def test_other_methods_and_a_trainer_have_cards_with_their_own_settings(config, tmp_path):
    Trainer(nested(config)).export(tmp_path / "own")
    assert "custom loop" in (text := card_in(tmp_path / "own")) and "global_batch_size" not in text
    pairs = [{"prompt": "q", "chosen": "a", "rejected": "b"}]
    config |= {"data.source": pairs, "preference.beta": 0.3}
    config |= {"preference.reference": str(config["model.name_or_path"])}
    text = card_in(train(config, app=hp_post_train.APP).model_dir)
    assert "`DPO`" in text and "| `preference.beta` | `0.3` |" in text
    assert "/" not in text and "grpo" not in text


@pytest.mark.slow
def test_an_edited_card_outlasts_a_resume_and_is_not_copied_to_gguf(run, tmp_path, capsys):
    (run / "model/README.md").write_text(edited := "Mine. " + card_in(run / "model"))
    assert command("train", run / "config.yaml", "training.epochs=3") == 0
    assert card_in(run / "model") == edited and "before training | step 3" in card_in(run / "adapter")
    assert "README.md stays" in capsys.readouterr().err
    for folder, has_scores in ((run, True), (run / "model", False), (run / "exports/epoch_3", True)):
        to = tmp_path / f"{folder.name}.out"
        assert command("export", folder, "--to", to, "--format", "gguf") == 0
        assert "Mine" not in card_in(to) and ("step 3" in card_in(to)) == has_scores


def test_a_push_lists_and_then_sends_only_the_export_to_a_private_repository(run, hub, capsys):
    own, said = files_of(run / "model"), []
    for name in ("notes.txt", "vocab.txt", "mine.safetensors"):
        (run / "model" / name).write_text("mine")
    hub.before_write = lambda _: said.append(capsys.readouterr().out)
    assert push(run) == 0
    sent = hub.repositories[NAME].files
    assert hub.repositories[NAME].private and sent.keys() == {*own, ".gitattributes"}
    assert [name for name in own if sent[name] != own[name]] == ["config.json"]
    assert json.loads(own["config.json"]).keys() - json.loads(sent["config.json"]).keys() == {"_name_or_path"}
    for words in (
        *own,
        f"{hub.url}/{NAME}, a new private",
        "the system prompt",
        "Not sent: mine.safetensors",
    ):
        assert words in said[0]


def test_an_adapter_is_sent_without_its_bases_path_and_never_mixed_with_a_model(trained, hub, capsys):
    assert push(trained / "adapter", "--public") == 0
    sent = dict(hub.repositories[NAME].files)
    assert not hub.repositories[NAME].private and "adapter_model.safetensors" in sent
    assert not any(str(trained.parent).encode() in content for content in sent.values())
    assert push(trained, "--public") == 2 and "holds an adapter" in capsys.readouterr().err
    assert hub.repositories[NAME].files == sent


def test_a_push_replaces_the_earlier_model_and_leaves_the_owners_files(run, hub):
    stale = ("model-00001-of-00002.safetensors", "model.safetensors.index.json", "added_tokens.json")
    mine = dict.fromkeys(("notes.md", "LICENSE", "vae.safetensors", "v1/model.safetensors"), b"mine")
    files = mine | dict.fromkeys(stale, b"old") | files_of(run / "exports/epoch_1")
    hub.repositories[NAME] = Repository(True, files)
    assert push(run) == 0
    assert files.keys() == {*mine, *files_of(run / "model")} and b"Step: 2" in files["README.md"]
    files["README.md"] = edited = b"Edited on the Hub. " + files["README.md"]
    assert push(run) == 0 and files["README.md"] == edited
    (run / "model/README.md").write_text("Edited here.")
    assert push(run) == 0 and files["README.md"] == b"Edited here."


@pytest.mark.parametrize(
    ("words", "token", "role", "advice"),
    [
        (["--push", "tuned"], TOKEN, "write", "OWNER/tuned"),
        (["--push", "a/b/c"], TOKEN, "write", "OWNER/NAME"),
        (["--push", "bob/tuned"], TOKEN, "write", "owners: ada, Lab"),
        (["--push", NAME], "", "write", "hf auth login"),
        (["--push", NAME], "hf_Wrong", "write", "hf auth login"),
        (["--push", NAME], TOKEN, "read", "may only read"),
        (["--push", "lab/open"], TOKEN, "write", "Add --public"),
        (["--push", "lab/closed", "--public"], TOKEN, "write", "Leave --public out"),
        (["--public"], TOKEN, "write", "Add --push"),
    ],
)
def test_a_push_is_refused_before_any_work(
    words, token, role, advice, trained, hub, tmp_path, capsys, monkeypatch
):
    hub.repositories, hub.role = {"lab/open": Repository(False), "lab/closed": Repository(True)}, role
    monkeypatch.setenv("HF_TOKEN", token)
    assert command("export", trained, "--to", tmp_path / "out", *words) == 2
    said = "".join(capsys.readouterr())
    assert advice in said and "hf_" not in said
    assert not hub.writes and not (tmp_path / "out").exists()


def test_nothing_is_sent_to_a_repository_that_came_out_public(trained, hub):
    class AllPublic(dict):
        def __setitem__(self, name, repository):
            super().__setitem__(name, Repository(False))

    hub.repositories = AllPublic()
    assert push(trained) == 2 and hub.writes == ["/api/repos/create"]


def test_a_push_fails_if_another_commit_came_in_between(trained, hub):
    hub.repositories[NAME] = Repository(True, files := {})
    hub.before_write = lambda _: files.update({"model-00001-of-00002.safetensors": b"theirs"})
    assert push(trained) == 1 and len(files) == 1


@pytest.mark.slow
def test_a_failed_push_hides_the_token_and_its_advice_sends_the_export(trained, hub, tmp_path, capsys):
    hub.before_write = lambda path: 403 if "commit" in path else None
    to = tmp_path / "out"
    assert push(trained, "--to", to) == 1
    out, err = capsys.readouterr()
    assert "refused for" in err and TOKEN not in out + err
    hub.before_write, own = lambda _: None, files_of(to)
    for name in ("held_out.jsonl", "push.py", "mine.safetensors"):
        (to / name).write_text("mine")
    advice = out.partition("To send that export: ")[2].split()[1:]
    subprocess.run([sys.executable, "-m", "hp_text_sft", *advice], check=True)
    assert hub.repositories[NAME].files.keys() == {*own, ".gitattributes"}
    assert not any(TOKEN.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


@pytest.mark.slow
def test_a_checkpoint_and_gguf_are_pushed_from_a_folder_that_is_then_removed(trained, hub, tmp_path, capsys):
    assert push(trained, "--step", 1) == 0
    files = hub.repositories[NAME].files
    assert files["model.safetensors"] == (trained / "exports/epoch_1/model.safetensors").read_bytes()
    assert push(trained, "checkpoint.export_dtype=bf16") == 0
    assert b"BF16" in files["model.safetensors"] and b"Step: 2" in files["README.md"]
    before = set(files)
    assert push(trained, "--format", "gguf") == 0
    assert files.keys() == {*before, "model.gguf", "Modelfile"}
    assert "Modelfile hold the system prompt" in capsys.readouterr().out
    assert not list((tmp_path / "cache/uploads").iterdir())


def test_an_earlier_releases_run_gets_a_card_unless_its_own_holds_the_system_prompt(run, hub, capsys):
    (run / "model/README.md").unlink()
    assert push(run) == 0 and b"Step: 2" in hub.repositories[NAME].files["README.md"]
    (run / "model/README.md").write_bytes(old := b'---\nsystem_prompt: "A secret."\n---\n')
    assert push(run) == 0 and hub.repositories[NAME].files["README.md"] == old
    assert "shows the system prompt on the front page" in capsys.readouterr().out


@pytest.mark.slow
def test_all_shards_of_a_model_are_sent_and_a_missing_one_is_refused(models, hub, tmp_path, capsys):
    oracle.load(models()).save_pretrained(folder := tmp_path / "shards", max_shard_size="15KB")
    assert push(folder) == 0
    assert hub.repositories[NAME].files == files_of(folder) | {".gitattributes": b""}
    next(folder.glob("model-*")).unlink()
    assert push(folder) == 2 and "lacks model-" in capsys.readouterr().err
