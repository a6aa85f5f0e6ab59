"""Episodes in which the model calls tools and an environment's methods, under TRL's contracts."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from heapq import nlargest
from typing import Any

from hp_base import InputError, digest, load_functions
from hp_data import MARKS, Message, Record, ToolCall
from hp_eval import Episode, PromptFormat, Question, as_messages
from hp_post_train.config import PostTrainConfig
from hp_post_train.episodes.calls import Caller, Result
from hp_post_train.episodes.player import StagePlayer, described, row_of
from hp_post_train.episodes.stage import Script, Stage
from hp_post_train.episodes.transcript import Transcript
from hp_post_train.episodes.user_threads import Lane
from hp_sampling import Prompt, Reply, Request, Toolbox
from hp_trainer import ScoringFailed

_COUNTS = ("tool_calls", "invalid_calls", "failed_calls", "cut_results", "tool_seconds", "out_of_context")
_SHORTEST_CUT, _MEASURED = 100, 20  # characters; the longest prompts
_UNWRITABLE = ValueError("the result spells a turn of the conversation")


@dataclass
class _Play:
    """An episode so far."""

    question: Question
    transcript: Transcript
    turns: list[Message]  # with those of the prompt
    reply: Reply = field(default_factory=Reply)
    counts: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_COUNTS, 0))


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
        self._caller, self._is_tried = Caller(self._tool_seconds, self._keys.max_concurrent_calls), False
        self._shows_images = False  # whether the template is known to, in a tool's turn

    def check(self, questions: Sequence[Question]) -> None:
        if odd := next((one for one in questions if not one.record.prompt or one.record.prefill), None):
            raise InputError(
                f"{odd.place}: an episode begins with whole turns, and not with ids or a prefill.\n"
                "Give the prompt as text or as turns."
            )
        if self._is_tried:
            return
        for question in nlargest(
            _MEASURED, questions, lambda q: sum(len(t.content) for t in q.record.prompt)
        ):
            self._format.require_tool_support(shown := self._record(question.record, question.record.prompt))
            if len(self._format.encode(shown, question.place).token_ids) >= self._format.settings.max_seq_len:
                raise InputError(self._too_long(question))
        self._is_tried = True

    def _script(
        self, stage: Stage, number: int, question: Question, transcript: Transcript
    ) -> Script[Episode]:
        prompt, environment, reward = list(question.record.prompt), None, None
        with closing(Lane()) as lane:
            if self._factory:
                environment = yield from self._needed(lane, self._factory, question, "grpo.environment")
                added = yield from self._needed(
                    lane, partial(environment.reset, **row_of(question)), question, "reset"
                )
                if not isinstance(added, str | None):
                    raise ScoringFailed(
                        f"reset returned a {type(added).__name__} on {question.place}.\nReturn text, or None."
                    )
                prompt[-1] = replace(prompt[-1], content=prompt[-1].content + (added or ""))
            play = _Play(question, transcript, list(prompt))
            yield from self._take_turns(play, _methods(environment), lane)
            if self.rewards and environment is not None:
                reward = yield from self._needed(lane, environment.get_reward, question, "get_reward")
        turns = play.turns[len(prompt) :]
        return transcript.episode(
            is_cut=bool(play.reply.calls or not turns),
            prompt=as_messages(prompt),
            turns=as_messages(turns),
            reply=play.reply,
            reward=reward,
            environment=environment,
            counts=play.counts,
            failure="" if turns else self._too_long(question),
        )

    def _take_turns(self, play: _Play, methods: Mapping[str, Callable[..., Any]], lane: Lane) -> Script[None]:
        """The last reply's calls, if it has any, get no result."""
        toolbox, counts, results = Toolbox([*self._tools, *methods.values()]), play.counts, list[Result]()
        for turn in range(1, self._keys.max_turns + 1):
            if not (asked := self._request(play, results)):
                counts["out_of_context"] = 1
                return
            rendered, request = asked
            (generation,) = yield request
            completion, prompt = (
                generation.completion(),
                str(self._format.tokenizer.decode(list(rendered.token_ids))),
            )
            read = partial(self._format.reader(play.question.record).read, prompt=prompt, tools=self._schemas)
            play.reply = reply = read(completion.text, cut=completion.finish_reason == "length")
            play.transcript.add(rendered, completion, read)
            calls = tuple(ToolCall(*call, play.transcript.next_call_id()) for call in reply.calls)
            play.turns.append(Message("assistant", reply.turn["content"], reply.reasoning, calls))
            counts["tool_calls"] += len(calls) + bool(reply.broken_call)
            counts["invalid_calls"] += bool(reply.broken_call)
            if not calls or turn == self._keys.max_turns:
                return
            results = yield from self._caller.results(reply.calls, toolbox, methods, lane)
            for call, result in zip(calls, results, strict=True):
                counts["invalid_calls"] += not result.is_valid
                counts["tool_seconds"] += result.seconds
                if result.images:
                    self._require_place_for(result, call, play)
                if result.error:
                    counts["failed_calls"] += 1
                    told = "The model is told, and training/failed_calls counts it"
                    self._tell_failure(f"the tool {call.name}", result.error, told)

    def _request(self, play: _Play, results: Sequence[Result]) -> tuple[Prompt, Request] | None:
        """Add the results as turns, if a reply fits after them. Those that are cut anyway are cut to fit."""
        most = limit = self._keys.max_result_chars
        while limit >= _SHORTEST_CUT:
            texts = (_cut(one.text, limit) if len(one.text) > most else one.text for one in results)
            calls = zip(play.turns[-1].tool_calls, texts, results, strict=True) if results else ()
            added = [_tool_turn(*each) for each in calls]
            record = self._record(play.question.record, [*play.turns, *added])
            try:
                rendered = self._format.encode(record, play.question.place, to_fit=False)
            except InputError as error:
                if not results:
                    raise ScoringFailed(str(error)) from None
                if results == (failures := [Result(Toolbox.failure(_UNWRITABLE))] * len(results)):
                    return None  # The template refuses the model's own turn.
                results = failures
                continue
            cut = sum(len(one.text) > most for one in results)
            if request := play.transcript.request(rendered):
                play.turns += added
                play.counts["cut_results"] += cut
                return rendered, request
            limit = limit // 2 if cut else 0
        return None

    def _require_place_for(self, result: Result, call: ToolCall, play: _Play) -> None:
        """Stop the run if the model could not see a tool's image, since it would learn to do without."""
        if not self._format.settings.media:
            raise ScoringFailed(
                f"the tool {call.name} returned an image, and this run reads only text.\n"
                "Name a vision-language model, and set data.media=true."
            )
        if not self._shows_images:
            turn = _tool_turn(call, MARKS["image"], result)
            turns = [Message("user", "a"), Message("assistant", "", "", (replace(call, arguments={}),)), turn]
            try:
                self._format.encode(self._record(play.question.record, turns), call.name, to_fit=False)
            except InputError as error:
                raise ScoringFailed(f"the model cannot be shown the image of the tool {error}") from None
            self._shows_images = True

    def _needed(self, lane: Lane, function: Callable[[], Any], question: Question, name: str) -> Script[Any]:
        """A fault ends the run as a reward's does, unless a tool's call still hangs in the instance."""
        has_hung = lane.has_hung
        outcome = yield from lane.start(function, self._tool_seconds if has_hung else self._timeout)
        if outcome.error and not has_hung:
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


def _tool_turn(call: ToolCall, text: str, result: Result) -> Message:
    """Return a result as a turn, with the images that are left in its `text`."""
    images = result.images[: text.count(MARKS["image"])]
    return Message("tool", text, name=call.name, tool_call_id=call.id, media=images)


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
