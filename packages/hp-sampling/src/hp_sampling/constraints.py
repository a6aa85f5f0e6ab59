"""Constraints on an answer, as grammars for llguidance: a JSON schema, a list of choices, or a tool call."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hp_base import first_line
from hp_sampling.errors import SamplingError
from hp_sampling.replies.layout import Layout
from hp_sampling.replies.markup import NAME, tags_in
from hp_sampling.replies.reader import Tools
from hp_sampling.sequences import Matcher

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Constraint = Callable[[], Matcher]
Schema = Mapping[str, Any]

_BARE = Layout()
_WHITESPACE = r" |\n[ \t]{0,16}"  # Without a bound, a small model may write nothing else.
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_ANY_TEXT = "/(?s:.*)/"


class Constraints:
    """Makes the values of `Request.constraint` for one model. A bad one raises SamplingError at once.

    With a `layout`, from `ReplyReader.layout`, the model may reason first, and writes its template's markup.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, vocab_size: int, stop_token_ids: Collection[int]
    ) -> None:
        self._tokenizer, self._vocab_size, self._stops = tokenizer, vocab_size, sorted(stop_token_ids)

    def json(self, schema: Schema | None = None, layout: Layout = _BARE, tools: Tools = ()) -> Constraint:
        """Allow JSON that fits a schema, or else any JSON object. A call of one of `tools` may replace it."""
        grammar = _Grammar(self._special, layout)
        answer = grammar.answer(grammar.json({"type": "object"} if schema is None else schema))
        return self._compile(grammar.reply([answer, *map(grammar.call, tools)]), "the JSON schema")

    def choice(self, choices: Sequence[str], layout: Layout = _BARE) -> Constraint:
        """Allow exactly one of these texts."""
        if isinstance(choices, str) or not choices or not all(isinstance(one, str) for one in choices):
            raise SamplingError(f"the choices are {choices!r:.200}.\nGive a list of at least one string.")
        grammar = _Grammar(self._special, layout)
        answer = grammar.answer(f"({' | '.join(map(_quoted, choices))})")
        return self._compile(grammar.reply([answer]), "the list of choices")

    def call(self, tools: Tools, layout: Layout) -> Constraint:
        """Allow one call of one of these tools, with arguments that fit its schema."""
        grammar = _Grammar(self._special, layout)
        return self._compile(grammar.reply([*map(grammar.call, tools)]), "a tool's schema")

    def text_or_calls(self, tools: Tools, layout: Layout) -> Constraint:
        """Allow any answer, in which each call fits the schema of one of these tools."""
        grammar = _Grammar(self._special, layout)
        return self._compile(grammar.reply([grammar.text_with_calls(tools)]), "a tool's schema")

    def token_bytes(self, token: int) -> bytes:
        """Return a token's bytes, which may be a part of a character."""
        if isinstance(self._vocabulary, str):
            return str(self._tokenizer.decode([token])).encode()
        return self._vocabulary.decode_bytes([token])

    @cached_property
    def _vocabulary(self) -> "LLTokenizer | str":
        """The tokenizer as llguidance reads it, or why it cannot."""
        from llguidance.hf import from_tokenizer

        tokenizer: Any = self._tokenizer
        try:
            return from_tokenizer(tokenizer, max(self._vocab_size, len(tokenizer)), self._stops)
        except ValueError as error:
            return first_line(error)

    @property
    def _readable(self) -> "LLTokenizer":
        if isinstance(self._vocabulary, str):
            raise SamplingError(
                f"answers cannot be constrained with this tokenizer ({self._vocabulary}).\n"
                "Ask for the form in the prompt."
            )
        return self._vocabulary

    @cached_property
    def _special(self) -> dict[str, int]:
        """The tokens that match no text in a grammar, and must be named by their ids."""
        added = self._tokenizer.added_tokens_decoder.items()
        return {one.content: index for index, one in added if self._readable.is_special_token(index)}

    def _compile(self, grammar: str, what: str) -> Constraint:
        from llguidance import LLMatcher

        start = LLMatcher(self._readable, grammar, log_level=0)
        start.compute_bitmask()  # Some faults show only in the first mask.
        if start.is_error():
            cause = re.sub(r"^at \S+ (failed to compile JSON schema: )?", "", start.get_error())
            raise SamplingError(
                f"{what} cannot be enforced: {cause.splitlines()[0]:.300}.\n"
                "Correct or remove that part. A $ref must point into the schema itself."
            )
        return lambda: _GrammarMatcher(start.deep_copy(), self._vocab_size, self._stops)


