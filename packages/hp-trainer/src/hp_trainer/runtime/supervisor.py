"""What keeps a run from hanging or from overrunning its time. Everything in a step may use it."""

from collections.abc import Callable
from functools import cached_property
from typing import TypeVar, cast

from hp_mesh import HostGroup, MeshContext
from hp_trainer.config.sections.training import Training
from hp_trainer.runtime.signals import Stopper
from hp_trainer.runtime.watchdog import Watchdog

T = TypeVar("T")


class Supervisor:
    """`training.max_minutes` counts from `began`. Only a command `owns_process`, and may end it."""

    def __init__(self, mesh: MeshContext, training: Training, began: float, *, owns_process: bool) -> None:
        self.mesh, self.seconds = mesh, training.timeout_seconds
        self.watchdog = Watchdog(mesh, self.seconds, owns_process=owns_process)
        self.stopper = Stopper(training.max_minutes, began, owns_process=owns_process)

    @cached_property
    def ranks(self) -> HostGroup:
        """The group in which the other ranks wait for rank 0's slow work."""
        return HostGroup(self.mesh, self.seconds)

    def score(self, work: Callable[[], T]) -> T:
        """Return what `work` gives on rank 0. Every rank calls this, and raises what it raises.

        After a signal, work that seems stuck is given up with ScoringInterrupted.
        """

        def interruptibly() -> T:
            with self.stopper.scoring():
                return work()

        self.watchdog.await_user_code()
        result = self.ranks.on_each_rank(lambda: None if self.mesh.rank else interruptibly())[0]
        self.watchdog.beat()
        return cast(T, result)
