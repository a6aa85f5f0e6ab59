"""Recognizes a row's shape (OpenAI messages, ShareGPT, Alpaca and others) by its columns."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hp_data.config import DataConfig
from hp_data.errors import DataError, RecordError
from hp_data.parsing.media import place_media
from hp_data.parsing.token_ids import ID_COLUMNS, parse_token_ids
from hp_data.parsing.turns import as_data, as_text, first_of, lower_keys, parse_tools, parse_turns
from hp_data.schema.records import Message, Origin, Record

_CONVERSATIONS = {"messages": "messages", "conversations": "ShareGPT", "conversation": "messages"}
_ANSWERS = ("output", "response", "completion", "answer")
# Each entry has a shape's name, its column for the user's turn, and those for the answer.
_PAIRS = (
    ("Alpaca", "instruction", _ANSWERS),
    ("prompt/completion", "prompt", ("completion", *_ANSWERS)),
    ("question/answer", "question", ("answer", *_ANSWERS)),
    ("question/answer", "query", _ANSWERS),
    ("user/assistant", "user", ("assistant",)),
    ("input/output", "input", _ANSWERS),
)
_EXTRA_INPUT = ("input", "context")
_SYSTEM = ("system", "system_prompt")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_MAPPED = ("system", "user", "assistant", "messages", "tools", "text", "images", "videos")
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_TURNS_IN_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:""", re.I)


class _Fields:
    """A row's columns, looked up in any letter case. It notes which of them have been read."""

    def __init__(self, row: dict[str, Any]) -> None:
        self.names = list(row)
        self.values = lower_keys(row)
        self.unread = dict.fromkeys(self.values)
        self.absent: list[str] = []

    def holds(self, name: str) -> bool:
        """Return whether the column has a value that is not empty."""
        return self.values.get(name) not in (None, "", [], "[]")

    def take(self, *names: str) -> Any:
        """Read the first of these columns that has a value, or else an empty one.

        Return None if none is set.
        """
        for name in sorted(names, key=lambda name: not self.holds(name)):
            if (value := first_of(self.values, name)) is not None:
                self.unread.pop(name, None)
                return value
        return None


