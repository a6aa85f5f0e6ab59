"""Reads tool calls in a template's own form, which is learned from calls that the template writes."""

import ast
import json
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from hp_sampling.replies.markup import ANSWER, KEY, NAME, OTHER_KEY, VALUE, finder_of, pattern_of, tags_in
from hp_sampling.replies.reply import Call, Reply, Write

Strings = Collection[tuple[str, str]]  # the function and the key of each argument that is a string

_NAME = r"\s*+([^\s\"'<>()\[\]{}][^\n\"<>()\[\]{}]{0,199}?)"
_KEY = r"\s*+([^\s\"'<>()\[\]{},=][^\n\"<>()\[\]{},=]{0,199}?)"
_NUMBER = 70317
_MOST_FALSE_STARTS = 100  # This keeps the reading of a reply that repeats itself linear.
_BARE_KEY = re.compile(r"(?<=[{,])\s*([^\s\"'{}\[\],:]+)\s*:")


class _Read(NamedTuple):
    call: Call
    end: int
    more: bool  # whether a further call's name begins at `end`


class _Ending:
    """What follows a call's arguments: the markup before the next call's name, or that after the last."""

    def __init__(self, between: str, tail: str) -> None:
        further = [f"(?P<more>{pattern_of(between)})"] if between.strip() else []
        self.pattern = "(?:" + "|".join([*further, pattern_of(tail) or r"\s*+\Z"]) + ")"
        self.regex = re.compile(self.pattern)

    @classmethod
    def probe(cls, write: Write, arguments: dict[str, Any], last: str) -> "_Ending":
        """Learn the ending from calls with these arguments, whose text ends with `last`."""
        one, two = (write(Reply(calls=(Call(NAME, arguments),) * count)) for count in (1, 2))
        between, again, _ = two.partition(last)[2].partition(NAME)
        return cls(between if again else "", one.partition(last)[2])


class CallMarkup(ABC):
    """The way in which one template writes calls."""

    def __init__(self, head: str) -> None:
        self.head, self._head = head, finder_of(head)
        # A tag says that a call begins. Other markup, such as `{"name": "`, may begin an answer too.
        tags = tags_in(head)
        self._tag = tags[0] if tags and head.strip().startswith(tags[0]) else ""
        self.is_tagged = bool(self._tag) or head.lstrip().startswith("<")
        self.start = self._tag or re.split(r"\b\d+\b", head)[0]  # A number in it differs from call to call.

    @staticmethod
    def probe(write: Write) -> "CallMarkup | None":
        """Learn a template's markup, or return None if it writes no calls in a way that is understood."""
        text = write(Reply(calls=(Call(NAME, {KEY: _NUMBER}),)))
        head, _, after = text.partition(NAME)
        if KEY not in after or str(_NUMBER) not in after:
            return None
        as_json = re.search(rf'\{{\s*"{KEY}"\s*:\s*{_NUMBER}\s*\}}', after)
        markup = _JsonCalls(write, head, after, as_json[0]) if as_json else _KeyedCalls(write, head, after)
        call = Call(NAME, {KEY: VALUE, OTHER_KEY: True, ANSWER: _NUMBER})
        return markup if markup.read(write(Reply(calls=(call,))), ()).calls == (call,) else None

    def read(self, text: str, strings: Strings) -> Reply:
        """Return a text's calls, and what stands around them as the content."""
        content, calls, done, at = [], [], 0, 0
        for _ in range(_MOST_FALSE_STARTS):
            while (head := self._head.search(text, at)) and (found := self._call(text, head.end(), strings)):
                content.append(text[done : head.start()])
                calls.append(found.call)
                while found.more:
                    start = found.end
                    if not (found := self._call(text, start, strings)):
                        return Reply("".join(content).strip(), "", tuple(calls), _broken(text[start:]))
                    calls.append(found.call)
                done = at = found.end
            if not head or self.is_tagged or at >= len(text):
                break
            at = head.start() + 1
        start = text.find(self._tag, done) if self._tag else head.start() if head and self.is_tagged else -1
        if start < 0:
            return Reply("".join([*content, text[done:]]).strip() if calls else text, "", tuple(calls))
        return Reply("".join([*content, text[done:start]]).strip(), "", tuple(calls), _broken(text[start:]))

    @abstractmethod
    def _call(self, text: str, at: int, strings: Strings) -> _Read | None:
        """Read the call whose name begins at `at`."""


