"""Turns a request's body into the engine's requests, and refuses what cannot be done as it is asked."""

import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from hp_sampling.classifying import Labels
from hp_sampling.constraints import Constraint, Constraints
from hp_sampling.engine.client import SamplingClient
from hp_sampling.replies.layout import Layout
from hp_sampling.replies.reader import ReplyReader, Tools
from hp_sampling.replies.streaming import ReplyStream
from hp_sampling.sequences import Prompt, Request
from hp_sampling.server.errors import ApiError
from hp_sampling.server.responses import ChatResponse, CompletionResponse, LabelResponse, Vocabulary
from hp_sampling.server.schema import Body, ChatRequest, CompletionRequest, Tool


class ChatFormat(Protocol):
    """How a model is asked a conversation. One thread at a time calls it."""

    def render(self, request: ChatRequest) -> tuple[Prompt, ReplyReader]:
        """Return the prompt, and the reader of its replies. A bad conversation raises InputError."""

    def answer_ids(self, request: ChatRequest, answers: Sequence[str]) -> Sequence[Sequence[int]]:
        """Return the tokens with which the model would give each of these answers, and end its turn."""


@dataclass(frozen=True)
class ServedModel:
    """A model's name, format and limits, and the settings of a request that gives none."""

    name: str
    chat_format: ChatFormat
    context: int | None = None
    max_new_tokens: int = 512
    temperature: float = 0.0
    top_p: float = 1.0
    max_body_bytes: int = 4 << 20
    labels: Labels | None = None  # what a chat's answer is chosen among, unless it asks for another form
    is_sampler: bool = (
        False  # whether a completion's `token_logprobs` are at its temperature, as training needs
    )


class Preparer:
    """It renders prompts and compiles grammars, which takes a while and so has a thread of its own."""

    def __init__(self, engine: SamplingClient, model: ServedModel) -> None:
        self._engine, self.model = engine, model
        self._constraints = Constraints(engine.tokenizer, engine.vocab_size, engine.stop_token_ids)
        self._vocabulary = Vocabulary(engine.tokenizer, engine.stop_token_ids, self._constraints.token_bytes)
        self._constraints.token_bytes(0)  # Reading the vocabulary now spares the first request a wait.

    def chat(self, text: bytes) -> ChatResponse:
        body = ChatRequest.parse(text)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs.\nSet that to true.", "top_logprobs")
        prompt, reader = self.model.chat_format.render(body)
        prompt = self._checked(prompt, "messages")
        if prompt.inputs:  # Images are decoded here, and not between the engine's steps.
            inputs = prompt.inputs()
            prompt = replace(prompt, inputs=lambda: inputs)
        rendered = str(self._engine.tokenizer.decode(list(prompt.token_ids)))
        replies = ReplyStream(reader, rendered, body.shown_tools)
        constraint, labels = self._for_chat(body, replies.layout), self.model.labels
        requests = self._requests(body, [prompt], constraint, body.top_logprobs)
        if labels and not (constraint or body.shown_tools):
            answers = self.model.chat_format.answer_ids(body, labels.names)
            return LabelResponse(
                body, requests[0], self.model.name, self._vocabulary, replies, labels, answers
            )
        return ChatResponse(body, requests, self.model.name, self._vocabulary, replies)

    def completion(self, text: bytes) -> CompletionResponse:
        body, tokenizer = CompletionRequest.parse(text), self._engine.tokenizer
        if body.echo and body.logprobs is not None:
            raise ApiError(400, "a prompt's own logprobs are not supported.\nLeave echo out.", "echo")
        encoded = (
            tokenizer.encode(one, verbose=False) if isinstance(one, str) else one for one in body.prompt
        )
        prompts = [self._checked(Prompt(ids), "prompt") for ids in encoded]
        constraint, model = self._for_answer(body, Layout(), ()), self.model
        requests = self._requests(body, prompts, constraint, body.logprobs or 0)
        if body.ignore_eos or body.stop_token_ids:
            if constraint:
                message = (
                    "a constrained answer ends at the model's own tokens.\nLeave ignore_eos and these out."
                )
                raise ApiError(400, message, "stop_token_ids")
            stops = {*body.stop_token_ids, *(() if body.ignore_eos else self._engine.stop_token_ids)}
            requests = [replace(request, stop_token_ids=stops) for request in requests]
        return CompletionResponse(body, requests, model.name, self._vocabulary, as_sampled=model.is_sampler)

    def _checked(self, prompt: Prompt, field: str) -> Prompt:
        length, context = len(prompt.token_ids), self.model.context
        if context and length >= context:
            message = (
                f"the prompt has {length:,} tokens, and the model's context is {context:,}.\nShorten it."
            )
            raise ApiError(400, message, field, "context_length_exceeded")
        return self._engine.checked(prompt)

    def _requests(
        self, body: Body, prompts: Sequence[Prompt], constraint: Constraint | None, top_logprobs: int
    ) -> list[Request]:
        model, earlier, requests = self.model, Counter[tuple[int, ...]](), []
        limit = body.max_completion_tokens or body.max_tokens or model.max_new_tokens
        seed = secrets.randbits(63) if body.seed is None else body.seed
        for prompt in prompts:
            ids = tuple(prompt.token_ids)
            request = Request(
                prompt,
                n=body.n,
                max_new_tokens=min(limit, model.context - len(ids)) if model.context else limit,
                temperature=model.temperature if body.temperature is None else body.temperature,
                top_p=body.top_p or model.top_p,
                seed=seed,
                first=earlier[ids],  # Equal prompts get different answers.
                stop=body.stop,
                constraint=constraint,
                top_logprobs=top_logprobs,
            )
            earlier[ids] += body.n
            requests.append(request)
        return requests

    def _for_chat(self, body: ChatRequest, layout: Layout) -> Constraint | None:
        tools, choice = body.shown_tools, body.tool_choice
        if isinstance(choice, Tool):
            tools = tuple(tool for tool in tools if tool["function"]["name"] == choice.function.name)
        if choice not in ("none", "auto"):
            if not tools:
                message = "tool_choice asks for a tool that is not in tools.\nAdd it there."
                raise ApiError(400, message, "tool_choice")
            return self._constraints.call(tools, layout)
        if constraint := self._for_answer(body, layout, tools):
            return constraint
        is_strict = any(tool["function"].get("strict") for tool in tools)
        return self._constraints.text_or_calls(tools, layout) if is_strict else None

    def _for_answer(self, body: Body, layout: Layout, tools: Tools) -> Constraint | None:
        form, structured = body.response_format, body.structured_outputs
        schemas = [one for one in (structured.json_, body.guided_json) if one is not None]
        if form.type != "text":
            schemas.append(form.json_schema.schema_ if form.json_schema else {"type": "object"})
        choices = [one for one in (structured.choice, body.guided_choice) if one]
        if len(schemas) + len(choices) > 1 or (choices and tools):
            message = "a list of choices goes with no schema or tools, and there is one schema.\nKeep one."
            raise ApiError(400, message, "structured_outputs")
        if choices:
            return self._constraints.choice(choices[0], layout)
        return self._constraints.json(schemas[0], layout, tools) if schemas else None
