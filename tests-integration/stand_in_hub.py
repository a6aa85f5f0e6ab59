"""A stand-in for the Hub's upload API on 127.0.0.1, for huggingface_hub's own client."""

import json
from base64 import b64decode
from dataclasses import dataclass, field
from hashlib import sha1, sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_MadeUpForTheStandIn"


@dataclass
class Repository:
    private: bool
    files: dict[str, bytes] = field(default_factory=dict)

    @property
    def sha(self):
        return sha1(repr(sorted(self.files.items())).encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.blobs, self.role = {}, {}, "write"
        self.writes = []  # the path of each request that is no GET or HEAD
        self.before_write = lambda path: None  # It may return a status to fail with.


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if (sent := self.headers["Authorization"]) != f"Bearer {TOKEN}":
            return self.answer(401, {"error": f"{sent} is invalid"})
        if path == "/api/whoami-v2":
            access = {"accessToken": {"role": hub.role}}
            return self.answer(200, {"name": "ada", "orgs": [{"name": "Lab"}], "auth": access})
        name, _, file = path.removeprefix("/api/models")[1:].partition("/resolve/")
        if not (repository := hub.repositories.get(name)):
            return self.answer(404, {}, {"X-Error-Code": "RepoNotFound"})
        if file:
            content = repository.files[file.partition("/")[2]]
            headers = {"X-Repo-Commit": repository.sha, "ETag": sha256(content).hexdigest()}
            return self.answer(200, content, headers)
        files = [{"rfilename": file} for file in repository.files]
        info = {"id": name, "private": repository.private, "sha": repository.sha, "siblings": files}
        return self.answer(200, info)

    def do_POST(self):
        hub, path = self.server, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers["Content-Length"]))
        hub.writes.append(path)
        if status := hub.before_write(path):
            return self.answer(status, {"error": f"refused for {self.headers['Authorization']}"})
        if path.startswith("/blobs/"):
            hub.blobs[sha256(body).hexdigest()] = body
            return self.answer(200, {})
        if path.endswith("/commit/main"):
            return self.commit(path.removeprefix("/api/models/").removesuffix("/commit/main"), body)
        asked = json.loads(body)
        if path == "/api/repos/create":
            name = f"{asked['organization']}/{asked['name']}"
            private = asked.get("private") or asked.get("visibility") == "private"
            hub.repositories[name] = Repository(private, {".gitattributes": b""})
            return self.answer(200, {"url": f"{hub.url}/{name}"})
        if path.endswith("/preupload/main"):
            for file in asked["files"]:
                is_large = file["path"].endswith((".safetensors", ".gguf"))
                file |= {"uploadMode": "lfs" if is_large else "regular", "shouldIgnore": False}
        elif path.endswith("/objects/batch"):
            for blob in asked["objects"]:
                blob["actions"] = {"upload": {"href": f"{hub.url}/blobs/{blob['oid']}"}}
        return self.answer(200, asked)

    do_HEAD, do_PUT = do_GET, do_POST

    def commit(self, name, body):
        hub, repository = self.server, self.server.repositories[name]
        header, *changes = map(json.loads, body.splitlines())
        if header["value"].get("parentCommit", repository.sha) != repository.sha:
            return self.answer(412, {"error": "A commit has happened since"})
        for kind, change in ((one["key"], one["value"]) for one in changes):
            if kind == "deletedFile":
                del repository.files[change["path"]]
            else:
                content = hub.blobs[change["oid"]] if kind == "lfsFile" else b64decode(change["content"])
                repository.files[change["path"]] = content
        sha = repository.sha
        return self.answer(200, {"commitUrl": f"{hub.url}/{name}/commit/{sha}", "commitOid": sha})

    def answer(self, status, body, headers=None):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        usual = {"Content-Length": str(len(content)), "Content-Type": "application/json"}
        for key, value in (usual | (headers or {})).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass
