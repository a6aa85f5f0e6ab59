"""Streams through the Hub's own client and through plain HTTP, from a server on this machine."""

import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import HfFileSystem, constants
from streamed import draws, in_files, numbered, numbers_in, opened

from hp_data import DataError
from hp_data.streaming import files, shards

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, folder = unquote(urlsplit(self.path).path), self.server.folder
        if "/tree/" in path:
            inside = folder / path.partition(COMMIT)[2].strip("/")
            return self.answer(list(map(self.entry, inside.rglob("*"))))
        if path.startswith("/api/"):
            return self.answer({"id": "me/set", "sha": COMMIT})
        content = (folder / path.partition(f"/resolve/{COMMIT}/")[2]).read_bytes()
        asked = (
            re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "") if self.server.ranges else None
        )
        if not asked:
            return self.answer(content)
        part = content[int(asked[1]) : int(asked[2]) + 1]
        self.answer(part, 206, {"Content-Range": f"bytes {asked[1]}-{asked[2]}/{len(content)}"})

    do_HEAD = do_GET

    def do_POST(self):
        asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        self.answer([self.entry(one) for name in asked if (one := self.server.folder / name).exists()])

    def entry(self, file):
        kind, name = "file" if file.is_file() else "directory", file.relative_to(self.server.folder)
        return {"type": kind, "path": str(PurePosixPath(name)), "size": file.stat().st_size, "oid": "0"}

    def answer(self, content, status=200, headers=()):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for header in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        self.server.count += self.command == "GET" and status == 206
        drops = self.command == "GET" and status == 206 and self.server.count % 4 == 0
        with suppress(OSError):
            self.wfile.write(b"" if self.command == "HEAD" else content[:-1] if drops else content)

    def log_message(self, *_):
        pass


@pytest.fixture
def afar(tmp_path, monkeypatch):
    """It serves tmp_path/set as me/set, and cuts every fourth range short."""
    (folder := tmp_path / "set").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.ranges, server.count = folder, True, 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": server.url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in (settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HP_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(shards, "_LINE_BYTES", 700)
        monkeypatch.setattr(files, "_BLOCK", 300)
        monkeypatch.setattr(files.time, "sleep", lambda _: None)
        HfFileSystem.clear_instance_cache()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
        HfFileSystem.clear_instance_cache()


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".json.gz"])
def test_the_hub_and_the_web_give_the_order_of_the_disk(suffix, afar):
    source = in_files(afar.folder / "data", numbered(range(60)), suffix, count=2)
    assert numbers_in(draws(opened("me/set"))) == numbers_in(draws(opened(source)))
    url = f"{afar.url}/resolve/{COMMIT}/data/p1{suffix}?signature=secret"
    assert numbers_in(draws(dataset := opened(url))) == numbers_in(draws(opened(f"{source}/p1{suffix}")))
    assert "secret" not in dataset.as_json()
    assert afar.count > 4


def test_a_server_without_ranges_is_named(afar):
    in_files(afar.folder / "data", numbered(range(60)), count=1)
    afar.ranges = False
    with pytest.raises(DataError, match=r"p0.jsonl cannot be read.*range requests") as caught:
        opened(f"{afar.url}/resolve/{COMMIT}/data/p0.jsonl?signature=secret")
    assert "secret" not in str(caught.value)