class _GrammarMatcher:
    def __init__(self, matcher: "LLMatcher", vocab_size: int, stop_token_ids: list[int]) -> None:
        self._matcher, self._vocab_size, self._stops = matcher, vocab_size, stop_token_ids

    def allowed(self) -> Tensor:
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
        mask[self._stops] = self._matcher.is_accepting()  # A stop token may also be ordinary text.
        mask = mask[: self._vocab_size]
        if self._matcher.is_error() or not mask.any():
            cause = self._matcher.get_error().partition("\n")[0] or "it allows no token"
            raise SamplingError(f"the constraint cannot be followed further: {cause:.300}.\nSimplify it.")
        return torch.from_numpy(mask)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)  # A failure shows in the next mask.


class _Grammar:
    """Collects the rules of one grammar in Lark's syntax. Each method returns an expression."""

    def __init__(self, special: Mapping[str, int], layout: Layout) -> None:
        self._special, self._layout = special, layout
        self._rules, self._numbers = [r"SPACE: /[ \n]{1,2}/"], count()

    def reply(self, answers: Sequence[str]) -> str:
        """Return the whole grammar: any reasoning, and then one of the answers."""
        layout, thought = self._layout, ""
        if (tags := layout.reasoning) and not layout.is_closed:
            thought = f"{self._text_until(tags.closer)} {self._literal(tags.bridge.strip())} SPACE?"
            thought = thought if layout.is_open else f"({self._literal(tags.opener)} {thought})?"
        return "\n".join([f"start: {thought} ({' | '.join(answers)})", *self._rules])

    def answer(self, body: str) -> str:
        return f"{self._literal(self._layout.before)} {body} {self._literal(self._layout.after)}"

    def json(self, schema: Schema, *, lenient: bool = False) -> str:
        options = {"whitespace_pattern": _WHITESPACE, "lenient": lenient}
        try:
            text = json.dumps({**schema, "x-guidance": options}, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise SamplingError(f"the schema is no JSON object ({error}).\nCorrect it.") from None
        return self._rule("json{}", f"%json {text}")

    def call(self, tool: Mapping[str, Any], without: str = "") -> str:
        function = tool.get("function", tool)
        before, after = (text.replace(NAME, function["name"]) for text in self._around_arguments)
        schema = {"type": "object", **(function.get("parameters") or _NO_ARGUMENTS)}
        arguments = self.json(schema, lenient=not function.get("strict"))
        return f"{self._literal(before.removeprefix(without))} {arguments} {self._literal(after)}"

    def text_with_calls(self, tools: Tools) -> str:
        head, layout = self._around_arguments[0], self._layout
        tag = next(iter(tags_in(head)), "")
        if not (tag and head.startswith(tag)) or (layout.before + layout.after).strip():
            raise SamplingError(
                "with this chat template, only a call that is required can be held to its schema.\n"
                "Leave `strict` out, or set tool_choice to `required`."
            )
        calls = " | ".join(self.call(tool, without=tag) for tool in tools)
        return f"({self._text_until(tag)} ({calls}))* {self._rule('TEXT{}', _text_without(tag))}"

    @property
    def _around_arguments(self) -> tuple[str, str]:
        if self._layout.around_arguments is None:
            raise SamplingError(
                "this chat template does not write a call's arguments as JSON, so no call can be enforced.\n"
                "Leave tool_choice, `strict` and response_format out."
            )
        return self._layout.around_arguments

    def _text_until(self, markup: str) -> str:
        first, *others = self._pieces(markup)
        if first in self._special:
            return f"{self._rule('TEXT{}', _text_without(markup))} {self._literal(markup)}"
        text = self._rule("text{}", f"{_ANY_TEXT} {_quoted(first)}", "[lazy]")
        return f"{text} {self._literal(''.join(others))}"

    def _literal(self, markup: str) -> str:
        pieces = self._pieces(markup)
        return " ".join(
            f"<[{self._special[one]}]>" if one in self._special else _quoted(one) for one in pieces
        )

    def _pieces(self, markup: str) -> list[str]:
        present = sorted((token for token in self._special if token in markup), key=len, reverse=True)
        return [*filter(None, re.split(f"({'|'.join(map(re.escape, present)) or '(?!)'})", markup))]

    def _rule(self, form: str, body: str, attributes: str = "") -> str:
        name = form.format(next(self._numbers))
        self._rules.append(f"{name}{attributes}: {body}")
        return name


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _text_without(markup: str) -> str:
    return f"{_ANY_TEXT} & ~({_ANY_TEXT} {_quoted(markup)} {_ANY_TEXT})"
