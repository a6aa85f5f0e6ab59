"""The training loop. It knows a method only as an Algorithm, and the rest of a run only as callbacks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from statistics import fmean
from typing import Any

from hp_base import InputError
from hp_profiler import section
from hp_trainer.algorithm import Algorithm
from hp_trainer.callback import RunCallback, RunState
from hp_trainer.checkpoint.state import Progress
from hp_trainer.data.schedule import Schedule, Step
from hp_trainer.errors import ScoringFailed, StreamFailed
from hp_trainer.events import StepOutput
from hp_trainer.trainer.trainer import Trainer


class Loop:
    def __init__(self, trainer: Trainer, algorithm: Algorithm, callbacks: Sequence[RunCallback]) -> None:
        self._trainer, self._algorithm, self._callbacks = trainer, algorithm, callbacks

    def run(
        self, plan: Callable[[Progress], Schedule], batches: Iterator[tuple[Step, Any]], progress: Progress
    ) -> RunState:
        """Take the steps that the `plan` has left, each on the next of `batches`, until one stops the run."""
        state = self._tell("on_run_start", RunState(progress))
        while not state.stopping and (step := next(iter(plan(state.progress)), None)):
            with ExitStack() as stack:
                for callback in self._callbacks:
                    stack.enter_context(callback.around_step(step))
                state = self._step(RunState(state.progress, step), batches)
        for callback in reversed(self._callbacks):
            state = callback.on_run_end(state)
        if state.error:
            raise state.error
        return state

    def _step(self, state: RunState, batches: Iterator[tuple[Step, Any]]) -> RunState:
        try:
            with section("data"):
                step, batch = next(batches)  # Only now does a stream know how the step ends.
        except StreamFailed as error:
            return state.ended_by(error)
        state = self._tell("on_batch", replace(state, step=step))
        logged, each = state.metrics, []
        try:
            first = self._algorithm.step(self._trainer, batch)
        except ScoringFailed as error:
            return state.ended_by(error)
        for output in chain([first], self._algorithm.further_updates(self._trainer)):
            state = self._update(replace(state, output=output, metrics=logged))
            each.append(state.metrics)
            if not state.update:
                break
        names = dict.fromkeys(chain.from_iterable(each)) if len(each) > 1 else ()
        means = {name: fmean(one[name] for one in each if name in one) for name in names}
        return self._tell("on_step_end", state.logging(means))

    def _update(self, state: RunState) -> RunState:
        if not (isinstance(state.output, StepOutput) and self._trainer.module.passes):
            raise InputError(
                f"the algorithm left no gradients in step {state.step.number}, or returned no StepOutput.\n"
                "End its `step` with `return trainer.forward_backward(...)`."
            )
        state = self._tell("on_gradient", state)
        with section("optimizer"):
            if state.update:
                self._trainer.optimizer_step(lr_factor=state.step.lr_factor)
            else:
                self._trainer.zero_grad()
        return self._tell("on_update", state)

    def _tell(self, event: str, state: RunState) -> RunState:
        for callback in self._callbacks:
            state = getattr(callback, event)(state)
        return state
