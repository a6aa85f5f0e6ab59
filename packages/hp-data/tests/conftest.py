"""A web server and a stand-in for the Hub, both on this machine."""

import functools
import gc
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem


@pytest.fixture(autouse=True)
def _no_finalizer_at_the_recursion_limit(request):
    """An earlier test's garbage would raise there, whenever a collection happens to fall so deep."""
    if "nested" in request.node.name or "deep" in request.node.name:
        gc.collect()


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{running.server_port}"
        running.shutdown()


@pytest.fixture
def memory():
    system = fsspec.filesystem("memory")
    yield system
    system.store.clear()
    system.pseudo_dirs[:] = [""]


class Hub(MemoryFileSystem):
    def resolve_path(self, path):
        _, _, owner, name, inside = path.split("/", 4)
        name, _, revision = name.partition("@")
        return SimpleNamespace(repo_id=f"{owner}/{name}", path_in_repo=inside, revision=revision)


@pytest.fixture
def commits():
    """The commits of the Hub's data sets, of which the last is the newest."""
    return ["a" * 40]


@pytest.fixture
def hub_folder(commits, memory, tmp_path, monkeypatch):
    """A function that puts a folder on the Hub, and returns its id."""

    def publish(folder):
        memory.put(f"{folder}/", f"/datasets/me/set@{commits[0]}", recursive=True)
        monkeypatch.setenv("HP_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(fsspec, "url_to_fs", lambda address: (Hub(), address.removeprefix("hf:/")))
        monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, **__: folder / name)
        monkeypatch.setattr(
            "huggingface_hub.HfApi.dataset_info", lambda *_, **__: SimpleNamespace(sha=commits[-1])
        )
        return "me/set"

    return publish
