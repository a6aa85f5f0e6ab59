"""The reference's log-probabilities for a whole run, computed before its first step."""

import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from tqdm import tqdm

from hp_base import say, shows_bars
from hp_trainer.callback import RunCallback, RunState
from hp_trainer.data.loader import DataLoader, Records
from hp_trainer.data.schedule import Schedule
from hp_trainer.run.prepare import RunSpec
from hp_trainer.trainer.logprob_cache import LogprobCache
from hp_trainer.trainer.trainer import Trainer

_OF_THE_INITIAL_WEIGHTS = (
    "model.",
    "lora.",
    "weights",
    "model_config",
    "training.low_precision",
    "training.master_weights",
)


class Precompute(RunCallback):
    """It fills the reference's cache, where that saves a second model.

    Under LoRA the reference costs no memory, and sampled or streamed answers are not known ahead.
    """

    def __init__(self, run: RunSpec, trainer: Trainer) -> None:
        self._run, self._trainer, self._seconds = run, trainer, 0.0

    def on_run_start(self, state: RunState) -> RunState:
        began = time.perf_counter()
        if precomputes(self._run):
            state = replace(state, exit_status=self._fill())
        self._seconds = time.perf_counter() - began
        return state

    def on_step_end(self, state: RunState) -> RunState:
        return (
            state.logging({"performance/reference_time": self._seconds}) if state.step.number == 1 else state
        )

    def _fill(self) -> int:
        """Return an exit status to stop with, or 0."""
        run, trainer, mesh = self._run, self._trainer, self._run.setup.mesh
        stopper = self._run.supervisor.stopper
        count = run.schedule.stop + len(DataLoader(run.data.dataset).evaluation_batches(run.config.training))
        if mesh.rank == 0:
            say(
                f"reference: the log-probabilities of {count:,} batches come first, "
                "from the cache if it has them"
            )
        content = _content(run) | {"device": mesh.device.type}
        with trainer.reference.precomputing(
            lambda: LogprobCache(content), run.data.profile.group_size
        ) as store:
            hidden = bool(mesh.rank) or not shows_bars(sys.stderr)
            # A notebook cannot move the cursor up, as a bar below the steps' own would.
            for records in tqdm(_batches(run), "reference", count, leave=False, disable=hidden, position=0):
                stopper.begin_step()
                trainer.module.beat()
                store(run.algorithm.reference_samples(trainer, records))
                votes = mesh.sum({"votes": torch.tensor(stopper.votes())})["votes"]
                if status := stopper.exit_status(votes.tolist()):
                    return status
        return 0


def precomputes(run: RunSpec) -> bool:
    """Return whether the reference's values for the whole run come before its first step."""
    spec = run.setup.spec
    shares_the_base = spec.model.adapter and not spec.frozen.reference
    is_possible = spec.frozen.asks_reference and run.data.profile.is_known_ahead
    return is_possible and not shares_the_base and run.progress.step < run.schedule.stop


def _batches(run: RunSpec) -> Iterator[Records]:
    """Past steps come too, so that a resume without the cache computes each sample in the same company."""
    loader = DataLoader(run.data.dataset)
    yield from loader.evaluation(run.config.training)
    past = islice(Schedule(run.config, run.data.dataset.order.epoch_size), run.progress.step)
    for steps in (past, run.schedule):
        yield from map(loader.records, steps)


def _content(run: RunSpec) -> dict[str, Any]:
    """Return what decides the reference's values, out of all that decides the run's."""
    other = run.setup.spec.frozen.reference
    own = (f"model:{other.key}",) if other else _OF_THE_INITIAL_WEIGHTS
    seed = ("training.seed",) if run.config.model.from_scratch else ()
    deciding = ("training.precision", "processor", *own, *seed)
    return {key: value for key, value in run.record.identity.items() if key.startswith(deciding)}
