"""The user's callbacks. They run on rank 0, which tells the other ranks what came of them."""

import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hp_mesh import MeshContext
from hp_trainer.errors import InputError, OtherRankFailed, StopTraining, first_line
from hp_trainer.events import Callback, Event


class Callbacks:
    """It holds a callback's exception back until `ask_to_stop`, so that no rank is left waiting."""

    def __init__(self, callbacks: Sequence[Callback], mesh: MeshContext) -> None:
        self._mesh, self._callbacks = mesh, callbacks if mesh.rank == 0 else ()
        self._any = mesh.on_first_rank(lambda: bool(callbacks))
        self._stop, self._errors = False, list[Exception]()

    def notify(self, event: Event) -> None:
        for callback in self._callbacks:
            try:
                callback(event)
            except StopTraining:
                self._stop = True
            except Exception as error:
                self._errors.append(error)

    def ask_to_stop(self) -> bool:
        """Return whether a callback has raised StopTraining, or raise its error. Every rank calls this."""
        if not self._any:
            return False
        stop, failure = self._mesh.on_first_rank(
            lambda: (self._stop, first_line(self._errors[0], named=True) if self._errors else None)
        )
        if self._errors:
            raise self._errors[0]
        if failure:
            raise OtherRankFailed(
                f"a callback failed on rank 0 ({failure}).\nCorrect it, and run the same again."
            )
        return stop


@contextmanager
def imported(entries: Sequence[str | Callback]) -> Iterator[list[Callback]]:
    """Yield the callbacks. Those given by name may lie in the working directory, which is searched last."""
    folder = str(Path.cwd())
    added = any(isinstance(entry, str) for entry in entries) and folder not in sys.path
    if added:
        sys.path.append(folder)
    try:
        yield [_callback(entry) for entry in entries]
    finally:
        if added and folder in sys.path:
            sys.path.remove(folder)


def _callback(entry: str | Callback) -> Callback:
    """An entry is a function or a class whose instances take an event, or its `module:name`."""
    try:
        found = entry
        if isinstance(entry, str):
            module, _, name = entry.rpartition(":" if ":" in entry else ".")
            found = getattr(importlib.import_module(module), name)
        callback = found() if isinstance(found, type) else found
    except Exception as error:  # The user's module may raise anything.
        raise InputError(
            f"training.callbacks: {entry} does not load ({error}).\nWrite module:name."
        ) from None
    if not callable(callback):
        raise InputError(
            f"training.callbacks: {entry} cannot be called.\nName a function that takes one event."
        )
    return callback
