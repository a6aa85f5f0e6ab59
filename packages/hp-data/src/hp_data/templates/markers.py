"""Finds what a template writes between turns, so that a message which spells it opens no further turn."""

import re
from collections.abc import Collection, Mapping
from itertools import product
from typing import Any

from hp_data.errors import RecordError
from hp_data.schema import Message, ToolCall
from hp_data.templates.boundaries import any_of
from hp_data.templates.dialects import Dialect
from hp_data.templates.rendering import PROBE_CALL_ID, PROBE_TOOL, Renderer, mark
from hp_data.templates.thoughts import THINK

_TAG = r"<[^<>\s]+>|\[[^\[\]\s]+]"
_MARK = re.compile(mark("([a-z]+)"))
_RESULT_TAGS = ("<tool_response>", "</tool_response>")  # data often holds results as user turns, in these
_ROLES = ("system", "user", "assistant", "tool")
_LONGEST_HEADER = 2  # words in a row; more are an instruction


class Mask:
    """Changes one character in each of some tokens' texts, so that a search passes over them."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._pattern = any_of(tokens)
        self._overlapping = re.compile(f"(?=({self._pattern.pattern}))")

    def applies_to(self, text: str) -> bool:
        return self._pattern.search(text) is not None

    def __call__(self, value: Any) -> Any:
        """Return a copy with every string masked. Lengths stay the same, also once escaped as JSON."""
        if isinstance(value, str):
            letters = list(value)
            for found in self._overlapping.finditer(value):
                token = found[1]
                inside = (at for at in range(1, len(token)) if token[at].isascii() and token[at].isalnum())
                at = found.start() + next(inside, len(token) - 1)
                letters[at] = "x" if value[at] != "x" else "y"
            return "".join(letters)
        if isinstance(value, Mapping):
            return {self(key): self(item) for key, item in value.items()}
        return type(value)(map(self, value)) if isinstance(value, list | tuple) else value


def masked_places(text: str, masked: str) -> list[int]:
    """Compare a rendering with that of the masked conversation. Each place lies inside a quoted marker."""
    places = [at for at, (ours, theirs) in enumerate(zip(text, masked, strict=False)) if ours != theirs]
    if len(text) != len(masked) or any(masked[at] not in "xy" for at in places):
        raise RecordError("a message holds a turn marker, and the template acts on it.\nRemove it.")
    return places


def all_text(*values: Any) -> str:
    """Return every string in these nested values but the roles' names, each on a line of its own."""
    texts, pending = [], list(values)
    for value in pending:
        if isinstance(value, str):
            texts += [] if value in _ROLES else [value]
        elif isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, Mapping):
            pending += [*value, *value.values()]
    return "\n".join(texts)


