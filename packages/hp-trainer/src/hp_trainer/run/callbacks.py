"""The user's callbacks. They run on rank 0, which tells the other ranks what came of them."""

import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import cast

from hp_base import InputError, Stalled, TrainingError, first_line, supervised
from hp_mesh import MeshContext
from hp_trainer.errors import OtherRankFailed, StopTraining
from hp_trainer.events import Callback, Event
from hp_trainer.runtime.watchdog import Watchdog

_SAVED = "The last finished step is saved, and the same command goes on."


class Callbacks:
    """It holds a callback's failure back, so that no rank is left waiting and the step is saved first."""

    def __init__(
        self, callbacks: Sequence[Callback], mesh: MeshContext, watchdog: Watchdog, seconds: float
    ) -> None:
        self._mesh, self._callbacks = mesh, callbacks if mesh.rank == 0 else ()
        self._watchdog, self._seconds = watchdog, seconds
        self._any = mesh.on_first_rank(lambda: bool(callbacks))
        self._stop = False
        self._error: Exception | None = None  # on rank 0 at once, and on the others after `ask_to_stop`

    def notify(self, event: Event) -> None:
        """Call each callback, unless one has failed. Every rank calls this."""
        if self._any:
            self._watchdog.await_user_code()
        for callback in self._callbacks:
            self._error = self._error or self._failure_of(callback, event)

    def ask_to_stop(self) -> bool:
        """Return whether a callback has raised StopTraining, or has failed. Every rank calls this."""
        if not self._any:
            return False
        stop, failure = self._mesh.on_first_rank(
            lambda: (self._stop, first_line(self._error, named=True) if self._error else None)
        )
        if failure and not self._error:
            self._error = OtherRankFailed(
                f"a callback failed on rank 0 ({failure}).\nCorrect it, and run the same again."
            )
        return stop or bool(failure)

    def raise_failure(self) -> None:
        """Raise a callback's failure on every rank, if there is one."""
        if self.ask_to_stop() and self._error:
            raise self._error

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
def imported(entries: Sequence[str | Callback], seconds: float) -> Iterator[list[Callback]]:
    """Yield the callbacks. Those given by name may lie in the working directory, which is searched last."""
    folder = str(Path.cwd())
    added = any(isinstance(entry, str) for entry in entries) and folder not in sys.path
    if added:
        sys.path.append(folder)
    try:
        yield [_callback(entry, seconds) for entry in entries]
    finally:
        if added and folder in sys.path:
            sys.path.remove(folder)


def _callback(entry: str | Callback, seconds: float) -> Callback:
    """An entry is a function or a class whose instances take an event, or its `module:name`."""

    def load() -> Callback:
        found = entry
        if isinstance(found, str):
            module, _, name = found.rpartition(":" if ":" in found else ".")
            found = getattr(importlib.import_module(module), name)
        return cast(Callback, found() if isinstance(found, type) else found)

    try:
        callback = supervised(load, seconds)
    except Stalled as stack:
        raise InputError(
            f"training.callbacks: {entry} has not loaded in training.timeout_seconds={seconds:g}.\n"
            f"It was at:\n{stack}\nCorrect it, or raise that key."
        ) from None
    except SystemExit as error:
        raise InputError(
            f"training.callbacks: {entry} calls exit({error.code!r}) as it loads.\n"
            'Put its script part under `if __name__ == "__main__":`.'
        ) from None
    except Exception as error:  # The user's module may raise anything.
        raise InputError(
            f"training.callbacks: {entry} does not load ({error}).\nWrite module:name."
        ) from None
    if not callable(callback):
        raise InputError(
            f"training.callbacks: {entry} cannot be called.\nName a function that takes one event."
        )
    return callback
