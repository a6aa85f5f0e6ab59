"""Models by name, from a small Hub on this machine."""

import json
import shutil
import sys
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from hp_models import ModelError, ModelSource, PretrainedLoader, build_model, export_model
from hp_models.io.tensor_files import write_safetensors
from hp_testkit import oracle
from hp_testkit.tiny import CHATML, save_tiny, tiny_model

NAME, OLD, NEW = "owner/tiny", "a" * 40, "b" * 40
pytestmark = pytest.mark.filterwarnings("error::UserWarning:hp_models")


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.refs, self.requests = root, {"main": NEW, "v1": OLD}, []
        self.mirror = False  # A mirror has no API, and answers with bare 404s.
        self.failing = {}  # the status for each path that contains the key


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path))
        for part, status in hub.failing.items():
            if part in path:
                return self.answer(status, {"X-Error-Message": "come back tomorrow"})
        _, _, _, kind, revision, name = f"{path.removeprefix('/api/models')}/".split("/", 5)
        commit, name = hub.refs.get(revision, revision), name.strip("/")
        folder = hub.root / commit
        if path.startswith("/api/"):
            if hub.mirror or kind != "tree":
                return self.answer(404, {})
            files = [str(file.relative_to(folder)) for file in (folder / name).rglob("*") if file.is_file()]
            tree = [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in files]
            return self.answer(200, {}, json.dumps(tree).encode())
        if not (folder / name).is_file():
            code = "EntryNotFound" if folder.exists() else "RevisionNotFound"
            return self.answer(404, {} if hub.mirror else {"X-Error-Code": code, "X-Repo-Commit": commit})
        content = (folder / name).read_bytes()
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": sha256(content).hexdigest()}, content)

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("saved"))


@pytest.fixture
def hub(saved, tmp_path, monkeypatch):
    with Hub(tmp_path / "repository") as server:
        server.main = shutil.copytree(saved, server.root / NEW)
        endpoint = f"http://127.0.0.1:{server.server_port}"
        # huggingface_hub reads HF_ENDPOINT and HF_HOME once, when it is imported.
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        (tmp_path / "disk").mkdir()
        (tmp_path / "cache").symlink_to(tmp_path / "disk")  # as it often is on a cluster
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
        monkeypatch.setattr(sys, "path", list(sys.path))
        monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def store_weights(folder, form):
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    (folder / "model.safetensors").unlink()
    if form == "shards":
        write_safetensors(tensors.items(), folder, shard_bytes=30_000)
    elif form == "named":
        write_safetensors(tensors.items(), folder, stem="own")
        edit(folder / "config.json", transformers_weights="own.safetensors")
    else:
        torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=form == "bin")


def loaded(source):
    model = build_model(source.config, trust_remote_code=source.trust_remote_code)
    loader, weights = PretrainedLoader(source, model), {}
    loader.load(weights.__setitem__, buffers_of=model)
    torch.testing.assert_close(weights, oracle.weights_of(tiny_model("llama")), rtol=0, atol=0)
    return loader


def exported(source, folder):
    export_model(loaded(source), [], {}.__getitem__, folder)
    return files_in(folder)


