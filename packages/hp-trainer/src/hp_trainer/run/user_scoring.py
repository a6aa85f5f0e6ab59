"""How a run waits for its scoring functions, which may be slow or stuck."""

from collections.abc import Callable
from typing import TypeVar, cast

from hp_trainer.runtime.mesh import HostGroup
from hp_trainer.runtime.signals import Stopper
from hp_trainer.runtime.watchdog import Watchdog

T = TypeVar("T")


def score_on_first_rank(work: Callable[[], T], ranks: HostGroup, stopper: Stopper, watchdog: Watchdog) -> T:
    """Return what `work` gives on rank 0. Every rank calls this, and raises what it raises.

    After a signal, work that seems stuck is given up with ScoringInterrupted.
    """

    def interruptibly() -> T:
        with stopper.scoring():
            return work()

    watchdog.await_user_code()
    result = ranks.on_each_rank(lambda: None if ranks.rank else interruptibly())[0]
    watchdog.beat()
    return cast(T, result)
