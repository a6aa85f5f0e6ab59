"""Templates and processors load by name from a mirror of the Hub that serves files and lists none."""

import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants
from transformers import AutoTokenizer, ByT5Tokenizer

from hp_data import DataError, adapt_tokenizer
from hp_data_vlm import Media, MediaConfig
from hp_testkit import vision


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return vision.save_tiny_vlm(tmp_path_factory.mktemp("model"), "qwen2_5_vl")


@pytest.fixture(autouse=True)
def fetched(model, tmp_path, monkeypatch):
    """Serve `model` as owner/tiny, and give the names of the files that are downloaded."""
    names = []

    class Mirror(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = model / self.path.split("/", 5)[-1]
            found = self.path.startswith("/owner/tiny/resolve/") and file.is_file()
            content = file.read_bytes() if found else b""
            self.send_response(200 if found else 404)
            self.send_header("Content-Length", str(len(content)))
            if found:
                self.send_header("X-Repo-Commit", "a" * 40)
                self.send_header("ETag", sha256(content).hexdigest())
            self.end_headers()
            if found and self.command == "GET":
                names.append(file.name)
                self.wfile.write(content)

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        # huggingface_hub reads its environment variables once, when it is imported.
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield names
        server.shutdown()


def test_a_chat_template_is_taken_from_a_named_model(model, fetched, monkeypatch):
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        adapt_tokenizer(tokenizer := ByT5Tokenizer(), chat_template="owner/tiny")
        assert tokenizer.chat_template == AutoTokenizer.from_pretrained(model).chat_template
    assert "tokenizer.json" in fetched and "model.safetensors" not in fetched


def test_a_named_models_processor_loads_and_can_be_changed(model, fetched, monkeypatch):
    config = MediaConfig(max_image_tokens=4, video_frames=2)
    expected = Media(model, config)
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        found = Media("owner/tiny", config)
        assert (found.settings, found.edited_files) == (expected.settings, expected.edited_files)
        assert found.tokenizer.chat_template == expected.tokenizer.chat_template
    assert "tokenizer.json" in fetched and "model.safetensors" not in fetched


def test_a_name_that_the_mirror_lacks_is_refused():
    with pytest.raises(DataError, match="owner/none"):
        adapt_tokenizer(ByT5Tokenizer(), chat_template="owner/none")
    with pytest.raises(DataError, match="owner/none"):
        Media("owner/none")
