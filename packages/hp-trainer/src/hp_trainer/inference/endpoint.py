"""Answers from a server with OpenAI's chat API."""

import base64
import io
import json
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from hp_data import Message, Record, as_parts
from hp_sampling import Completion
from hp_trainer.config.schema import Config
from hp_trainer.errors import InputError, TrainingError
from hp_trainer.evaluation.questions import Question
from hp_trainer.trainer.model.preprocessor import Preprocessor

_KEY_VARIABLES = ("HP_API_KEY", "OPENAI_API_KEY")
_AT_ONCE, _TIMEOUT_SECONDS = 4, 600
_BUSY, _PAUSES = (429, 502, 503, 504), (1, 4, 16)


class Endpoint:
    """`url` is the server's root, or ends with /v1. `model` may be left out if it serves only one."""

    def __init__(self, url: str, model: str | None, config: Config, preprocessor: Preprocessor) -> None:
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or parts.username or parts.query:
            raise InputError(
                "--endpoint is no plain http or https address.\n"
                f"Write it as http://127.0.0.1:8080/v1, and put a key in {_KEY_VARIABLES[0]}."
            )
        path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self._url, self._config, self._preprocessor = (
            f"{parts.scheme}://{parts.netloc}{path}",
            config,
            preprocessor,
        )
        self._key = next(filter(None, (os.environ.get(name, "").strip() for name in _KEY_VARIABLES)), None)
        if self._key and not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"the key in {' or '.join(_KEY_VARIABLES)} is not plain text.\nCorrect it.")
        self._model = model or self._only_model()

    def complete(
        self, questions: Sequence[Question], on_completion: Callable[[int, Completion], object]
    ) -> None:
        """Ask every question, and hand on each answer with its index as it comes."""
        if record := next((q.record for q in questions if not q.record.prompt), None):
            raise InputError(
                f"{record.origin}: a server takes turns, and not token ids.\nGive conversations."
            )
        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            asked = {pool.submit(self._complete, question): at for at, question in enumerate(questions)}
            for future in as_completed(asked):
                on_completion(asked[future], future.result())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _only_model(self) -> str:
        try:
            names = [str(entry["id"]) for entry in self._call("models")["data"]]
        except _Refused as error:
            if error.status not in (404, 405, 501):
                raise InputError(str(error)) from None
            names = []
        except (KeyError, TypeError):
            names = []
        if len(names) > 1:
            raise InputError(f"{self._url} serves {', '.join(names[:10])}.\nName one with --endpoint-model.")
        return names[0] if names else "default"

    def _complete(self, question: Question) -> Completion:
        record, keys = question.record, self._config.generation
        variables = {**self._config.model.chat_template_kwargs, **record.template_kwargs}
        request = {
            "model": self._model,
            "messages": [self._message(turn, record) for turn in record.prompt],
            "max_tokens": keys.max_new_tokens,
            "temperature": keys.temperature or 0,
            "top_p": keys.top_p,
        }
        optional = {"tools": record.tools, "chat_template_kwargs": variables}
        try:
            reply = self._call("chat/completions", request | {k: v for k, v in optional.items() if v})
            choice = reply["choices"][0]
            calls = (call["function"] for call in choice["message"].get("tool_calls") or ())
            tagged = [f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls]
            text = "\n".join(filter(None, [choice["message"].get("content"), *tagged]))
        except _Refused as error:
            raise TrainingError(f"{record.origin}: {error}") from None
        except (LookupError, TypeError, AttributeError):
            raise TrainingError(
                f"{record.origin}: the reply of {self._url} holds no answer.\n"
                "Name a server with OpenAI's chat API."
            ) from None
        ids = self._preprocessor.tokenizer.encode(text, add_special_tokens=False)
        reason: Any = "length" if choice.get("finish_reason") == "length" else "stop"
        return Completion(text, ids, [], reason, list(question.prompt.token_ids))

    def _message(self, turn: Message, record: Record) -> dict[str, Any]:
        message = turn.for_template()
        for number, call in enumerate(message.get("tool_calls", ())):
            call.setdefault("id", f"call_{number}")
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        if turn.media and (reader := self._preprocessor.media):
            attachments = (reader.describe(medium, record.origin)[1] for medium in turn.media)
            parts: list[dict[str, Any]] = []
            for part in as_parts(turn.content):
                if part["type"] == "video":
                    raise InputError(
                        f"{record.origin}: OpenAI's chat API takes no video.\nLeave --endpoint out."
                    )
                if part["type"] == "image":
                    image = next(attachments)
                    data = Path(image.path).read_bytes() if image.path else base64.b64decode(image.data or "")
                    part = {"type": "image_url", "image_url": {"url": _data_url(data)}}  # type: ignore[dict-item]
                parts.append(part)
            message["content"] = parts
        return message

    def _call(self, path: str, content: dict[str, Any] | None = None) -> Any:
        body = content and json.dumps(content, default=str).encode()
        request = Request(f"{self._url}/{path}", body or None, {"Content-Type": "application/json"})
        if self._key:  # A redirect must not take it to another host.
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        for pause in (*_PAUSES, None):
            try:
                with urlopen(request, timeout=_TIMEOUT_SECONDS) as reply:
                    return json.load(reply)
            except HTTPError as error:
                if pause is None or error.code not in _BUSY:
                    raise self._refusal(error) from None
                time.sleep(pause)
            except (OSError, HTTPException, ValueError) as error:
                cause = getattr(error, "reason", error)
                raise _Refused(
                    f"{self._url} gives no reply ({cause}).\nStart the server, or correct --endpoint."
                ) from None

    def _refusal(self, error: HTTPError) -> "_Refused":
        said = error.read().decode(errors="replace")
        said = " ".join((said.replace(self._key, "***") if self._key else said).split())[:300]
        fix = (
            f"Put its key in {_KEY_VARIABLES[0]}." if error.code in (401, 403) else "Check the server's log."
        )
        return _Refused(f"{self._url} answers {error.code} ({said}).\n{fix}", error.code)


class _Refused(Exception):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


def _data_url(image: bytes) -> str:
    from PIL import Image  # the `images` extra, which an app that takes media has

    kind = Image.open(io.BytesIO(image)).get_format_mimetype()
    return f"data:{kind};base64,{base64.b64encode(image).decode()}"
