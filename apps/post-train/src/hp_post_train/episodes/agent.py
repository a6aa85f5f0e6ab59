"""Episodes that the user's own code plays, through OpenAI's API on this machine's loopback."""

import asyncio
import inspect
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import openai
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from hp_base import InputError
from hp_eval import Episode, PromptFormat, Question, Turn, as_messages
from hp_eval.served_format import ServedFormat
from hp_post_train.config import PostTrainConfig
from hp_post_train.episodes.player import StagePlayer, described, row_of
from hp_post_train.episodes.stage import Script, Stage, Wait
from hp_post_train.episodes.transcript import Transcript
from hp_post_train.episodes.user_threads import Outcome, shared_loop
from hp_sampling import MAX_NEW_TOKENS, Generation, Prompt, Reply, Request, SamplingClient
from hp_sampling.server import (
    ApiError,
    ApiResponse,
    ChatRequest,
    ChatResponse,
    Listener,
    Preparer,
    ServedModel,
    app_of,
    at_once,
    hosting,
    read_body,
)

_COUNTS = ("tool_calls", "invalid_calls", "tool_seconds", "out_of_context", "failed_episodes")
_MODEL = "hp"
_CONSTRAINED = (
    "the agent forces a schema or a call, and the loss takes those tokens for freely drawn, which biases the "
    "gradient; training/sampler_logprob_gap shows by how much"
)


@dataclass
class _Session:
    """One episode, as its requests show it."""

    number: int
    transcript: Transcript
    prompt: list[Turn] | None = None
    turns: list[Turn] = field(default_factory=list)
    reply: Reply = field(default_factory=Reply)
    counts: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_COUNTS, 0))
    requests: int = 0
    idle_since: float = field(default_factory=time.monotonic)
    open: set[Future[Response]] = field(default_factory=set)
    is_cut: bool = False


