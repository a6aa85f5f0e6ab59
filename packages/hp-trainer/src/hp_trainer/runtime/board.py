"""Messages between the ranks' own threads, which must not hang on the network that they watch."""

import threading
import uuid
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch.distributed as dist

from hp_mesh import MeshContext
from hp_trainer._compat import default_store

T = TypeVar("T")

_PATIENCE_SECONDS = 2.0


class Board:
    """Keys in the process group's store. Every rank makes it, and for one rank it stays empty.

    With `own_connection`, it answers even while the training thread waits in the store for another rank.
    """

    def __init__(self, mesh: MeshContext, *, own_connection: bool = False) -> None:
        prefix, self._store = mesh.on_first_rank(lambda: uuid.uuid4().hex), None
        if mesh.size > 1:
            store = default_store()
            self._store = dist.PrefixStore(prefix, store.clone() if own_connection else store)
        self._last_call: threading.Thread | None = None

    def post(self, key: str, value: str) -> None:
        self._ask(lambda store: store.set(key, value))

    def append(self, key: str, value: str) -> None:
        self._ask(lambda store: cast(Any, store).append(key, value))  # torch's stubs lack it.

    def read(self, keys: Iterable[str]) -> dict[str, str] | None:
        """Return those of the keys that have been posted, or None if the store does not answer."""
        return self._ask(lambda store: {key: store.get(key).decode() for key in keys if store.check([key])})

    def _ask(self, call: Callable[["dist.Store"], T]) -> T | None:
        """Make the call on a thread, since behind a cut network it blocks for the group's whole timeout."""
        answer: list[T] = []

        def work() -> None:
            try:
                if store := self._store:
                    answer.append(call(store))
            except RuntimeError:  # The store has gone with its machine, and torch would log each try.
                self._store = None

        if last := self._last_call:
            last.join(_PATIENCE_SECONDS)
        if self._store and not (last and last.is_alive()):
            (thread := threading.Thread(target=work, daemon=True)).start()
            self._last_call = thread
            thread.join(_PATIENCE_SECONDS)
        return answer[0] if answer else None
