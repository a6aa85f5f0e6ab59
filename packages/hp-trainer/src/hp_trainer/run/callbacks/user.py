"""The user's callbacks. They run on rank 0, which tells the other ranks what came of them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from hp_base import (
    InputError,
    Stalled,
    TrainingError,
    first_line,
    importing_from_here,
    load_function,
    supervised,
)
from hp_trainer.callback import RunCallback, RunState
from hp_trainer.errors import OtherRankFailed, StopTraining
from hp_trainer.events import Callback, Event, StepEnded
from hp_trainer.runtime.supervisor import Supervisor

_SAVED = "The last finished step is saved, and the same command goes on."


class UserCallbacks(RunCallback):
    """It holds a callback's failure back, so that no rank is left waiting and the step is saved first."""

    def __init__(self, callbacks: Sequence[Callback], supervisor: Supervisor) -> None:
        self._mesh = mesh = supervisor.mesh
        self._callbacks = callbacks if mesh.rank == 0 else ()
        self._watchdog, self._seconds = supervisor.watchdog, supervisor.seconds
        self._any = mesh.on_first_rank(lambda: bool(callbacks))
        self._stop = False
        self._error: Exception | None = None  # on rank 0 at once, and on the others after `heeded`

    def on_step_end(self, state: RunState) -> RunState:
        self.notify(StepEnded(state.step.number, state.metrics))
        return self.heeded(state)

    def notify(self, event: Event) -> None:
        """Call each callback, unless one has failed. Every rank calls this."""
        if self._any:
            self._watchdog.await_user_code()
        for callback in self._callbacks:
            self._error = self._error or self._failure_of(callback, event)

    def heeded(self, state: RunState) -> RunState:
        """Stop the run if a callback has raised StopTraining, or has failed. Every rank calls this."""
        if not self._any:
            return state
        stop, failure = self._mesh.on_first_rank(
            lambda: (self._stop, first_line(self._error, named=True) if self._error else None)
        )
        if failure and not self._error:
            self._error = OtherRankFailed(
                f"a callback failed on rank 0 ({failure}).\nCorrect it, and run the same again."
            )
        return replace(state, early=state.early or stop, error=state.error or self._error)

    def _failure_of(self, callback: Callback, event: Event) -> Exception | None:
        name = getattr(callback, "__name__", type(callback).__name__)
        try:
            supervised(partial(callback, event), self._seconds)
        except StopTraining:
            self._stop = True
        except Stalled as stack:
            return TrainingError(
                f"rank 0 stalled in the callback {name}: no progress in "
                f"training.timeout_seconds={self._seconds:g}.\nIt was at:\n{stack}\n"
                f"Correct it, or raise that key. {_SAVED}"
            )
        except SystemExit as error:
            return TrainingError(
                f"the callback {name} called exit({error.code!r}).\n"
                f"To end a run, raise hp_trainer.StopTraining. {_SAVED}"
            )
        except Exception as error:
            return error
        return None


@contextmanager
def loaded_callbacks(entries: Sequence[str | Callback], seconds: float) -> Iterator[list[Callback]]:
    """Yield the callbacks. An entry is a function, a class whose instances take an event, or its name."""
    if any(
        isinstance(entry, RunCallback) or RunCallback in getattr(entry, "__mro__", ()) for entry in entries
    ):
        raise InputError(
            "training.callbacks takes functions of one event.\nReturn a RunCallback from Algorithm.callbacks."
        )
    # One that is named may import its neighbours only when it is called.
    with importing_from_here() if any(isinstance(entry, str) for entry in entries) else nullcontext():
        yield [load_function(entry, "training.callbacks:", seconds, construct=True) for entry in entries]
