"""Gives a call's arguments their types, where a template writes them as bare text."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from hp_sampling.replies.reply import Call

_BARE_KEY = re.compile(r"(?<=[{,])\s*([^\s\"'{}\[\],:]+)\s*:")


def string_arguments(tools: Iterable[Mapping[str, Any]], known: Sequence[Call]) -> set[tuple[str, str]]:
    """Return the function and the key of each argument that is a string, by schemas and by right calls."""
    is_string = {}
    for tool in tools:
        function = tool.get("function", tool)
        with suppress(AttributeError, KeyError, TypeError):  # A schema may have any form.
            for key, schema in function["parameters"]["properties"].items():
                options = [schema, *schema.get("anyOf", ()), *schema.get("oneOf", ())]
                is_string[function["name"], key] = any("str" in str(one.get("type")) for one in options)
    for call in known:
        is_string |= {(call.name, key): isinstance(value, str) for key, value in call.arguments.items()}
    return {argument for argument, holds in is_string.items() if holds}


def decode(text: str, quote: str = "") -> Any:
    """Return the value of JSON or of a Python literal, or else the text. `quote` is a template's own."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_constant=int)  # `int` refuses NaN and Infinity.
    refusals = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
    with suppress(*refusals), warnings.catch_warnings(action="ignore"):
        return json.loads(json.dumps(ast.literal_eval(text.strip()), allow_nan=False))
    if quote:
        parts = enumerate(text.split(quote))
        with suppress(ValueError, RecursionError):
            return json.loads(
                "".join(json.dumps(p) if n % 2 else _BARE_KEY.sub(r'"\1":', p) for n, p in parts)
            )
    return text
