"""OpenAI's HTTP API in front of an engine. It needs the extra `serve`."""

from hp_sampling.server.access import Listener
from hp_sampling.server.app import make_app
from hp_sampling.server.dispatcher import Dispatcher
from hp_sampling.server.hosting import hosting
from hp_sampling.server.preparing import ChatFormat, Preparer, ServedModel
from hp_sampling.server.schema import ChatMessage, ChatRequest, ImagePart

__all__ = [
    "ChatFormat",
    "ChatMessage",
    "ChatRequest",
    "Dispatcher",
    "ImagePart",
    "Listener",
    "Preparer",
    "ServedModel",
    "hosting",
    "make_app",
]
