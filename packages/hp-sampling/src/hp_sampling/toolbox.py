"""Runs a model's tool calls on Python functions."""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

from transformers.utils.chat_template_utils import get_json_schema

from hp_base import InputError, contained, first_line
from hp_sampling.awaiting import EventLoop
from hp_sampling.replies.reply import Call

_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
}


class Toolbox:
    """Functions that a model may call. Their type hints and docstrings give `schemas`.

    A result is the text of a `tool` turn. A call that fails gives `{"error": text}` for the model.
    """

    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        self._tools: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = {}
        self._loop = EventLoop()
        for function in functions:
            schema = _schema_of(function)
            if (name := schema["function"]["name"]) in self._tools:
                raise InputError(f"two tools are called {name}.\nRename one.")
            self._tools[name] = function, schema

    @property
    def schemas(self) -> tuple[dict[str, Any], ...]:
        return tuple(schema for _, schema in self._tools.values())

    def run(self, call: Call) -> str:
        """Return a call's result. What the function prints goes to stderr."""
        with contained():
            try:
                if inspect.isawaitable(result := self.bound(call)()):
                    (task,) = self._loop.start({call.name: result}).values()
                    self._loop.finish([task])
                    result = task.result()
                return self.as_text(result)
            except (Exception, SystemExit) as error:  # The user's function may raise anything.
                return self.failure(error)

    def bound(self, call: Call) -> Callable[[], Any]:
        """Return the function with a call's arguments, or raise if the call is not valid."""
        if call.name not in self._tools:
            raise LookupError(f"there is no tool {call.name!r}; the tools are {', '.join(self._tools)}")
        function, schema = self._tools[call.name]
        inspect.signature(function).bind(**call.arguments)
        for key, wanted in schema["function"]["parameters"]["properties"].items():
            if key in call.arguments:
                _check_argument(key, call.arguments[key], wanted)
        return partial(function, **deepcopy(dict(call.arguments)))  # It may change a list that it is given.

    @staticmethod
    def as_text(result: Any) -> str:
        try:
            text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        except (TypeError, ValueError):  # as for a key that is a tuple
            text = str(result)
        return text.encode(errors="replace").decode()  # No tokenizer takes half of a character.

    @classmethod
    def failure(cls, error: BaseException) -> str:
        return cls.as_text({"error": f"{type(error).__name__}: {error}"})


def _schema_of(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_json_schema(function)
    except Exception as error:  # Reading type hints runs the user's code.
        name = getattr(function, "__name__", function)
        raise InputError(
            f"the tool {name} has no schema ({first_line(error)}).\n"
            "Give it type hints, and a docstring that describes each argument under `Args:`."
        ) from None


def _check_argument(key: str, value: Any, schema: Mapping[str, Any]) -> None:
    """Refuse a value of the wrong kind, with which `"1" + "2"` would give a wrong result and no error."""
    if value is None and schema.get("nullable"):
        return
    if "enum" in schema and value not in schema["enum"]:
        raise ValueError(f"{key} must be one of {json.dumps(schema['enum'], default=str)}")
    if (types := _JSON_TYPES.get(str(schema.get("type")))) and type(value) not in types:
        raise TypeError(f"{key} must be of type {schema['type']}")
