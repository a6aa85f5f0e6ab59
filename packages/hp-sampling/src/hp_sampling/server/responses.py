"""Writes generations as OpenAI's responses: whole, or as the chunks of a stream."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from random import Random
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from hp_sampling.classifying import Labels
from hp_sampling.engine.generation import Generation
from hp_sampling.replies.reply import Call
from hp_sampling.replies.streaming import ReplyStream, TextStream
from hp_sampling.sequences import Request
from hp_sampling.server.schema import Body, ChatRequest, CompletionRequest

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


class Vocabulary(NamedTuple):
    tokenizer: PreTrainedTokenizerBase
    stop_token_ids: Collection[int]
    bytes_of: Callable[[int], bytes]

    def text_of(self, token: int) -> str:
        return self.bytes_of(token).decode(errors="replace")


@dataclass
class _Sent:
    """How much of one choice the client has: in tokens, and in characters of each text."""

    tokens: int = 0
    content: int = 0
    reasoning: int = 0
    offset: int = 0
    has_begun: bool = False
    has_ended: bool = False


class ApiResponse(ABC):
    """The response to one request. A whole one is written as a stream's only chunk, so the two agree."""

    _ID_PREFIX: str
    _OBJECT: str
    _CHUNK_OBJECT: str

    def __init__(self, body: Body, requests: Sequence[Request], name: str, vocabulary: Vocabulary) -> None:
        self.body, self.requests, self.streams, self._vocabulary = body, requests, body.stream, vocabulary
        self._with_ids, self._with_usage = body.return_token_ids, body.stream_options.include_usage
        self._head: Json = {
            "id": f"{self._ID_PREFIX}-{secrets.token_hex(12)}",
            "object": self._CHUNK_OBJECT if body.stream else self._OBJECT,
            "created": int(time.time()),
            "model": body.model or name,
        }
        self._sent = [_Sent() for _ in range(body.n * len(requests))]
        own = requests[0].stop_token_ids
        decoding = (vocabulary.tokenizer, vocabulary.stop_token_ids if own is None else own, body.stop)
        self._texts = [TextStream(*decoding) for _ in self._sent if body.stream]

    def whole(self, generations: Sequence[Generation]) -> Json:
        choices = [self._choice(index, generation) for index, generation in enumerate(generations)]
        return self._head | self._prompt_ids() | {"choices": choices, "usage": _usage(generations)}

    def chunks(self, generations: Sequence[Generation]) -> Iterator[Json]:
        """Yield what is new in each choice. The engine may be adding to them meanwhile."""
        for index, (generation, sent) in enumerate(zip(generations, self._sent, strict=False)):
            has_news = generation.finish_reason or len(generation.logprobs) > sent.tokens
            if has_news and not sent.has_ended:
                first = {} if sent.has_begun else self._prompt_ids()
                yield self._head | first | {"choices": [self._choice(index, generation)]}

    def last_chunks(self, generations: Sequence[Generation]) -> list[Json]:
        return [self._head | {"choices": [], "usage": _usage(generations)}] if self._with_usage else []

    def _choice(self, index: int, generation: Generation) -> Json:
        sent, reason = self._sent[index], generation.finish_reason
        # The reason is read first, since the engine writes it last.
        new = slice(sent.tokens, len(generation.logprobs))
        ids = generation.token_ids[new]
        text = generation.completion().text if reason else self._texts[index].add(ids)
        choice: Json = {
            "index": index,
            "finish_reason": reason,
            "logprobs": self._logprobs(generation, new, sent),
        }
        choice |= self._content(generation, text, reason, sent) | (
            {"token_ids": ids} if self._with_ids else {}
        )
        sent.tokens, sent.has_begun, sent.has_ended = new.stop, True, bool(reason)
        return choice

    def _prompt_ids(self) -> Json:
        is_given = self._with_ids and len(self.requests) == 1
        return {"prompt_token_ids": self.requests[0].prompt.token_ids} if is_given else {}

    @abstractmethod
    def _content(self, generation: Generation, text: str, reason: str | None, sent: _Sent) -> Json:
        """Return a choice's fields for the part of `text` that has not been sent, and note it as sent."""

    @abstractmethod
    def _logprobs(self, generation: Generation, new: slice, sent: _Sent) -> Json | None: ...


class ChatResponse(ApiResponse):
    _ID_PREFIX, _OBJECT, _CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self,
        body: ChatRequest,
        requests: Sequence[Request],
        name: str,
        vocabulary: Vocabulary,
        replies: ReplyStream,
    ) -> None:
        super().__init__(body, requests, name, vocabulary)
        self._body, self.replies = body, replies
        self.next_call_id: Callable[[], str] = lambda: f"call_{secrets.token_hex(12)}"

    def _content(self, generation: Generation, text: str, reason: str | None, sent: _Sent) -> Json:
        reply = self.replies.whole(text, cut=reason == "length") if reason else self.replies.so_far(text)
        content, calls = reply.turn["content"], reply.calls[: None if self._body.parallel_tool_calls else 1]
        if self._body.tool_choice == "none":
            content, calls = reply.text, ()
        message: Json = {} if sent.has_begun else {"role": "assistant"}
        message["content"] = content[sent.content :] or (None if calls else "")
        if reasoning := reply.reasoning[sent.reasoning :]:
            # Clients know one name or the other.
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}
        sent.content, sent.reasoning = max(sent.content, len(content)), sent.reasoning + len(reasoning)
        if calls:
            message["tool_calls"] = [self._call(index, call) for index, call in enumerate(calls)]
        reason = "tool_calls" if calls and reason == "stop" else reason
        return {"delta" if self.streams else "message": message, "finish_reason": reason}

    def _call(self, index: int, call: Call) -> Json:
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        whole = {"id": self.next_call_id(), "type": "function", "function": function}
        return whole | {"index": index} if self.streams else whole

    def _logprobs(self, generation: Generation, new: slice, sent: _Sent) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            text, raw = self._vocabulary.text_of(token), self._vocabulary.bytes_of(token)
            return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(raw)}

        if not self._body.logprobs:
            return None
        entries = [
            entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top]}
            for token, logprob, top in _positions(generation, new)
        ]
        return {"content": entries}