class _JsonCalls(CallMarkup):
    """A name, and then the arguments as a JSON object."""

    def __init__(self, write: Write, head: str, after_name: str, arguments: str) -> None:
        super().__init__(head)
        self._name = re.compile(_NAME + pattern_of(after_name.partition(arguments)[0]) + r"\s*+(?=\{)")
        self._ending = _Ending.probe(write, {KEY: _NUMBER}, arguments)

    def _call(self, text: str, at: int, strings: Strings) -> _Read | None:
        with suppress(ValueError, RecursionError):
            if name := self._name.match(text, at):
                arguments, at = json.JSONDecoder().raw_decode(text, name.end())
                if end := self._ending.regex.match(text, at):
                    return _Read(Call(name[1].strip(), arguments), end.end(), end.lastgroup == "more")
        return None


class _KeyedCalls(CallMarkup):
    """A name, and then each key and value between markup, as in XML or in a Python call."""

    def __init__(self, write: Write, head: str, after_name: str) -> None:
        super().__init__(head)

        def around(value: object) -> tuple[str, str]:
            text = write(Reply(calls=(Call(NAME, {KEY: value, OTHER_KEY: _NUMBER}),))).partition(KEY)[2]
            before, _, after = text.partition(str(value))
            return before, after.partition(OTHER_KEY)[0]

        (before, separator), (before_string, after_string) = around(_NUMBER), around(VALUE)
        self._marks_strings = before != before_string
        self._quote = after_string.removesuffix(separator) if after_string != separator else ""
        self._padding = before[len(before.rstrip()) :], separator[: -len(separator.lstrip()) or None]
        self._name = re.compile(_NAME + pattern_of(after_name.partition(KEY)[0]))
        assignment = f"(?:(?P<string>{pattern_of(before_string)})|{pattern_of(before)})"
        self._key = re.compile(_KEY + assignment)
        ending = _Ending.probe(write, {KEY: _NUMBER}, str(_NUMBER)).pattern
        further = f"(?P<key>{pattern_of(separator)})(?={_KEY}{assignment})"
        self._value_end = re.compile(rf"(?<!\s)(?:{further}|{ending})")
        self._bare = re.compile(_NAME + _Ending.probe(write, {}, NAME).pattern)

    def _call(self, text: str, at: int, strings: Strings) -> _Read | None:
        name, bare = self._name.match(text, at), self._bare.match(text, at)
        if bare and not (name and name.end(1) <= bare.end(1) and self._key.match(text, name.end())):
            return _Read(Call(bare[1].strip(), {}), bare.end(), bare.lastgroup == "more")
        if not name:
            return None
        call, at = Call(name[1].strip(), arguments := {}), name.end()
        while key := self._key.match(text, at):
            quoted = self._marks_strings and key["string"] is not None
            if not (end := self._end_of_value(text, key.end(), quoted)):
                return None
            raw = text[key.end() : end.end() - len(end[0].lstrip())]
            raw = raw.removeprefix(self._padding[0]).removesuffix(self._padding[1])
            is_string = quoted if self._marks_strings else (call.name, key[1].strip()) in strings
            arguments[key[1].strip()] = self._string(raw) if is_string else _decode(raw, self._quote)
            if end["key"] is None:
                return _Read(call, end.end(), end.groupdict().get("more") is not None)
            at = end.end()
        return None

    def _end_of_value(self, text: str, start: int, quoted: bool) -> re.Match[str] | None:
        """Match the markup after a value. Where strings are quoted, a value may hold such markup itself."""
        at = start
        for _ in range(_MOST_FALSE_STARTS):
            end = self._value_end.match(text, at) or self._value_end.search(text, at)
            if not (end and self._quote):
                return end
            value = text[start : end.start()]
            unquoted = "".join(value.split(self._quote)[::2])
            balanced = sum(map(unquoted.count, "[{")) == sum(map(unquoted.count, "]}"))
            if value.endswith(self._quote) if quoted else balanced:
                return end
            at = end.start() + 1
        return None

    def _string(self, raw: str) -> str:
        if self._quote not in ("'", '"'):
            return raw.removesuffix(self._quote)
        value = _decode(self._quote + raw)
        return value if isinstance(value, str) and value != self._quote + raw else raw[:-1]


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


def _decode(text: str, quote: str = "") -> Any:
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


def _broken(text: str) -> str:
    """Return a call that cannot be read in the tags by which scoring functions know that one was tried."""
    return text.strip() if text.startswith("<tool_call>") else f"<tool_call>\n{text.strip()}\n</tool_call>"
