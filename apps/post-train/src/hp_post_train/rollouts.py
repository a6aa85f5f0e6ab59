"""A run's rollouts.jsonl, and its warnings when the rollouts have little to teach."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hp_base import TrainingError, note
from hp_mesh import MeshContext
from hp_monitor import JsonLines
from hp_post_train.config import PostTrainConfig
from hp_trainer import RunCallback, RunState

FILE, BEGINNING = "rollouts.jsonl", rb'\{"step": \d+, "record": \d+, "prompt_ids": |\{"step": [^\n]{0,40}\Z'
_RECENT_GROUPS, _ENOUGH_GROUPS, _NEARLY_ALL = 64, 8, 0.9


@dataclass(frozen=True)
class Rollout:
    """A sampled and scored completion, as a line of the file has it."""

    record: int
    prompt_ids: list[int]
    completion_ids: list[int]
    text: str
    rewards: Mapping[str, float | None]  # by function
    reward: float | None  # None if no function scored it
    advantage: float
    finish_reason: str  # `length` if it was cut off
    further: Mapping[str, Any]  # an episode's `messages` and `segments`, and the functions' `extra`

    @property
    def line(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "further"} | dict(self.further)


class _Group(NamedTuple):
    equal: bool  # whether its rewards are
    cut_off: float  # the share of its completions


class RolloutLog(RunCallback):
    """It writes the step's `rollouts`. As a run starts, it removes the lines of steps that come again."""

    def __init__(self, config: PostTrainConfig, folder: Path, mesh: MeshContext) -> None:
        self._config, self._file, self._mesh = config, folder / FILE, mesh
        self.rollouts: Sequence[Rollout] = ()
        self._lines: JsonLines | None = None
        self._recent, self._warned = deque[_Group](maxlen=_RECENT_GROUPS), set[str]()
        self._groups, self._varied = 0, set[str]()  # so far, and the functions that have differed within one

    def on_run_start(self, state: RunState) -> RunState:
        self._mesh.on_first_rank(lambda: self._append(state.progress.step + 1, ()))
        return state

    def on_step_end(self, state: RunState) -> RunState:
        self._mesh.on_first_rank(lambda: self._append(state.step.number, self.rollouts))
        if self._mesh.rank == 0:
            self._warn(self.rollouts, last=state.step.last)
        return state

    def close(self) -> None:
        if self._lines:
            with suppress(OSError):  # Every line is flushed, so `_append` has reported this.
                self._lines.close()

    def _append(self, step: int, rollouts: Sequence[Rollout]) -> None:
        try:
            self._lines = self._lines or JsonLines(self._file, first_step=step)
            for rollout in rollouts:
                self._lines.write(step, rollout.line)
        except OSError as error:
            raise TrainingError(
                f"{self._file} cannot be written ({error}).\nMake room, and try again."
            ) from None

    def _warn(self, rollouts: Sequence[Rollout], *, last: bool) -> None:
        size = self._config.grpo.group_size
        for group in (rollouts[at : at + size] for at in range(0, len(rollouts), size)):
            cut_off = sum(one.finish_reason == "length" for one in group) / len(group)
            self._recent.append(_Group(not _varies(one.reward for one in group), cut_off))
            self._varied |= {name for name in group[0].rewards if _varies(one.rewards[name] for one in group)}
            self._groups += 1
        if (count := len(self._recent)) < _ENOUGH_GROUPS and not last:
            return
        equal, cut_off = (sum(values) / count for values in zip(*self._recent, strict=True))
        found = {}
        for name in () if last else rollouts[0].rewards:  # The run's last lines name them too.
            if name not in self._varied:
                found[f"reward {name}"] = (
                    f"the reward {name} has not varied within any of the last {self._groups} groups, so it "
                    f"teaches nothing yet; {self._file} shows what it gives to which answers. A "
                    "function that looks for reasoning tags finds them in raw_completions"
                )
        if equal >= _NEARLY_ALL:
            found["equal"] = (
                f"in {equal:.0%} of the last {count} groups all completions have equal rewards, so they "
                "teach nothing. Unless the task is solved, give partial credit, add easier prompts, sample "
                f"larger groups, or raise generation.temperature; {self._file} shows the answers"
            )
        if cut_off > 0.5 and (keys := self._config.grpo).has_episodes:
            found["cut off"] = (
                f"{cut_off:.0%} of the recent episodes were cut off, by grpo.max_turns={keys.max_turns}, by "
                f"generation.max_new_tokens={self._config.generation.max_new_tokens} or by data.max_seq_len; "
                f"{self._file} shows where"
            )
        elif cut_off > 0.5:
            found["cut off"] = (
                f"{cut_off:.0%} of the recent completions were cut off at generation.max_new_tokens="
                f"{self._config.generation.max_new_tokens}, so their rewards are for unfinished answers. "
                "Raise that, or ask for shorter answers"
            )
        for kind in [kind for kind in found if kind not in self._warned]:
            self._warned.add(kind)
            note(found[kind])


def _varies(scores: Iterable[float | None]) -> bool:
    return len(set(scores) - {None}) > 1
