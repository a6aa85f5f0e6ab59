"""OpenAI's HTTP API in front of an engine. It needs the extra `serve`."""

from hp_sampling.server.access import Listener
from hp_sampling.server.adapters import Adapter, Adapters
from hp_sampling.server.app import app_of, at_once, make_app, read_body
from hp_sampling.server.dispatcher import Dispatcher
from hp_sampling.server.errors import ApiError
from hp_sampling.server.hosting import hosting
from hp_sampling.server.preparing import ChatFormat, Preparer, ServedModel
from hp_sampling.server.responses import ApiResponse, ChatResponse
from hp_sampling.server.schema import ChatMessage, ChatRequest, ImagePart

__all__ = [
    "Adapter",
    "Adapters",
    "ApiError",
    "ApiResponse",
    "ChatFormat",
    "ChatMessage",
    "ChatRequest",
    "ChatResponse",
    "Dispatcher",
    "ImagePart",
    "Listener",
    "Preparer",
    "ServedModel",
    "app_of",
    "at_once",
    "hosting",
    "make_app",
    "read_body",
]
