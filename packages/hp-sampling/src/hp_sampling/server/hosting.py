"""Runs the HTTP server on a thread of its own, which leaves the caller's thread to the engine."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from hp_base import TrainingError
from hp_sampling.server.access import Listener

_SECONDS_TO_END = 2
_SECONDS_IDLE = 75  # Clients must drop an idle connection first, or one may close under a request.


@contextmanager
def hosting(app: ASGIApp, listener: Listener) -> Iterator[None]:
    """Answer requests while the body runs, and then close the listener."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=_SECONDS_IDLE,
        timeout_graceful_shutdown=_SECONDS_TO_END,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=[[listener.socket]], name="http", daemon=True)
    thread.start()
    try:
        while not server.started:
            thread.join(0.01)
            if not thread.is_alive():
                raise TrainingError("the HTTP server did not start.\nIts own message is above.")
        yield
    finally:
        server.should_exit = True
        thread.join(2 * _SECONDS_TO_END)