class AgentPlayer(StagePlayer):
    """An episode's address holds a secret of its own, which ends with it."""

    def __init__(self, config: PostTrainConfig, prompt_format: PromptFormat, entry: Any) -> None:
        super().__init__(config, prompt_format)
        self._agent = agent = self._load(entry, "grpo.agent")
        self.identity = name = getattr(getattr(agent, "func", agent), "__name__", type(agent).__name__)
        try:
            inspect.signature(agent).bind("client", "record")
        except TypeError as error:
            raise InputError(
                f"grpo.agent {name} cannot be called ({error}).\n"
                f"Write it as `async def {name}(client, record)`."
            ) from None
        self._own_reward(name)
        self._served = ServedFormat(prompt_format)
        self._preparers: dict[SamplingClient, Preparer] = {}
        self._sessions: dict[str, _Session] = {}

    def check(self, questions: Sequence[Question]) -> None:
        """The agent makes its own prompts."""

    @contextmanager
    def _playing(self, stage: Stage) -> Iterator[None]:
        if stage.engine not in self._preparers:
            model = ServedModel(_MODEL, self._served, max_new_tokens=MAX_NEW_TOKENS)
            self._preparers = {stage.engine: Preparer(stage.engine, model)}
        preparer, listener = self._preparers[stage.engine], Listener()
        routes = [
            Route("/{secret}/v1/models", self._models),
            *(
                Route(f"/{{secret}}/v1/{path}", partial(self._take, stage, prepare), methods=["POST"])
                for path, prepare in (
                    ("chat/completions", preparer.chat),
                    ("completions", preparer.completion),
                )
            ),
        ]
        self._url, self._heard_at, self._has_logits = listener.url, time.monotonic(), stage.engine.has_logits
        with listener.socket, hosting(app_of(routes), listener):
            yield

    def _script(
        self, stage: Stage, number: int, question: Question, transcript: Transcript
    ) -> Script[Episode]:
        secret, loop = secrets.token_urlsafe(16), shared_loop()
        self._sessions[secret] = session = _Session(number, transcript)
        future = loop.start(self._run(f"{self._url}/{secret}/v1", row_of(question)))
        self._heard_at = time.monotonic()

        def deadline() -> float:
            # Agents share an event loop, so one may be waiting for another that is at work.
            return (
                time.monotonic() if session.open or stage.engine.unfinished else self._heard_at
            ) + self._tool_seconds

        try:
            yield Wait(future, deadline)
        finally:
            del self._sessions[secret]
            for response in list(session.open):
                _settle(response, ApiError(404, "the episode has ended."))
            late = Outcome(error=TimeoutError(f"no request in grpo.tool_seconds={self._tool_seconds:g}"))
            outcome = future.result() if future.done() else late
            if outcome is late:
                threading.Thread(target=loop.give_up, args=[future], daemon=True).start()
        if outcome.error:
            session.counts["failed_episodes"] = 1
            consequence = "It gives no score then, and training/failed_episodes counts that"
            self._tell_failure("the agent", outcome.error, consequence)
        return transcript.episode(
            is_cut=session.is_cut,
            prompt=session.prompt or question.messages,
            turns=session.turns,
            reply=session.reply,
            reward=outcome.value,
            counts=session.counts,
            failure=f"the agent failed with {described(outcome.error)}.\nCorrect it."
            if outcome.error
            else "",
        )

    async def _run(self, url: str, record: dict[str, Any]) -> Any:
        # No proxy gets these requests, and plain HTTP needs no certificates, which are slow to load.
        http = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)
        async with openai.AsyncOpenAI(base_url=url, api_key="none", timeout=None, http_client=http) as client:
            if inspect.iscoroutinefunction(self._agent):
                return await self._agent(client, record)
            result = await asyncio.to_thread(self._agent, client, record)
            return await result if inspect.isawaitable(result) else result

    def _session(self, request: HttpRequest) -> _Session:
        if session := self._sessions.get(request.path_params["secret"]):
            return session
        raise ApiError(404, "no episode has this address.\nUse the client that the agent was given.")

    async def _models(self, request: HttpRequest) -> Response:
        self._session(request)
        return JSONResponse({"object": "list", "data": [{"id": _MODEL, "object": "model", "created": 0}]})

    async def _take(
        self, stage: Stage, prepare: Callable[[bytes], ApiResponse], request: HttpRequest
    ) -> Response:
        """Hand a request to the stage, whose thread alone uses the tokenizer and the engine."""
        session, response = self._session(request), Future[Response]()
        body = await read_body(request, ServedModel.max_body_bytes)
        session.open.add(response)
        self._session(request)  # From here on, the episode's end settles the response.
        stage.post(session.number, self._answer(session, partial(prepare, body), response))
        return await asyncio.wrap_future(response)

    def _answer(
        self, session: _Session, prepare: Callable[[], ApiResponse], sent: Future[Response]
    ) -> Script[None]:
        if len(session.open) == 1 and session.requests:
            session.counts["tool_seconds"] += time.monotonic() - session.idle_since
        try:
            response = prepare()
            rendered, request = self._admit(session, response)
        except (ApiError, InputError) as error:
            _settle(sent, error)
        else:
            generations = yield request
            if request.constraint and (
                failure := next((one.error for one in generations if one.error), None)
            ):
                _settle(sent, failure)
            else:
                self._record(session, response, rendered, generations)
                _settle(sent, at_once(response, generations))
        session.open.discard(sent)
        session.idle_since = self._heard_at = time.monotonic()

    def _admit(self, session: _Session, response: ApiResponse) -> tuple[Prompt, Request]:
        if len(response.requests) > 1:
            raise ApiError(400, "a request in an episode has one prompt.\nSend each on its own.", "prompt")
        if session.requests == self._keys.max_turns:
            session.is_cut = True
            message = f"the episode has had its grpo.max_turns={self._keys.max_turns} replies."
            raise ApiError(400, message, code="max_turns_exceeded")
        (asked,), rendered = response.requests, response.requests[0].prompt
        if _is_only_strict(response.body):  # The loss takes the model's own probabilities.
            asked = replace(asked, constraint=None)
        if (asked.constraint or asked.top_logprobs) and not self._has_logits:
            message = "generation.endpoint takes no schema, forced call or top_logprobs.\nLeave that out."
            raise ApiError(400, message)
        if asked.constraint:
            self._tell_once("constraint", _CONSTRAINED)
        if not (request := session.transcript.request(rendered, asked)):
            session.is_cut, session.counts["out_of_context"] = True, 1
            message = (
                f"the prompt fills the episode's {session.transcript.context:,} tokens (data.max_seq_len)."
            )
            raise ApiError(400, message, "messages", "context_length_exceeded")
        session.requests, session.is_cut, response.requests = session.requests + 1, False, [request]
        return rendered, request

    def _record(
        self,
        session: _Session,
        response: ApiResponse,
        rendered: Prompt,
        generations: Sequence[Generation],
    ) -> None:
        body, read = response.body, None
        if isinstance(response, ChatResponse) and isinstance(body, ChatRequest):
            response.next_call_id, read = (
                session.transcript.next_call_id,
                partial(response.replies.whole, cut=False),
            )
            asked, tools = as_messages(self._served.turns(body)), {one.function.name for one in body.tools}
        else:
            asked, tools = (
                [{"role": "user", "content": self._format.tokenizer.decode(list(rendered.token_ids))}],
                set(),
            )
        if session.prompt is None:
            session.prompt = asked
        else:  # What follows the model's last turn is new.
            own = [at for at, turn in enumerate(asked) if turn["role"] == "assistant"]
            session.turns += asked[own[-1] + 1 if own else 0 :]
        for completion in (one.completion() for one in generations):
            session.transcript.add(rendered, completion, read)
            cut = completion.finish_reason == "length"
            session.reply = reply = read(completion.text, cut=cut) if read else Reply(completion.text)
            session.turns.append(reply.turn)
            invalid = sum(call.name not in tools for call in reply.calls) + bool(reply.broken_call)
            session.counts["tool_calls"] += len(reply.calls) + bool(reply.broken_call)
            session.counts["invalid_calls"] += invalid


def _is_only_strict(body: object) -> bool:
    """Return whether a constraint would come from a tool's `strict` alone, which frameworks set unasked."""
    return (
        isinstance(body, ChatRequest)
        and bool(body.tools)
        and body.tool_choice == "auto"
        and not (body.response_format.type != "text" or body.guided_json or body.structured_outputs.json_)
    )


def _settle(sent: Future[Response], result: Response | Exception) -> None:
    if not sent.done() and sent.set_running_or_notify_cancel():
        sent.set_exception(result) if isinstance(result, Exception) else sent.set_result(result)