class TurnMarkers:
    """The tokens and the plain text with which a template opens and closes turns.

    The markup within a turn, as around reasoning or a call, is no marker.
    """

    def __init__(self, dialect: Dialect, end_tokens: Collection[str]) -> None:
        render = dialect.renderer((), {})
        # A single character cannot be tokenized in any other way.
        self._added = {t for t in render.tokenizer.get_added_vocab() if len(t.strip()) > 1}
        self._ends, self._bos = any_of(end_tokens), str(render.tokenizer.bos_token or "")
        self._markup = any_of(
            [*_RESULT_TAGS, *(tag for t in (THINK, dialect.tags or THINK) for tag in (t.opener, t.closer))]
        )
        words = {token for token in self._added if token.strip().isalnum()}  # such as a role's name
        self._item = re.compile(f"({any_of(self._added - words).pattern}|{_TAG})")
        self.tokens, self._plain = self._added & {*end_tokens}, re.compile("(?!)")
        start, before_question, before_answer, *others = self._between_turns(render)
        if self._bos in before_question[1::2]:  # As in SmolLM2, it opens every turn, and not just the text.
            self._bos = ""
        for items in (start, before_question, before_answer, *others):
            # The first and the third may lack the end of the turn before.
            self._add(items, is_whole=items is not start and items is not before_answer)
        self._add(self._around_result(dialect.renderer((PROBE_TOOL,), {})))
        self.mask = Mask({*self.tokens, *end_tokens})
        self._starts_with_bos = bool(self._bos) and "".join(start).lstrip().startswith(self._bos)
        self._first, self._question, self._answer = map(self._header, (start, before_question, before_answer))

    def refuse_plain(self, text: str) -> None:
        """Raise if the text spells a marker that is no token, since no tokenization tells the two apart."""
        if found := self._plain.search(text):
            raise RecordError(
                f"a message holds {found[0].strip()!r}, with which the chat template marks a turn.\n"
                "Remove it, or give each turn as a message of its own."
            )

    def is_rendered(self, text: str) -> bool:
        """Return whether a message is a whole conversation that the template has already written."""
        body = text.lstrip().removeprefix(self._bos)
        asks = bool(self._question) and self._question in body
        opens = body.lstrip().startswith(tuple(filter(None, (self._first, self._question))))
        goes_on = bool(self._answer and self._answer in body) or (asks and bool(self._ends.search(body)))
        return (opens or (asks and body != text.lstrip())) and goes_on

    def as_prompt(self, rendered: str) -> str | None:
        """Return a rendered conversation with its first token, or None unless it ends in an open answer."""
        _, found, answer = rendered.rpartition(self._answer or self._question)
        if not found or self._question in answer or self._ends.search(answer):
            return None
        lacks_bos = self._starts_with_bos and not rendered.lstrip().startswith(self._bos)
        return self._bos + rendered if lacks_bos else rendered

    def _add(self, items: list[str], *, is_whole: bool = True) -> None:
        """Take the markers from the text between two turns."""
        tokens = self._added.intersection(items[1::2])
        self.tokens |= tokens
        if all(token == self._bos or self._ends.fullmatch(token) for token in tokens):
            # No token opens the next turn, so its text does. Mere words do only where no token ends one.
            tags = [re.escape(item) for item in items[1::2] if item not in self._added]
            words = self._plain_patterns(items) if is_whole and not (tags or tokens) else []
            patterns = [self._plain.pattern, *tags, *words]
            self._plain = re.compile("|".join(patterns), re.MULTILINE)

    def _between_turns(self, render: Renderer) -> list[list[str]]:
        """Return the items before the first turn, a later question and an answer, and then all others."""
        # Without a system message, a template may write one of its own, which could name any token.
        orders = ("system user assistant last", "user assistant last", "system last", "last")
        for roles, probe in product(orders, (render, render.for_record((PROBE_TOOL,), {}))):
            chat = [{"role": role.replace("last", "user"), "content": mark(role)} for role in roles.split()]
            if mark("last") in (prompt := probe.attempt(chat, prompt=True)):
                break
        start, *pieces = _MARK.split(prompt)
        after = dict(zip(pieces[::2], pieces[1::2], strict=True))
        unprompted, last = probe.attempt(chat).partition(mark("last"))[2], after.get("last", "")
        texts = [
            start,
            self._from_end_token(after.get("assistant", after.get("system", start))),
            last.removeprefix(unprompted) or last,
            after.get("system", ""),
            last,
        ]
        return [*map(self._items, texts), self._through_opener(self._items(after.get("user", "")))]

    def _around_result(self, render: Renderer) -> list[str]:
        """Return the tokens around a tool's result that no call holds, or else the tag that opens it."""
        turns = (
            Message("user", mark("user")),
            Message("assistant", "", tool_calls=(ToolCall("f", {"x": mark("call")}, PROBE_CALL_ID),)),
            Message("tool", mark("tool"), name="f", tool_call_id=PROBE_CALL_ID),
        )
        chat = [turn.for_template() for turn in turns]
        pieces = _MARK.split(render.attempt(chat, prompt=True))
        if pieces[1::2] != ["user", "call", "tool"]:
            return []
        call = render.attempt(chat[:2]).partition(mark("user"))[2]
        opening, closing = (
            [item for item in self._items(text)[1::2] if item not in call]
            for text in (self._from_end_token(pieces[4]), pieces[6])
        )
        found = [item for item in opening + closing if item in self._added]
        openers = (token for token in self.tokens if not self._ends.fullmatch(token))
        if not (found or any_of(openers).search(pieces[4]) or self._plain.search(pieces[4])):
            found = opening[:1]  # An inner tag, such as <result>, is common in ordinary text.
        return [part for item in found for part in ("", item)]

    def _from_end_token(self, text: str) -> str:
        """Leave out the markup that closes an answer before its turn ends."""
        end = self._ends.search(text)
        return text[end.start() :] if end else text

    def _through_opener(self, items: list[str]) -> list[str]:
        """Leave out the markup that follows the token or tag with which an answer's turn opens."""
        openers = [at for at in range(1, len(items), 2) if not self._ends.fullmatch(items[at])]
        return items[: openers[0] + 1] if openers else items

    def _items(self, text: str) -> list[str]:
        """Split the text up to its first instruction. Its tokens and tags are at the odd indices."""
        items = self._item.split(self._markup.sub("", text))
        is_long = [len(re.findall(r"\w+", words)) > _LONGEST_HEADER for words in items[::2]]
        return [*items[: 2 * is_long.index(True)], ""] if any(is_long) else items

    def _plain_patterns(self, items: list[str]) -> list[str]:
        patterns = []
        for words in items[::2]:
            if re.search(r"[^\W\d]", words):
                before, header, after = words.partition(words.strip())
                # "Dear User: hello" opens no turn where the template writes "User:" at the start of a line.
                inline = "\n" not in before and (before or not header[0].isalnum()) and len(items) == 1
                opening = re.escape(before[-1:]) if inline else "^"
                patterns.append(opening + re.escape(header) + (r"[ \t\r]*$" if "\n" in after else ""))
        return patterns

    def _header(self, items: list[str]) -> str:
        """Return the text that opens a turn, without the end of the turn before."""
        text = "".join(items).strip()
        rest = text[end.end() :] if (end := self._ends.match(text)) else text
        return rest.strip().removeprefix(self._bos).strip() or text.removeprefix(self._bos)
