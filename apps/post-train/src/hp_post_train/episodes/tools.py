"""Episodes in which the model calls tools and an environment's methods, under TRL's contracts."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from hp_base import InputError, digest, load_functions
from hp_data import Message, Record, ToolCall
from hp_eval import Episode, PromptFormat, Question, as_messages
from hp_post_train.config import PostTrainConfig
from hp_post_train.episodes.player import StagePlayer, described
from hp_post_train.episodes.stage import Script, Stage
from hp_post_train.episodes.transcript import Transcript
from hp_post_train.episodes.user_threads import Lane, Outcome
from hp_sampling import Call, Reply, Request, Toolbox
from hp_trainer import ScoringFailed

_COUNTS = ("tool_calls", "invalid_calls", "failed_calls", "cut_results", "tool_seconds", "out_of_context")
_SHORTEST_CUT = 100
_UNWRITABLE = ValueError("the result spells a turn of the conversation")


class ToolPlayer(StagePlayer):
    """Making it builds one environment, to read its methods."""

    def __init__(
        self,
        config: PostTrainConfig,
        prompt_format: PromptFormat,
        tools: Sequence[Any],
        factories: Sequence[Any],
    ) -> None:
        super().__init__(config, prompt_format)
        self._tools = [tool for entry in tools for tool in self._load_tools(entry)]
        self._factory = self._load(factories[0], "grpo.environment") if factories else None
        probe = self._probe(self._factory) if self._factory else None
        self._schemas = Toolbox([*self._tools, *_methods(probe).values()]).schemas
        self.identity = digest(self._schemas)
        if hasattr(probe, "get_reward"):
            self._own_reward(type(probe).__name__)
        self._is_tried = False

    def check(self, question: Question) -> None:
        record = question.record
        if not record.prompt or record.prefill:
            raise InputError(
                f"{question.place}: an episode begins with whole turns, and not with ids or a prefill.\n"
                "Give the prompt as text or as turns."
            )
        if not self._is_tried:
            self._format.require_tool_support(shown := self._record(record, record.prompt))
            length = len(self._format.encode(shown, question.place).token_ids)
            if length >= self._format.settings.max_seq_len:
                raise InputError(self._too_long(question))
            self._is_tried = True

    def _script(
        self, stage: Stage, number: int, question: Question, transcript: Transcript
    ) -> Script[Episode]:
        with closing(Lane()) as lane:
            prompt, environment, reward = list(question.record.prompt), None, None
            if self._factory:
                environment = yield from self._needed(lane, self._factory, question, "grpo.environment")
                columns = {
                    str(name): value for name, value in deepcopy(dict(question.record.columns)).items()
                }
                added = yield from self._needed(
                    lane, partial(environment.reset, **columns), question, "reset"
                )
                if not isinstance(added, str | None):
                    raise ScoringFailed(
                        f"reset returned a {type(added).__name__} on {question.place}.\nReturn text, or None."
                    )
                prompt[-1] = replace(prompt[-1], content=prompt[-1].content + (added or ""))
            play = _Play(self, lane, _methods(environment), question, prompt, transcript)
            reply = yield from play.run()
            if self.rewards and environment is not None:
                reward = yield from self._needed(lane, environment.get_reward, question, "get_reward")
        return transcript.episode(
            is_cut=bool(reply.calls or play.counts["out_of_context"]),
            prompt=as_messages(prompt),
            turns=as_messages(play.turns),
            reply=reply,
            reward=reward,
            environment=environment,
            counts={name: play.counts[name] for name in _COUNTS},
        )

    def _needed(self, lane: Lane, function: Callable[[], Any], question: Question, name: str) -> Script[Any]:
        """No fault here is the model's, so it ends the run as a reward's does."""
        outcome = yield from lane.start(function, self._timeout)
        if outcome.error:
            raise ScoringFailed(
                f"{name} failed on {question.place}: {described(outcome.error)}.\nCorrect it."
            )
        return outcome.value

    def _record(self, record: Record, turns: Sequence[Message]) -> Record:
        return replace(record, messages=tuple(turns), tools=self._schemas, rejected=None)

    def _too_long(self, question: Question) -> str:
        limit = self._format.settings.max_seq_len
        return f"{question.place}: with its tools, the prompt fills data.max_seq_len={limit}.\nRaise that."

    def _load_tools(self, entry: Any) -> list[Callable[..., Any]]:
        if isinstance(entry, str) and entry.endswith(".py"):
            if not (found := load_functions(entry, "grpo.tools")):
                raise InputError(f"grpo.tools {entry} holds no function.\nName one as file.py:name.")
            return found
        return [self._load(entry, "grpo.tools")]

    @staticmethod
    def _probe(factory: Callable[[], Any]) -> Any:
        try:
            probe = factory()
        except (Exception, SystemExit) as error:  # The user's code may raise anything.
            raise InputError(
                f"grpo.environment failed: {described(error)}.\nIt must make an instance without arguments."
            ) from None
        if not callable(getattr(probe, "reset", None)):
            raise InputError(
                f"grpo.environment gives a {type(probe).__name__}, which has no reset.\n"
                "Add `def reset(self, **columns)`."
            )
        return probe


class _Play:
    """The turns of one episode, after its prompt."""

    def __init__(
        self,
        player: ToolPlayer,
        lane: Lane,
        methods: dict[str, Callable[..., Any]],
        question: Question,
        prompt: Sequence[Message],
        transcript: Transcript,
    ) -> None:
        self._player, self._lane, self._methods = player, lane, methods
        self._question, self._prompt, self._transcript = question, prompt, transcript
        self._toolbox = Toolbox([*player._tools, *methods.values()])
        self.turns, self.counts = list[Message](), Counter[str]()

    def run(self) -> Script[Reply]:
        """Return the model's last reply. Its calls, if it has any, got no result."""
        player, reply, results = self._player, Reply(), list[str]()
        form, record = player._format, self._question.record
        while asked := self._request(results):
            rendered, request = asked
            (generation,) = yield request
            completion, text = generation.completion(), str(form.tokenizer.decode(list(rendered)))
            read = partial(form.reader(record).read, prompt=text, tools=player._schemas)
            reply = read(completion.text, cut=completion.finish_reason == "length")
            self._transcript.add(rendered, completion, read)
            numbered = enumerate(reply.calls, self.counts["tool_calls"] + 1)
            calls = tuple(ToolCall(*call, f"call{n:05}") for n, call in numbered)  # Mistral asks for nine.
            self.turns.append(Message("assistant", reply.turn["content"], reply.reasoning, calls))
            self.counts.update(
                tool_calls=len(calls) + bool(reply.broken_call), invalid_calls=bool(reply.broken_call)
            )
            if not calls or sum(turn.role == "assistant" for turn in self.turns) == player._keys.max_turns:
                return reply
            results = yield from self._results(reply.calls)
        self.counts["out_of_context"] = 1
        if not self.turns:
            player._failure = player._too_long(self._question)
        return reply

    def _request(self, results: Sequence[str]) -> tuple[Sequence[int], Request] | None:
        """Add the results as turns, if a reply fits after them. Those that are cut anyway are cut to fit."""
        player, calls = self._player, self.turns[-1].tool_calls if self.turns else ()
        most = limit = player._keys.max_result_chars
        while limit >= _SHORTEST_CUT:
            added = [
                Message(
                    "tool",
                    _cut(text, limit) if len(text) > most else text,
                    name=call.name,
                    tool_call_id=call.id,
                )
                for call, text in zip(calls, results, strict=True)
            ]
            record = player._record(self._question.record, [*self._prompt, *self.turns, *added])
            try:
                rendered = player._format.encode(record, self._question.place, to_fit=False).token_ids
            except InputError as error:
                if not calls:
                    raise ScoringFailed(str(error)) from None
                if results == (failures := [Toolbox.failure(_UNWRITABLE)] * len(calls)):
                    return None  # The template refuses the model's own turn.
                results = failures
                continue
            cut = sum(len(text) > most for text in results)
            if request := self._transcript.request(rendered):
                self.turns += added
                self.counts["cut_results"] += cut
                return rendered, request
            limit = limit // 2 if cut else 0
        return None

    def _results(self, calls: Sequence[Call]) -> Script[list[str]]:
        """Plain tools run together, and the environment's methods one after the other."""
        player, texts, started = self._player, dict[int, str](), dict[int, Script[Outcome]]()
        for at, call in enumerate(calls):
            try:
                function = self._toolbox.bound(call)
            except (LookupError, TypeError, ValueError) as error:
                texts[at] = Toolbox.failure(error)
                self.counts["invalid_calls"] += 1
            else:
                started[at] = self._start(call.name, function)
        for at, script in started.items():
            outcome = yield from script
            self.counts["tool_seconds"] += outcome.seconds  # type: ignore[assignment]
            if outcome.error:
                who = f"the tool {calls[at].name}"
                player._tell_once(
                    who, outcome.error, "The model is told, and training/failed_calls counts it"
                )
                self.counts["failed_calls"] += 1
            texts[at] = Toolbox.failure(outcome.error) if outcome.error else outcome.value
        return [texts[at] for at in range(len(calls))]

    def _start(self, name: str, function: Callable[[], Any]) -> Script[Outcome]:
        seconds = self._player._tool_seconds

        def in_its_turn() -> Script[Outcome]:
            return (yield from self._lane.start(partial(_as_text, function), seconds))

        if name in self._methods:
            return in_its_turn()
        with closing(Lane()) as lane:
            return lane.start(partial(_as_text, function), seconds)


def _as_text(function: Callable[[], Any]) -> Any:
    """Writing a result out runs the user's code too."""

    async def awaited() -> str:
        return Toolbox.as_text(await result)

    return awaited() if inspect.isawaitable(result := function()) else Toolbox.as_text(result)


def _cut(text: str, limit: int) -> str:
    mark = f"\n[cut off; the whole result has {len(text):,} characters]"
    return text[: limit - len(mark)] + mark


def _methods(environment: object) -> dict[str, Callable[..., Any]]:
    """Return an environment's tools. They are listed on its class, so that no property is evaluated."""
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
    return {
        name: getattr(environment, name)
        for name in names
        if name[0] != "_" and name not in ("reset", "get_reward")
    }
