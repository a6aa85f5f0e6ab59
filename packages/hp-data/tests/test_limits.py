"""Input past a limit is refused before it is held or stored whole."""

import gzip
import threading
import tracemalloc
import zipfile
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from loading import said

from hp_data import DataError

MB = 1 << 20


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("d.jsonl.gz", b'{"text": "'),
        ("d.jsonl.gz", b'{"text": "a"}\n{"text": "'),
        ("d.json.gz", b'[{"text": "'),
        ("d.csv.gz", b"prompt,completion\nq,"),
        ("d.tsv.gz", b'prompt\tcompletion\nq\t"'),
        ("d.txt.gz", b""),
    ],
)
def test_a_line_of_gigabytes_is_not_read_to_its_end(name, head, tmp_path):
    (tmp_path / name).write_bytes(gzip.compress(head) + gzip.compress(b"a" * 4 * MB) * 1000)
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=r"line \d: the record is over the limit of 16,777,216"):
            said(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 300 * MB
    finally:
        tracemalloc.stop()


def test_an_archive_that_unpacks_to_far_more_than_data_does_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("hp_data.sources.limits.ANY_RATIO_BELOW", MB)
    with zipfile.ZipFile(tmp_path / "d.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("d.txt", b"a" * 2 * MB)
    with pytest.raises(DataError, match="over the limit of 200 times its size"):
        said(tmp_path / "d.zip")


@pytest.mark.parametrize(
    ("length", "limit"), [(None, "1,048,576 bytes"), (10**17, "too large to tokenize ahead")]
)
def test_a_download_without_end_is_refused(length, limit, monkeypatch):
    class Endless(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            if length:
                self.send_header("Content-Length", str(length))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            with suppress(OSError):
                for _ in range(200):
                    self.wfile.write(b"a\n" * MB)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("hp_data.sources.remote.MAX_UNSTATED_DOWNLOAD", MB)
    with ThreadingHTTPServer(("127.0.0.1", 0), Endless) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with pytest.raises(DataError, match=limit):
                said(f"http://127.0.0.1:{server.server_port}/d.txt")
        finally:
            server.shutdown()