class RecordParser:
    """Finds each row's shape from its columns, or applies `data.columns`, and builds its Record.

    A row may hold both text and token ids. The text is used, unless `prefer_token_ids` is set.
    """

    def __init__(self, config: DataConfig, *, prefer_token_ids: bool = False) -> None:
        _check_columns(config.columns)
        self._columns, self._system = config.columns, config.system
        self._takes_media, self._prefer_token_ids = config.media is not None, prefer_token_ids
        named = [
            name for spec in config.columns.values() for name in (spec, *_PLACEHOLDER.findall(spec)) if name
        ]
        pairs = [name for _, user, answers in _PAIRS for name in (user, *answers)]
        usual = [*_CONVERSATIONS, *pairs, *_EXTRA_INPUT, *_SYSTEM, "history", "tools", "text"]
        self.known_columns = frozenset(name.strip().lower() for name in (*usual, *named))

    def parse(self, row: Any, origin: Origin) -> Record:
        """Return a row's Record, or raise RecordError."""
        if isinstance(row, RecordError):
            raise row
        if isinstance(row, list):
            row = {"messages": row}
        if not isinstance(row, dict):
            raise RecordError('the record is not an object.\nWrite {"messages": [...]} or {"text": "..."}.')
        fields = _Fields(row)
        if self._is_token_ids(fields):
            prompt, completion = (parse_token_ids(fields.take(name), name) for name in ID_COLUMNS)
            unused = self._unused(fields)
            return Record(
                origin, "token ids", unused_columns=unused, prompt_ids=prompt, completion_ids=completion
            )
        shape, content = self._mapped(fields) or self._detected(fields)
        if isinstance(content, str):
            if self._takes_media and (media := next(filter(fields.holds, _MEDIA), None)):
                raise RecordError(
                    f"the record has {media} beside plain text.\nMake it a question and an answer."
                )
            return Record(origin, shape, text=content, unused_columns=self._unused(fields))
        content = self._with_media(content, fields)
        if content[0].role != "system":
            system = self._optional(fields, "system", *_SYSTEM)
            if system := as_text(system, "system") if system else self._system:
                content.insert(0, Message("system", system))
        tools = parse_tools(self._optional(fields, "tools", "tools", "functions"))
        kwargs = as_data(fields.take("chat_template_kwargs"), "chat_template_kwargs") or {}
        if not isinstance(kwargs, dict):
            raise RecordError(
                'chat_template_kwargs is not an object.\nWrite {"enable_thinking": false}, say.'
            )
        return Record(
            origin, shape, tuple(content), tools, None, kwargs, self._unused(fields), tuple(fields.absent)
        )

    def _is_token_ids(self, fields: _Fields) -> bool:
        if all(fields.values.get(name) in (None, "") for name in ID_COLUMNS):
            return False
        if self._prefer_token_ids:
            return True
        has_pair = any(
            column in fields.values and any(name in fields.values for name in answers)
            for _, column, answers in _PAIRS
            if any(map(fields.holds, (column, *answers)))
        )
        mapped = self._columns.keys() & {"user", "messages", "text"}
        return not (mapped or has_pair or any(map(fields.holds, (*_CONVERSATIONS, "text"))))

    def _with_media(self, turns: list[Message], fields: _Fields) -> list[Message]:
        if self._takes_media:
            columns = {
                kind: self._optional(fields, f"{kind}s", f"{kind}s", kind) for kind in ("image", "video")
            }
            turns = place_media(turns, columns)
        elif kinds := [medium.kind for turn in turns for medium in turn.media]:
            raise RecordError(
                f"a turn has a part of type {kinds[0]!r}, which a text model cannot read.\n"
                "Remove it, or use hp-vlm-sft."
            )
        if left := next((name for name in _MEDIA if name in fields.unread and fields.holds(name)), None):
            model, other = ("the model", "") if self._takes_media else ("a text model", ", or use hp-vlm-sft")
            raise RecordError(
                f"the record has {left}, which {model} cannot read.\nRemove that column{other}."
            )
        return turns

    def _mapped(self, fields: _Fields) -> tuple[str, list[Message] | str] | None:
        """Return the shape's name and the content as `data.columns` maps it, or None if it maps none."""
        if "text" in self._columns:
            return "data.columns", as_text(self._column(fields, "text"), self._columns["text"])
        if "messages" in self._columns:
            return "data.columns", parse_turns(self._column(fields, "messages"), self._columns["messages"])
        if "user" in self._columns:
            user, answer = (
                _side(self._column(fields, r), r, self._columns[r]) for r in ("user", "assistant")
            )
            return "data.columns", _exchange(user, answer)
        return None

    def _detected(self, fields: _Fields) -> tuple[str, list[Message] | str]:
        """Return the name and the content of the first known shape that fits the columns."""
        for column, shape in _CONVERSATIONS.items():
            if fields.holds(column):
                return shape, parse_turns(fields.take(column), column)
        pairs = [
            pair for pair in _PAIRS if pair[1] in fields.values and any(a in fields.values for a in pair[2])
        ]
        # Beside another prompt, even a missing one, `input` is only its supplement.
        pairs = [pair for pair in pairs if pair[1] != "input"] or pairs
        # A table of mixed shapes has empty cells for the other shapes' columns.
        for shape, column, answers in sorted(pairs, key=lambda pair: not fields.holds(pair[1])):
            if fields.holds(column) or not fields.holds("text"):
                return shape, _pair(fields, column, answers)
        # Beside an answer or an instruction, `text` is one side of a pair and not the whole.
        if "text" in fields.values and not any(
            map(fields.holds, (*_ANSWERS, "instruction", "prompt", "question"))
        ):
            return "text", as_text(fields.take("text"), "text")
        for column in _CONVERSATIONS:
            if column in fields.values:
                raise RecordError(f"{column} is empty.\nAdd the turns.")
        for _, column, answers in _PAIRS[:3]:
            if set(fields.values) <= {column, *_EXTRA_INPUT, *_SYSTEM, "history"} and column in fields.values:
                raise RecordError(f"the record has {column} and no {answers[0]}.\nAdd it.")
        raise _unknown_shape(fields)

    def _optional(self, fields: _Fields, role: str, *usual: str) -> Any:
        if role not in self._columns:
            return fields.take(*usual)
        name = self._columns[role].strip().lower()
        if name not in fields.values and not _PLACEHOLDER.search(name):
            fields.absent.append(role)
            return None
        return self._column(fields, role)

    def _column(self, fields: _Fields, role: str) -> Any:
        spec = self._columns[role]

        def value(name: str) -> Any:
            if name.strip().lower() not in fields.values:
                raise RecordError(
                    f"data.columns.{role} asks for {name!r}, and the columns are {', '.join(fields.names)}.\n"
                    "Name one of those."
                )
            return fields.take(name.strip().lower())

        def filled(match: re.Match[str]) -> str:
            return match[0][0] if match[1] is None else as_text(_or_blank(value(match[1])), match[1])

        if spec.strip().lower() in fields.values or not _PLACEHOLDER.search(spec):
            return value(spec)
        return _PLACEHOLDER.sub(filled, spec)

    @staticmethod
    def _unused(fields: _Fields) -> tuple[str, ...]:
        # A name that is not UTF-8 could not be printed.
        return tuple(name.encode(errors="replace").decode() for name in filter(fields.holds, fields.unread))