def files_in(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("mirror", [False, True])
def test_every_served_file_reaches_the_export_and_weights_come_last(mirror, hub, tmp_path):
    hub.mirror = mirror
    (hub.main / "additional_chat_templates").mkdir()
    names = ["LICENSE", "NOTICE", "additional_chat_templates/tool_use.jinja", "preprocessor_config.json"]
    for name in names if mirror else [*names, "LICENSE-MODEL", "additional_chat_templates/own.jinja"]:
        (hub.main / name).write_text("{}")
    served = files_in(hub.main)
    (hub.main / "training_log.bin").write_text("")

    source = ModelSource(NAME)
    assert source.revision == NEW
    assert source.tokenizer.chat_template["default"] == CHATML
    assert not [path for _, path in hub.requests if path.endswith((".safetensors", ".bin", ".index.json"))]
    assert exported(source, tmp_path / "export") == served


@pytest.mark.parametrize("mirror", [False, True])
def test_a_tag_is_pinned_to_its_commit_even_if_it_moves(mirror, hub):
    hub.mirror = mirror
    shutil.move(hub.main, hub.root / OLD)
    save_tiny(hub.main, "qwen2")
    source = ModelSource(NAME, revision="v1")
    hub.refs["v1"] = NEW
    assert source.revision == OLD
    loaded(source)


@pytest.mark.parametrize(
    ("form", "filled_by", "mirror", "offline"),
    [
        ("shards", "hp", False, True),
        ("shards", "hp", True, False),
        ("bin", "hp", True, True),
        ("old bin", "transformers", True, False),
        ("bin", "transformers", False, True),
        ("named", "transformers", False, False),
    ],
)
def test_a_cached_model_loads_without_the_hub(form, filled_by, mirror, offline, hub, tmp_path, monkeypatch):
    hub.mirror = mirror
    store_weights(hub.main, form)
    if filled_by == "hp":
        ModelSource(NAME).weights_digest()
    else:
        AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
    hub.failing = {"/": 503}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    for revision in (None, NEW):
        hub.requests.clear()
        if offline:
            source = ModelSource(NAME, revision=revision)
        else:
            with pytest.warns(UserWarning, match="503.*come back tomorrow"):
                source = ModelSource(NAME, revision=revision)
        assert (source.revision, source.tokenizer.chat_template) == (NEW, CHATML)
        exported(source, tmp_path / "export")
        assert len(hub.requests) <= (0 if offline else 2)
        oracle.load(tmp_path / "export")


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("status", [429, 503])
def test_a_server_error_is_never_taken_for_an_absent_file(status, mirror, hub):
    hub.mirror, hub.failing = mirror, {"chat_template.jinja": status}
    with pytest.raises(ModelError, match=rf"chat_template.jinja.*{status}.*come back tomorrow"):
        ModelSource(NAME)
    # The files that did arrive must not pass for the whole model.
    hub.failing = {"/": status}
    with pytest.raises(ModelError, match=rf"{status}.*come back tomorrow"):
        ModelSource(NAME)
    hub.failing = {"model.safetensors": status}
    source = ModelSource(NAME)
    assert source.tokenizer.chat_template == CHATML
    with pytest.raises(ModelError, match=rf"model.safetensors.*{status}.*come back tomorrow"):
        source.weights_digest()


def test_a_failed_listing_and_a_failed_licence_only_warn(hub, tmp_path):
    (hub.main / "LICENSE").write_text("")
    hub.failing = {"/api/": 500, "LICENSE": 502}
    with pytest.warns(UserWarning, match="502"), pytest.warns(UserWarning, match="500"):
        source = ModelSource(NAME)
    hub.failing = {}
    assert exported(source, tmp_path / "export") == files_in(hub.main)


@pytest.mark.parametrize(
    ("failing", "revision", "said"),
    [
        ({"/": 401}, None, r"(?s)401 Unauthorized: come back tomorrow.*hf auth login"),
        ({"/": 403}, None, "403 Forbidden: come back tomorrow"),
        ({}, "v2", r"(?s)revision v2.*404.*model.revision"),
        ({"tokenizer.json": 404}, None, "tokenizer.json.*404"),  # The listing has it.
    ],
)
def test_an_error_gives_the_servers_answer(failing, revision, said, hub):
    hub.failing = failing
    with pytest.raises(ModelError, match=said):
        ModelSource(NAME, revision=revision)


def test_offline_with_an_empty_cache_says_so(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE"):
        ModelSource(NAME)


@pytest.mark.parametrize("mirror", [False, True])
def test_remote_code_comes_with_its_imports_and_its_tokenizers_files(mirror, hub, tmp_path):
    hub.mirror = mirror
    code = {
        "base.py": "from transformers import LlamaConfig as Config, LlamaForCausalLM as Model",
        "settings.py": "from .base import Config\nclass Own(Config):\n    model_type = 'own'",
        "network.py": "from .base import Model\nfrom .settings import Own\n"
        "class Net(Model):\n    config_class = Own",
        "words.py": "from transformers import PreTrainedTokenizerFast as Base\nclass Words(Base):\n"
        "    vocab_files_names = {'rules_file': 'own.rules'}\n"
        "    def __init__(self, rules_file, **kwargs):\n"
        "        super().__init__(**kwargs)\n        self.rules = open(rules_file).read()",
        "own.rules": "found",
    }
    for name, text in code.items():
        (hub.main / name).write_text(text)
    classes = {"AutoConfig": "settings.Own", "AutoModelForCausalLM": "network.Net"}
    edit(hub.main / "config.json", model_type="own", auto_map=classes)
    tokenizer = {"AutoTokenizer": [None, "words.Words"]}
    edit(hub.main / "tokenizer_config.json", tokenizer_class="Words", auto_map=tokenizer)

    with pytest.raises(ModelError, match="trust_remote_code"):
        ModelSource(NAME)
    source = ModelSource(NAME, trust_remote_code=True)
    assert source.tokenizer.rules == "found"
    assert exported(source, tmp_path / "export") == files_in(hub.main)


def test_a_built_in_tokenizer_gets_its_files_of_any_name(hub, tmp_path):
    hub.mirror = True
    (hub.main / "tokenizer.json").unlink()
    (hub.main / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PhobertTokenizer"}))
    (hub.main / "vocab.txt").write_text("ab 1\nc 1\nd 1\n")
    (hub.main / "bpe.codes").write_text("a b</w> 1\n")
    source = ModelSource(NAME)
    assert source.tokenizer.tokenize("ab") == ["ab"]
    assert exported(source, tmp_path / "export") == files_in(hub.main)


def test_the_tokenizer_class_is_the_one_that_transformers_chooses_by_name(hub):
    name = "deepseek-ai/deepseek-coder-tiny"
    edit(hub.main / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert type(ModelSource(name).tokenizer) is type(AutoTokenizer.from_pretrained(name))


def test_the_digest_of_cached_weights_needs_no_reading(hub, tmp_path):
    expected = ModelSource(str(hub.main)).weights_digest()
    source = ModelSource(NAME)
    # With Xet, a blob is itself a link into a store that all models share.
    blob = source.weight_files[0].resolve()
    blob.rename(tmp_path / "shared").write_text("not to be read")
    blob.symlink_to(tmp_path / "shared")
    assert source.weights_digest() == expected


@pytest.mark.parametrize("mirror", [False, True])
def test_a_repository_of_an_adapter_alone_leads_to_its_base_offline_too(mirror, hub, saved, monkeypatch):
    hub.mirror = mirror
    shutil.rmtree(hub.main)
    adapted = get_peft_model(oracle.load(saved), LoraConfig(r=2, target_modules=["v_proj"]))
    adapted.save_pretrained(hub.main)
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        source = ModelSource(NAME)
        assert (source.asked_for, source.folder) == ((NAME, NEW), saved)
        assert source.continued.targets == [f"model.layers.{n}.self_attn.v_proj" for n in (0, 1)]
