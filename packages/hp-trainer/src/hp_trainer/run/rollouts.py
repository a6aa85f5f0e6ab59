"""A run's rollouts.jsonl, and its warnings when the rollouts have little to teach."""

from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from hp_base import TrainingError, note
from hp_monitor import JsonLines
from hp_trainer.config.schema import Config
from hp_trainer.data.schedule import Step
from hp_trainer.runtime.mesh import HostGroup
from hp_trainer.trainer.outputs import Rollout

_RECENT_GROUPS, _ENOUGH_GROUPS, _NEARLY_ALL = 64, 8, 0.9


class _Group(NamedTuple):
    equal: bool  # whether its rewards are
    cut_off: float  # the share of its completions


class RolloutLog:
    """It goes on after `done` steps, and removes the lines of later ones. Every rank makes each call."""

    def __init__(self, config: Config, file: Path, ranks: HostGroup, done: int) -> None:
        self._config, self._file, self._ranks, self._first_step = config, file, ranks, done + 1
        self._lines: JsonLines | None = None
        self._recent, self._warned = deque[_Group](maxlen=_RECENT_GROUPS), set[str]()
        self._groups, self._varied = 0, set[str]()  # so far, and the functions that have differed within one
        if config.needs.rewards:
            ranks.on_first_rank(lambda: self._append(0, ()))

    def write(self, step: Step, rollouts: Sequence[Rollout]) -> None:
        if rollouts:
            self._ranks.on_first_rank(lambda: self._append(step.number, rollouts))
            if self._ranks.rank == 0:
                self._warn(step, rollouts)

    def close(self) -> None:
        if self._lines:
            with suppress(OSError):  # Every line is flushed, so `write` has reported this.
                self._lines.close()

    def _append(self, step: int, rollouts: Sequence[Rollout]) -> None:
        try:
            self._lines = self._lines or JsonLines(self._file, first_step=self._first_step)
            for rollout in rollouts:
                self._lines.write(step, asdict(rollout))
        except OSError as error:
            raise TrainingError(
                f"{self._file} cannot be written ({error}).\nMake room, and try again."
            ) from None

    def _warn(self, step: Step, rollouts: Sequence[Rollout]) -> None:
        size = self._config.needs.completions
        for group in (rollouts[at : at + size] for at in range(0, len(rollouts), size)):
            cut_off = sum(one.finish_reason == "length" for one in group) / len(group)
            self._recent.append(_Group(not _varies(one.reward for one in group), cut_off))
            self._varied |= {name for name in group[0].rewards if _varies(one.rewards[name] for one in group)}
            self._groups += 1
        if (count := len(self._recent)) < _ENOUGH_GROUPS and not step.last:
            return
        equal, cut_off = (sum(values) / count for values in zip(*self._recent, strict=True))
        found = {}
        for name in () if step.last else rollouts[0].rewards:  # The run's last lines name them too.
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
        if cut_off > 0.5:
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