def _pair(fields: _Fields, column: str, answers: tuple[str, ...]) -> list[Message]:
    user = _side(fields.take(column), "user", column)
    if isinstance(user, str):
        extra = as_text(_or_blank(fields.take(*(name for name in _EXTRA_INPUT if name != column))), "input")
        user += f"\n{extra}" if extra else ""
    present = next(name for name in answers if name in fields.values)
    exchange = _exchange(user, _side(fields.take(*answers), "assistant", present))
    history = as_data(fields.take("history"), "history") or []
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        roles = ("user", "assistant")
        earlier = [
            Message(r, as_text(t, "history")) for pair in history for r, t in zip(roles, pair, strict=True)
        ]
        return earlier + exchange
    return parse_turns(history, "history") + exchange


def _side(value: Any, role: str, column: str) -> list[Message] | str:
    """Parse one side of a pair, which is text, or turns as in TRL's conversational prompt and completion."""
    turns = value
    if isinstance(value, str) and _TURNS_IN_TEXT.match(value):
        try:
            turns = as_data(value, column)
        except RecordError:
            return value
    if isinstance(turns, list) and turns and all(map(_is_turn, turns)):
        messages = parse_turns(turns, column)
        # The prompt's own assistant turns are context.
        return [replace(m, weight=0.0) if role == "user" and m.role == "assistant" else m for m in messages]
    return as_text(value, column)


def _is_turn(item: Any) -> bool:
    keys = set(lower_keys(item)) if isinstance(item, dict) else set()
    return keys >= {"from", "value"} or ("role" in keys and bool(keys & {"content", "tool_calls"}))


def _exchange(user: list[Message] | str, answer: list[Message] | str) -> list[Message]:
    asked = [Message("user", user)] if isinstance(user, str) else user
    return asked + ([Message("assistant", answer)] if isinstance(answer, str) else answer)


def _or_blank(value: Any) -> Any:
    return "" if value is None else value


def _check_columns(columns: Mapping[str, str]) -> None:
    for role in columns:
        if role not in _MAPPED:
            raise DataError(f"data.columns.{role} is unknown.\nThe keys are {', '.join(_MAPPED)}.")
    content = {"user", "assistant", "messages", "text"} & set(columns)
    if content not in (set(), {"user", "assistant"}, {"messages"}, {"text"}):
        raise DataError(
            f"data.columns maps {' and '.join(sorted(content))}.\n"
            "Map user and assistant, or messages, or text."
        )
    if "text" in columns and len(columns) > 1:
        raise DataError(
            "data.columns.text makes plain text, which has no system message or tools.\nRemove those."
        )


def _unknown_shape(fields: _Fields) -> RecordError:
    """Return the error for a row of no known shape, with a guess at the `data.columns` that it needs."""

    def size(name: str) -> int:
        return len(str(_or_blank(fields.values[name.strip().lower()])))

    longest = sorted(fields.names, key=size)[-2:]
    guess = [name for name in fields.names if name in longest]
    roles = ("user", "assistant") if len(guess) == 2 else ("text",)
    for name in fields.names:
        value = fields.values[name.strip().lower()]
        if (isinstance(value, list) and value and _is_turn(value[0])) or _TURNS_IN_TEXT.match(str(value)):
            roles, guess = ("messages",), [name]
    quoted = (name if re.fullmatch(r"\w+", name) else json.dumps(name, ensure_ascii=False) for name in guess)
    mapping = " ".join(f"data.columns.{role}={name}" for role, name in zip(roles, quoted, strict=False))
    return RecordError(
        f"no known shape has the columns {', '.join(fields.names) or '(none)'}.\n"
        f"Say which is which, as in: {mapping}"
    )
