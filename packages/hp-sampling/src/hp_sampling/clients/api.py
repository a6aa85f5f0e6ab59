"""OpenAI's own client, pointed at any server. It sends that server no secret that is meant for another."""

import json
import os
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

import openai

from hp_base import InputError
from hp_sampling.errors import ServerError

_RETRIES, _TIMEOUT_SECONDS, _LARGEST_REPLY = 5, 600, 4 << 20
_PLAIN_HEADERS = {"host", "accept", "accept-encoding", "content-type", "content-length", "user-agent"}


class ApiClient:
    """`url` is the server's root, or ends with /v1. `key_variable` names the key in the environment.

    Errors call the address by its `setting`. A reply may take `seconds`, and have `largest` bytes.
    """

    def __init__(
        self,
        url: str,
        key_variable: str,
        setting: str = "--endpoint",
        *,
        seconds: float | None = _TIMEOUT_SECONDS,
        largest: int = _LARGEST_REPLY,
    ) -> None:
        self._setting, self._largest = setting, largest
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or parts.username or parts.password or parts.query or not url.isprintable():
            raise InputError(
                f"{setting} is no plain http or https address.\n"
                f"Write it as http://127.0.0.1:8080/v1, and put a key in {key_variable}."
            )
        path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self.url, self._key_variable = f"{parts.scheme}://{parts.netloc}{path}", key_variable
        self.is_openai = parts.scheme == "https" and f".{parts.hostname}".endswith(".api.openai.com")
        names = (key_variable, "OPENAI_API_KEY") if self.is_openai else (key_variable,)
        self._key = next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"the key in {' or '.join(names)} is not plain text.\nCorrect it.")
        self._client = openai.OpenAI(
            api_key=self._key or "none",  # Without one, the library takes OpenAI's.
            base_url=self.url,
            max_retries=_RETRIES,
            timeout=openai.Timeout(seconds, connect=5),
            http_client=_Http(self._key, self.is_openai, largest),
        )

    def text(self, path: str, body: dict[str, Any] | None = None, retries: int | None = None) -> str:
        """Return the reply to a POST of `body`, or to a GET without one."""
        try:
            if body is None:
                content = self._client.get(path, cast_to=bytes, options={"max_retries": 2})
            else:
                content = self._client.post(
                    path,
                    cast_to=bytes,
                    body=json.loads(json.dumps(body, default=str)),
                    options={} if retries is None else {"max_retries": retries},
                )
        except openai.APIStatusError as error:
            said = error.response.headers.get("location") or error.response.text
            raise self._refusal(error.status_code, said) from None
        except openai.APIConnectionError as error:
            raise ServerError(
                f"{self.url} gives no reply ({error.__cause__ or error}).\n"
                f"Start the server, or correct {self._setting}."
            ) from None
        except _TooLarge:
            raise ServerError(
                f"the reply of {self.url} is over the limit of {self._largest >> 20} MiB.\n"
                "Name a server that obeys the request's token limit."
            ) from None
        return content.decode(errors="replace")

    def call(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """Return such a reply's JSON object."""
        text = self.text(path, body)
        try:
            reply = json.loads(text)
        except (ValueError, RecursionError):
            reply = None
        if not isinstance(reply, dict):
            raise ServerError(
                f"the reply of {self.url} is no JSON object ({self._quoted(text)}).\n"
                "Name a server with OpenAI's chat API."
            )
        if reply.get("error"):
            raise self._refusal(200, text)
        return reply

    def _refusal(self, status: int, said: str) -> ServerError:
        fix = "Check the server's log."
        if status in (401, 403):
            fix = f"Put its key in {self._key_variable}."
        elif 300 <= status < 400:
            fix = f"If the questions may go there, give that address to {self._setting}."
        return ServerError(f"{self.url} answers {status} ({self._quoted(said)}).\n{fix}", status, said)

    def _quoted(self, said: str) -> str:
        return " ".join((said.replace(self._key, "***") if self._key else said).split())[:300]


class _TooLarge(openai.OpenAIError):
    """The library passes an error of its own class on, and does not try again."""


class _Http(openai.DefaultHttpxClient):
    """It follows no redirect, bounds each reply, and keeps the headers from OpenAI's variables for OpenAI."""

    def __init__(self, key: str, is_openai: bool, largest: int) -> None:
        super().__init__(follow_redirects=False)
        self._key, self._is_openai, self._largest = key, is_openai, largest

    def send(self, request: Any, **options: Any) -> Any:
        if not self._is_openai:
            for name in set(request.headers) - _PLAIN_HEADERS:
                del request.headers[name]
            request.headers.update({"Authorization": f"Bearer {self._key}"} if self._key else {})
        body, options["stream"] = bytearray(), True
        with closing(super().send(request, **options)) as response:
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) > self._largest:
                    raise _TooLarge
        response.headers.pop("content-encoding", None)
        return type(response)(
            response.status_code, headers=response.headers, content=bytes(body), request=request
        )
