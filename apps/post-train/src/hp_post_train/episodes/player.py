"""What playing with tools and playing by an agent have in common."""

import asyncio
import traceback
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, chdir, nullcontext
from copy import deepcopy
from dataclasses import replace
from typing import Any

from hp_base import InputError, contained, first_line, load_function, note
from hp_eval import Episode, PromptFormat, Question
from hp_post_train.config import PostTrainConfig
from hp_post_train.episodes.stage import Script, Stage
from hp_post_train.episodes.transcript import Transcript
from hp_post_train.episodes.user_threads import shared_loop
from hp_sampling import Request, SamplingClient

_MOST_NOTES = 8


class StagePlayer(ABC):
    """A Player whose episodes are scripts on a stage.

    Attributes:
        identity: What a resume refuses to see changed.
    """

    identity: object

    def __init__(self, config: PostTrainConfig, prompt_format: PromptFormat) -> None:
        self._keys, self._format, self._timeout = config.grpo, prompt_format, config.training.timeout_seconds
        self._tool_seconds = min(self._keys.tool_seconds, self._timeout)
        self.rewards: Sequence[Callable[..., Any]] = []
        self._told = set[str]()

    def play(
        self,
        engine: SamplingClient,
        questions: Mapping[int, Question],
        like: Request,
        beat: Callable[[], object],
        on_episode: Callable[[int, Episode], object],
    ) -> None:
        stage = Stage(engine, beat)
        context = min(filter(None, (self._format.settings.max_seq_len, engine.max_positions)))

        def script(number: int) -> Script[Episode]:
            own = replace(like, seed=(*like.seeds, number))
            transcript = Transcript(engine.tokenizer, engine.stop_token_ids, own, context)
            return self._script(stage, number, questions[number], transcript)

        self.check(list(questions.values()))  # A stream's and an evaluation's were not seen at the start.
        with contained(), chdir("."), self._playing(stage):
            stage.run(((number, script(number)) for number in questions), on_episode)

    def relay(self, awaitable: Awaitable[Any]) -> Awaitable[Any]:
        async def relayed() -> Any:
            outcome = await asyncio.wrap_future(shared_loop().start(awaitable))
            if outcome.error:
                raise outcome.error
            return outcome.value

        return relayed()

    @abstractmethod
    def check(self, questions: Sequence[Question]) -> None:
        """Refuse records with which no episode can begin."""

    @abstractmethod
    def _script(
        self, stage: Stage, number: int, question: Question, transcript: Transcript
    ) -> Script[Episode]: ...

    def _playing(self, stage: Stage) -> AbstractContextManager[object]:
        return nullcontext()

    def _load(self, entry: Any, key: str) -> Callable[..., Any]:
        refuse_placeholder(entry, key)
        return load_function(entry, key, self._timeout)

    def _own_reward(self, name: str) -> None:
        def reward(episode_rewards: Sequence[Any], **_: Any) -> Sequence[Any]:
            return episode_rewards

        reward.__name__ = name
        self.rewards = [reward]

    def _tell_once(self, kind: str, text: str) -> None:
        if kind not in self._told and len(self._told) < _MOST_NOTES:
            self._told.add(kind)
            note(text)

    def _tell_failure(self, who: str, error: BaseException, consequence: str) -> None:
        """Print the first of each kind, since a fault in the user's code would else be silent."""
        self._tell_once(f"{who} {type(error)}", f"{who} failed with {described(error)}. {consequence}")


def row_of(question: Question) -> dict[str, Any]:
    """Return a record's columns, as a copy that the user's code may change."""
    return {str(name): deepcopy(value) for name, value in question.record.columns.items()}


def described(error: BaseException) -> str:
    """Return an exception's first line, and where it was raised."""
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    return first_line(error, named=True)[:300] + "".join(f" ({one.filename}:{one.lineno})" for one in frames)


def refuse_placeholder(entry: Any, key: str) -> None:
    if isinstance(entry, str) and entry.startswith("<"):
        raise InputError(
            f"{key}: {entry} stands for a function that was given from Python.\n"
            "Give it again there, or name it as module:name or path/file.py:name."
        )
