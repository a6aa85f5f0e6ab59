"""The routes, and the life of one request from its body to its last chunk."""

import asyncio
import json
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from hp_base import InputError, printable
from hp_sampling.engine.generation import Generation
from hp_sampling.server.access import Listener
from hp_sampling.server.adapters import Adapters
from hp_sampling.server.dispatcher import Dispatcher, Job
from hp_sampling.server.errors import ApiError
from hp_sampling.server.preparing import Preparer
from hp_sampling.server.responses import ApiResponse, Json

_SECONDS_FOR_A_BODY, _MOST_BYTES_OF_NAMES, _DONE = 60, 1 << 16, b"data: [DONE]\n\n"
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def make_app(
    dispatcher: Dispatcher, preparer: Preparer, listener: Listener, adapters: Adapters | None = None
) -> ASGIApp:
    """Return OpenAI's API as an ASGI app, and with `adapters` vLLM's routes for those.

    Whoever owns the engine steps `dispatcher`.
    """
    model, worker = preparer.model, ThreadPoolExecutor(1, "prompts")  # A tokenizer encodes for one thread.
    card = {"object": "model", "created": int(time.time()), "owned_by": "hp", "max_model_len": model.context}

    async def health(_: Request) -> Response:
        return _json({"status": "ok"})

    async def models(request: Request) -> Response:
        listener.check(request.method, request.headers)
        if name := request.path_params.get("name"):
            return _json(card | {"id": name})
        loaded = [
            card | {"id": one, "parent": model.name} for one in list(adapters.loaded if adapters else ())
        ]
        return _json({"object": "list", "data": [card | {"id": model.name}, *loaded]})

    def managing(path: str, change: Callable[[bytes], str]) -> Route:
        async def endpoint(request: Request) -> Response:
            listener.check(request.method, request.headers)
            body = await read_body(request, _MOST_BYTES_OF_NAMES)
            said = await asyncio.wrap_future(worker.submit(change, body))
            return Response(printable(said), media_type="text/plain")

        return Route(path, endpoint, methods=["POST"])

    def generating(path: str, prepare: Callable[[bytes], ApiResponse]) -> Route:
        endpoint = _Generating(dispatcher, listener, worker, prepare, model.max_body_bytes, adapters)
        return Route(path, endpoint, methods=["POST"])

    routes = [
        Route("/health", health),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        generating("/v1/chat/completions", preparer.chat),
        generating("/v1/completions", preparer.completion),
    ]
    if adapters:
        routes.append(managing("/v1/load_lora_adapter", adapters.load))
        routes.append(managing("/v1/unload_lora_adapter", adapters.unload))
    return app_of(routes)


def app_of(routes: Sequence[Route]) -> ASGIApp:
    """Return an app that gives its errors in OpenAI's form."""
    errors = (ApiError, InputError, HTTPException, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, _refusal))


class _Generating:
    """An endpoint that holds its place in the queue until the response is sent, or the client has left."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        listener: Listener,
        worker: Executor,
        prepare: Callable[[bytes], ApiResponse],
        max_bytes: int,
        adapters: Adapters | None,
    ) -> None:
        self._dispatcher, self._listener, self._worker = dispatcher, listener, worker
        self._prepare, self._max_bytes, self._adapters = prepare, max_bytes, adapters

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        self._listener.check(request.method, request.headers)
        _check_size(int(request.headers.get("content-length", 0)), self._max_bytes)
        with self._dispatcher.job() as job, suppress(ClientDisconnect):
            body = await read_body(request, self._max_bytes)
            preparing = job.loop.run_in_executor(self._worker, self._prepare, body)
            leaving = asyncio.ensure_future(receive())  # After the body, only a disconnection can come.
            leaving.add_done_callback(lambda _: self._dispatcher.abandon(job))
            preparing.add_done_callback(lambda _: job.changed.set())
            try:
                await _change_of(job)
                response = preparing.result()
                job.adapter = self._adapters.named(response.body.model) if self._adapters else None
                self._dispatcher.start(job, response.requests, streams=response.streams)
                if response.streams:
                    await _stream(job, response, send)
                else:
                    await _change_of(job)
                    await at_once(response, job.generations)(scope, receive, send)
            finally:
                leaving.cancel()
                preparing.cancel()


async def read_body(request: Request, most: int) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_SECONDS_FOR_A_BODY):
            async for piece in request.stream():
                body += piece
                _check_size(len(body), most)
    except TimeoutError:
        raise ApiError(408, f"the body has not arrived in {_SECONDS_FOR_A_BODY} s.") from None
    return bytes(body)


def _check_size(size: int, most: int) -> None:
    if size > most:
        raise ApiError(413, f"the body is over the limit of {most:,} bytes.\nShorten it.")


def at_once(response: ApiResponse, generations: Sequence[Generation]) -> Response:
    """Return the response with these finished generations. A stream has all its chunks in one piece."""
    if not response.streams:
        return _json(response.whole(generations))
    chunks = [*response.chunks(generations), *response.last_chunks(generations)]
    return Response(_events(chunks) + _DONE, media_type="text/event-stream")


async def _change_of(job: Job) -> None:
    await job.changed.wait()
    job.changed.clear()
    if job.abandoned:
        raise ClientDisconnect
    if job.error:
        raise job.error


async def _stream(job: Job, response: ApiResponse, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        while True:
            await _change_of(job)
            if job.ended and not job.error:
                break
            if events := _events(response.chunks(job.generations)):
                await send({"type": "http.response.body", "body": events, "more_body": True})
        last = [*response.chunks(job.generations), *response.last_chunks(job.generations)]
    except ApiError as error:
        last = [error.body]
    await send({"type": "http.response.body", "body": _events(last) + _DONE})


def _events(chunks: Iterable[Json]) -> bytes:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode()


def _json(content: Json, status: int = 200) -> Response:
    headers = {"retry-after": "1"} if status == 429 else None
    return Response(json.dumps(content), status, headers, "application/json")


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = "GET /health and /v1/models, and POST /v1/chat/completions and /v1/completions"
        error = ApiError(error.status_code, f"{error.detail}.\nThe server has {routes}.")
    elif isinstance(error, InputError):
        error = ApiError(400, str(error))
    elif not isinstance(error, ApiError):
        error = ApiError(500, "the server has failed on this request.\nIts log has the cause.")
    return _json(error.body, error.status)