class LabelResponse(ChatResponse):
    """It has every label scored, and answers with the likeliest, or at a temperature draws one."""

    def __init__(
        self,
        body: ChatRequest,
        asked: Request,
        name: str,
        vocabulary: Vocabulary,
        replies: ReplyStream,
        labels: Labels,
        answers: Sequence[Sequence[int]],
    ) -> None:
        scoring = Request.scoring(asked.prompt, answers, asked.top_logprobs)
        super().__init__(body, [scoring], name, vocabulary, replies)
        self._asked, self._labels, self._probabilities = asked, labels, dict[str, float]()

    def whole(self, generations: Sequence[Generation]) -> Json:
        return super().whole(self._chosen(generations))

    def chunks(self, generations: Sequence[Generation]) -> Iterator[Json]:
        is_ready = generations and all(one.finish_reason for one in generations)
        return super().chunks(self._chosen(generations) if is_ready else ())

    def last_chunks(self, generations: Sequence[Generation]) -> list[Json]:
        return super().last_chunks(self._chosen(generations))

    def _chosen(self, generations: Sequence[Generation]) -> list[Generation]:
        asked, labels = self._asked, self._labels
        self._probabilities = labels.probabilities([sum(one.logprobs) for one in generations])
        names, shares = list(self._probabilities), list(self._probabilities.values())
        weights = [(one / shares[0]) ** (1 / asked.temperature) if asked.temperature else 0 for one in shares]
        weights[0] = 1
        nucleus = bisect_left(sums := list(accumulate(weights)), asked.top_p * sums[-1]) + 1
        drawn = Random(str(asked.seed)).choices(names[:nucleus], weights[:nucleus], k=asked.n)
        return [generations[labels.names.index(name)] for name in drawn]

    def _content(self, generation: Generation, text: str, reason: str | None, sent: _Sent) -> Json:
        label = self._labels.names[generation.number]
        message = {"delta" if self.streams else "message": {"role": "assistant", "content": label}}
        return message | {"confidence": self._probabilities[label], "probabilities": self._probabilities}


class CompletionResponse(ApiResponse):
    _ID_PREFIX, _OBJECT, _CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(
        self,
        body: CompletionRequest,
        requests: Sequence[Request],
        name: str,
        vocabulary: Vocabulary,
        *,
        as_sampled: bool = False,
    ) -> None:
        """With `as_sampled`, the chosen tokens' log-probabilities are those at the request's temperature."""
        super().__init__(body, requests, name, vocabulary)
        self._body, self._as_sampled = body, as_sampled and requests[0].temperature > 0
        self._echoes = [
            one if isinstance(one, str) else str(vocabulary.tokenizer.decode(one))
            for one in body.prompt
            if body.echo
        ]

    def _choice(self, index: int, generation: Generation) -> Json:
        is_first, choice = not self._sent[index].has_begun, super()._choice(index, generation)
        if is_first and self._echoes:
            choice["text"] = self._echoes[index // self._body.n] + choice["text"]
        if is_first and self._with_ids:
            choice["prompt_token_ids"] = generation.request.prompt.token_ids
        return choice

    def _content(self, generation: Generation, text: str, reason: str | None, sent: _Sent) -> Json:
        new, sent.content = text[sent.content :], len(text)
        return {"text": new}

    def _logprobs(self, generation: Generation, new: slice, sent: _Sent) -> Json | None:
        if self._body.logprobs is None:
            return None
        text_of, positions = self._vocabulary.text_of, _positions(generation, new)
        tokens = [text_of(token) for token, _, _ in positions]
        *offsets, sent.offset = accumulate(map(len, tokens), initial=sent.offset)
        # The chosen token is always listed. Where several have one text, it has the likeliest's value.
        likeliest = [
            {text_of(one): max(value, _LEAST_LOGPROB) for one, value in [(token, logprob), *reversed(top)]}
            for token, logprob, top in positions
        ]
        return {
            "tokens": tokens,
            "token_logprobs": (generation.sampled_logprobs if self._as_sampled else generation.logprobs)[new],
            "top_logprobs": [dict(sorted(some.items(), key=lambda item: -item[1])) for some in likeliest],
            "text_offset": offsets,
        }


def _positions(generation: Generation, new: slice) -> list[tuple[int, float, list[tuple[int, float]]]]:
    ids = generation.token_ids[new]
    return [*zip(ids, generation.logprobs[new], generation.top_logprobs[new] or [[]] * len(ids), strict=True)]


def _usage(generations: Sequence[Generation]) -> Json:
    """Count each prompt once, however many completions it has."""
    firsts = {id(one.request): one for one in reversed(generations)}.values()
    prompt = sum(len(one.request.prompt.token_ids) for one in firsts)
    completion = sum(len(one.token_ids) for one in generations)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(one.cached_tokens for one in firsts)},
    }
