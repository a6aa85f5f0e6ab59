"""An answer of several turns, and the interface of whatever plays it with a model."""

import pickle
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from hp_data import Attachment
from hp_sampling import Completion, Reply, Request, SamplingClient

if TYPE_CHECKING:
    from hp_eval.questions import Question

Turn = dict[str, Any]  # as chat templates take it


class Segment(NamedTuple):
    """Tokens that the model saw as one sequence, with a 1 in `sampled` for each that it drew."""

    token_ids: list[int]
    sampled: list[int]
    media: tuple[Attachment, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Episode(Completion):
    """Its tokens are those that the model drew, in the order of the segments. `text` is its last turn's.

    Attributes:
        turns: All that follows `prompt`. The last is the model's, and is also in `reply`.
        reward: Its environment's or its agent's own.
        counts: What happened in it, such as `tool_calls`, by the names of their metrics.
        failure: Why it ended early, with the fix, if the user's code or keys are at fault.
    """

    prompt: list[Turn]
    turns: list[Turn]
    segments: list[Segment]
    reply: Reply = field(default_factory=Reply)
    reward: float | None = None
    environment: Any = None
    counts: Mapping[str, float] = field(default_factory=dict)
    failure: str = ""

    @classmethod
    def of(
        cls,
        completions: Sequence[Completion],
        turns: list[Turn],
        counts: Mapping[str, float],
        media: Sequence[tuple[Attachment, ...]] = (),
        **fields: Any,
    ) -> "Episode":
        """Join the model's turns. One whose prompt extends no segment so far starts another.

        `media` has those of each turn's prompt, if any has some.
        """
        segments, drawn = list[Segment](), list[list[Completion]]()
        for turn, seen in zip(completions, media or [()] * len(completions), strict=True):
            ids = turn.prompt_ids
            extended = [
                at
                for at, one in enumerate(segments)
                if ids[: len(one.token_ids)] == one.token_ids and seen[: len(one.media)] == one.media
            ]
            if not extended:
                segments.append(Segment([], []))
                drawn.append([])
            at = max(extended, key=lambda at: len(segments[at].token_ids), default=-1)
            sampled = segments[at].sampled + [0] * (len(ids) - len(segments[at].sampled))
            segments[at] = Segment(ids + turn.token_ids, sampled + [1] * len(turn.token_ids), seen)
            drawn[at].append(turn)
        for name in ("token_ids", "logprobs", "sampled_logprobs", "entropies"):
            fields[name] = [value for some in drawn for turn in some for value in getattr(turn, name)]
        first, last = (
            completions[at] if completions else Completion("", [], [], "stop", []) for at in (0, -1)
        )
        return cls(
            text=last.text,
            finish_reason=last.finish_reason,
            prompt_ids=first.prompt_ids,
            turns=turns or [Reply().turn],
            segments=segments,
            counts={"turns": len(completions), "segments": len(segments), **counts},
            **fields,
        )

    def __getstate__(self) -> dict[str, Any]:
        """Another rank gets an environment that holds a lock or a connection without that."""
        if _can_pickle(own := self.environment):
            return vars(self)
        kept = {name: value for name, value in getattr(own, "__dict__", {}).items() if _can_pickle(value)}
        copy = object.__new__(type(own)) if kept and _can_pickle(type(own)) else SimpleNamespace()
        vars(copy).update(kept)
        return vars(self) | {"environment": copy if _can_pickle(copy) else SimpleNamespace(**kept)}


class Player(Protocol):
    """It lets a model take turns with tools, an environment or an agent.

    Attributes:
        rewards: The scoring functions that give each episode's own reward, if it has one.
    """

    rewards: Sequence[Callable[..., Any]]

    def relay(self, awaitable: Awaitable[Any]) -> Awaitable[Any]:
        """Run a scoring function's coroutine on the tools' event loop, since they may share a client."""

    def play(
        self,
        engine: SamplingClient,
        questions: Mapping[int, "Question"],
        like: Request,
        beat: Callable[[], object],
        on_episode: Callable[[int, Episode], object],
    ) -> None:
        """Play an episode for each question, with the settings of `like`, and call `beat` as work goes on.

        An episode's noise depends on the seed and its number in `questions`.
        """


def _can_pickle(value: object) -> bool:
    with suppress(Exception):  # An object's own methods may raise anything.
        pickle.dumps(value)
        return True
    return False
