"""The interface between the training loop and all that happens around a step."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from types import MappingProxyType

from hp_trainer.checkpoint.state import Progress
from hp_trainer.data.schedule import Step
from hp_trainer.errors import AbnormalStep, ScoringFailed, ScoringInterrupted, StreamFailed
from hp_trainer.events import StepOutput

_BEFORE_TRAINING = Step(0, 0, 0, None, 0.0, False)


@dataclass(frozen=True)
class RunState:
    """Where a run stands. A callback gets it from the one before, and returns it or a changed copy.

    All ranks must come to the same decisions, which are the fields from `update` on.
    """

    progress: Progress  # the guard moves it on to the end of the step
    step: Step = _BEFORE_TRAINING
    output: StepOutput = StepOutput(0.0)  # of the latest gradient  # noqa: RUF009 (it is frozen)
    metrics: Mapping[str, float] = field(default_factory=dict)  # of that gradient, and at its end of the step
    update: bool = True  # whether that gradient is applied
    is_best: bool = False  # whether the step's evaluation is the best so far
    save_is_due: bool = False  # by the clock
    exit_status: int = 0  # set if a signal or the deadline ends the run
    early: bool = False  # whether the run is complete before its schedule is
    error: Exception | None = None  # raised once every callback has heard of the run's end

    @property
    def stopping(self) -> bool:
        return bool(self.exit_status or self.early or self.error)

    @property
    def abnormal(self) -> bool:
        """Whether the guard has ended the run, so that this step must be neither evaluated nor saved."""
        return isinstance(self.error, AbnormalStep)

    def logging(self, metrics: Mapping[str, float]) -> "RunState":
        """Return the state with these metrics added."""
        return replace(self, metrics=MappingProxyType({**self.metrics, **metrics}))

    def ended_by(self, error: ScoringFailed | StreamFailed, lacking: str = "") -> "RunState":
        """Return the state after scoring or reading has failed. The last whole step will be saved."""
        if isinstance(error, ScoringInterrupted):
            return replace(self, exit_status=128 + error.args[0])
        if step := self.progress.step:
            error.args = (f"{error}\nStep {step} is saved{lacking}, and the same command goes on.",)
        return replace(self, error=error)


class RunCallback:
    """A part of a run, on every rank. The loop calls these in this order, each on all callbacks in turn."""

    def on_run_start(self, state: RunState) -> RunState:
        """The weights are loaded. This comes again, on new callbacks, after a rollback."""
        return state

    def around_step(self, step: Step) -> AbstractContextManager[object]:
        """Return a context that holds the whole step, up to its checkpoint."""
        return nullcontext()

    def on_batch(self, state: RunState) -> RunState:
        """The step's records are there."""
        return state

    def on_gradient(self, state: RunState) -> RunState:
        """The algorithm has left a gradient, which `update` decides about. A step may have several."""
        return state

    def on_update(self, state: RunState) -> RunState:
        """That gradient has been applied or dropped."""
        return state

    def on_step_end(self, state: RunState) -> RunState:
        return state

    def on_run_end(self, state: RunState) -> RunState:
        """No further step follows. This goes through the callbacks from the last to the first."""
        return state

    def close(self) -> None:
        """Let go of files and threads, also after an exception."""
