"""Reads a model's replies as its chat template writes them."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from hp_sampling.replies.calls import CallMarkup, Strings, string_arguments
from hp_sampling.replies.layout import Layout
from hp_sampling.replies.markup import ANSWER, KEY, NAME, REASONING, VALUE, without_end, without_start
from hp_sampling.replies.reasoning import THINK, Parts, ReasoningMarkup
from hp_sampling.replies.reply import Call, Reply, Write

Tools = Sequence[Mapping[str, Any]]

# `Reply.text` writes calls in this way, and so does the client of a server.
_NEUTRAL_CALLS = CallMarkup.probe(lambda reply: reply.text)


class ReplyReader:
    """Reads replies. It learns a template's markup from made-up ones, so it needs no table of models.

    Args:
        write: It returns what the template has the model write for a reply, or "" if it cannot.
        prompt: The text that such a reply follows.
        header: The end of that prompt, after the user's last words.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, write: Write, prompt: str, header: str) -> None:
        self._tokenizer, self._write, self._prompt = tokenizer, write, prompt
        self._reasoning = ReasoningMarkup.probe(write, header)
        before, _, self._after = self._without_reasoning(write(Reply(ANSWER))).partition(ANSWER)
        self._before = before if _ else ""
        ends = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token)
        added = tokenizer.added_tokens_decoder.values()
        control = {t.content for t in added if t.special and (t.content in prompt or t.content in ends)}
        control = {token for token in control if token.strip()} - {THINK.opener, THINK.closer}
        self._control_tokens = tuple(sorted(control, key=len, reverse=True))
        self._control = re.compile("|".join(map(re.escape, self._control_tokens)) or "(?!)")

    @property
    def reads_calls(self) -> bool:
        """Whether the template writes tool calls in a form that is understood."""
        return self._calls is not None or self._has_response_template

    def layout(self, prompt: str, tools: Tools = ()) -> Layout:
        """Return the markup of a reply to this prompt."""
        tags, calls = self._tags_after(prompt), self._calls
        return Layout(
            tags,
            is_open=bool(tags and tags.is_open(prompt)),
            is_closed=bool(tags and prompt.rstrip().endswith(tags.closer)),
            before=self._before,
            after=self._after,
            call_start=calls.start if calls and (tools or calls.is_tagged) else None,
            around_arguments=self._around_arguments,
            control=self._control_tokens,
            needs_whole=bool(tools) and not calls and self._has_response_template,
        )

    def read(
        self, text: str, prompt: str = "", tools: Tools = (), known: Sequence[Call] = (), *, cut: bool = False
    ) -> Reply:
        """Read what a model wrote after `prompt`.

        Where the template writes arguments as bare text, they get the types of the `known` calls, and else
        those of the `tools`. `cut` says that the model had not ended the reply.
        """
        reply = self._read(text, prompt, tools, known, cut)
        # Without a schema, transformers takes a string of digits for a number.
        is_settled = cut or reply.unfinished or (known and reply.calls == tuple(known))
        parsed = self._parse(text, prompt, tools) if self._has_response_template and not is_settled else None
        return parsed or reply

    def read_served(self, text: str, prompt: str, *, cut: bool) -> Reply:
        """Read a server's reply, in which the server may or may not have parsed reasoning and calls."""
        assert _NEUTRAL_CALLS
        # A reply that has ended, and shows no reasoning, has had it taken out.
        reasoning, rest = self._split(text, prompt if cut else "", cut)
        reply = _calls_in(rest or "", _NEUTRAL_CALLS, ())
        if not reply.calls:
            return self._read(text, prompt if cut else "", (), (), cut)
        return replace(reply, content=self._clean(self._unwrapped(reply.content)), reasoning=reasoning)

    def reference(self, text: str) -> str:
        """Return a record's own answer as a reply that equals it would be read."""
        return self._clean(self._unwrapped(self._without_reasoning(text)))

    def _tags_after(self, prompt: str) -> ReasoningMarkup | None:
        return self._reasoning or (THINK if THINK.is_open(prompt) else None)

    def _split(self, text: str, prompt: str, cut: bool) -> Parts:
        if not (tags := self._tags_after(prompt)):
            return Parts("", text)
        parts = tags.split(text, tags.is_open(prompt))
        if parts.rest is None and tags.may_stay_open and not cut:
            return tags.split(text, is_open=False)
        return parts

    def _read(self, text: str, prompt: str, tools: Tools, known: Sequence[Call], cut: bool) -> Reply:
        reasoning, rest = self._split(text, prompt, cut)
        if rest is None:
            return Reply(reasoning=reasoning, unfinished=True)
        reply = Reply(rest := self._unwrapped(rest))
        if self._calls and (tools or known or self._calls.is_tagged):
            reply = _calls_in(rest, self._calls, string_arguments(tools, known))
        return replace(reply, content=self._clean(self._unwrapped(reply.content)), reasoning=reasoning)

    def _clean(self, text: str) -> str:
        """Return the text without the template's control tokens. Special tokens of the user's own stay."""
        return self._control.sub("", text)

    def _without_reasoning(self, text: str) -> str:
        rest = self._reasoning.split(text, is_open=False).rest if self._reasoning else None
        return text if rest is None else rest

    def _unwrapped(self, text: str) -> str:
        return without_end(without_start(text, self._before), self._after)

    @cached_property
    def _calls(self) -> CallMarkup | None:
        return CallMarkup.probe(lambda reply: self._unwrapped(self._without_reasoning(self._write(reply))))

    @cached_property
    def _around_arguments(self) -> tuple[str, str] | None:
        text = self._without_reasoning(self._write(Reply(calls=(Call(NAME, {KEY: VALUE}),))))
        found = re.search(rf'\{{\s*"{KEY}"\s*:\s*"{VALUE}"\s*\}}', text)
        return (text[: found.start()].lstrip(), text[found.end() :].rstrip()) if found else None

    @cached_property
    def _has_response_template(self) -> bool:
        """Whether the tokenizer says how to parse replies, and that still fits its chat template."""
        if not getattr(self._tokenizer, "response_template", None):
            return False
        probes = (Reply(ANSWER), Reply(ANSWER, REASONING), Reply(calls=(Call(NAME, {KEY: VALUE}),)))
        written = ((probe, text) for probe in probes if (text := self._write(probe)))
        return all(self._parse(text, self._prompt, ()) == probe for probe, text in written)

    def _parse(self, text: str, prompt: str, tools: Tools) -> Reply | None:
        with suppress(ValueError, LookupError, TypeError, RecursionError):  # as for a broken call
            turn: Any = self._tokenizer.parse_response(
                text, prefix=prompt, tools=[dict(tool) for tool in tools] or None
            )
            calls = (call.get("function", call) for call in turn.get("tool_calls") or ())
            return Reply(
                self._clean(turn.get("content") or ""),
                next(filter(None, map(turn.get, ("reasoning_content", "thinking", "reasoning"))), ""),
                tuple(Call(call["name"], dict(call["arguments"])) for call in calls),
            )
        return None


def _calls_in(text: str, markup: CallMarkup, strings: Strings) -> Reply:
    """Read a text's calls. One in a thought whose tags the template does not know is only a draft."""
    if not text.lstrip().startswith(THINK.opener):
        return markup.read(text, strings)
    thought, closer, rest = text.partition(THINK.closer)
    reply = markup.read(rest, strings)
    return replace(reply, content=thought + closer + reply.content)
