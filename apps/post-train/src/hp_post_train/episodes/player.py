"""What playing with tools and playing by an agent have in common."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, chdir, nullcontext
from dataclasses import replace
from typing import Any

from hp_base import InputError, contained, first_line, load_function, note
from hp_eval import Episode, PromptFormat, Question
from hp_post_train.config import PostTrainConfig
from hp_post_train.episodes.stage import Script, Stage
from hp_post_train.episodes.transcript import Transcript
from hp_sampling import Engine, Request
from hp_trainer import ScoringFailed

_MOST_NOTES = 5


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
        self._told, self._failure = set[str](), ""

    def play(
        self,
        engine: Engine,
        questions: Mapping[int, Question],
        like: Request,
        beat: Callable[[], object],
        on_episode: Callable[[int, Episode], object],
    ) -> None:
        stage, turns = Stage(engine, beat), list[float]()
        context = min(filter(None, (self._format.settings.max_seq_len, engine.max_positions)))

        def script(number: int) -> Script[Episode]:
            own = replace(like, seed=(*like.seeds, number))
            transcript = Transcript(engine.tokenizer, engine.stop_token_ids, own, context)
            return self._script(stage, number, questions[number], transcript)

        def hear(number: int, episode: Episode) -> None:
            turns.append(episode.counts["turns"])
            on_episode(number, episode)

        for question in questions.values():
            self.check(question)
        self._failure = ""
        with contained(), chdir("."), self._playing(stage, like):
            stage.run(((number, script(number)) for number in questions), hear)
        if self._failure and not any(turns):
            raise ScoringFailed(f"no episode came to the model's first turn: {self._failure}")

    @abstractmethod
    def check(self, question: Question) -> None:
        """Refuse a record with which no episode can begin."""

    @abstractmethod
    def _script(
        self, stage: Stage, number: int, question: Question, transcript: Transcript
    ) -> Script[Episode]: ...

    def _playing(self, stage: Stage, like: Request) -> AbstractContextManager[object]:
        return nullcontext()

    def _load(self, entry: Any, key: str) -> Callable[..., Any]:
        refuse_placeholder(entry, key)
        return load_function(entry, key, self._timeout)

    def _own_reward(self, name: str) -> None:
        def reward(episode_rewards: Sequence[Any], **_: Any) -> Sequence[Any]:
            return episode_rewards

        reward.__name__ = name
        self.rewards = [reward]

    def _tell_once(self, who: str, error: BaseException, consequence: str) -> None:
        """Print the first failure of each kind, since a fault in the user's code would else be silent."""
        if (kind := f"{who} {type(error)}") not in self._told and len(self._told) < _MOST_NOTES:
            self._told.add(kind)
            note(f"{who} failed with {described(error)}. {consequence}")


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
