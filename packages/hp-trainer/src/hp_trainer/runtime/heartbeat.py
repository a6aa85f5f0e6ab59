"""Finding a machine that has lost its power or its network, and so closes no connection."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hp_base import TrainingError
from hp_mesh import MeshContext
from hp_trainer.errors import RESUMES
from hp_trainer.runtime.board import Board

_PERIOD_SECONDS = 1.0
_LEAST_SILENT_BEATS = 3


@contextmanager
def heartbeat(mesh: MeshContext, seconds: float, end: Callable[[TrainingError], None]) -> Iterator[None]:
    """Call `end` on another thread once some rank has been silent for so many seconds. Every rank calls this.

    Each rank listens only to the next, so that its work does not grow with their number.
    """
    board, done, following = Board(mesh, own_connection=True), threading.Event(), (mesh.rank + 1) % mesh.size
    name = f"rank {following}, on {mesh.gather_objects(socket.gethostname())[following]},"
    meeting_place = f"{os.environ.get('MASTER_ADDR', 'the machine')}, where the ranks meet,"

    def find_lost() -> str | None:
        last, heard_at, silent = None, time.monotonic(), 0
        while not done.wait(_PERIOD_SECONDS):
            board.post(str(mesh.rank), str(time.monotonic()))
            posted = board.read(["lost", str(following)])
            if posted and "lost" in posted:
                return posted["lost"]
            if posted and posted.get(str(following), last) != last:
                last, heard_at, silent = posted[str(following)], time.monotonic(), 0
            # The count keeps a job that was suspended as a whole from taking that for silence.
            elif (silent := silent + 1) >= _LEAST_SILENT_BEATS and time.monotonic() > heard_at + seconds:
                board.post("lost", lost := meeting_place if posted is None else name)
                time.sleep(2 * _PERIOD_SECONDS)  # The store may be in this process.
                return lost
        return None

    def listen() -> None:
        if lost := find_lost():
            cause = f"{lost} has not answered for {seconds:g} s: a machine or the network has failed."
            end(TrainingError(f"{cause}\n{RESUMES}"))

    (thread := threading.Thread(target=listen, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
