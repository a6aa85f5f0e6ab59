"""The reference's log-probabilities for a whole run, computed before its first step."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from tqdm import tqdm

from hp_base import say
from hp_trainer.algorithms.base import Algorithm
from hp_trainer.config.needs import OtherModel
from hp_trainer.data.loader import DataLoader, Records
from hp_trainer.data.schedule import Schedule
from hp_trainer.run.prepare import RunSpec
from hp_trainer.runtime.signals import Stopper
from hp_trainer.trainer.frozen.cache import LogprobCache
from hp_trainer.trainer.frozen.reference import Reference
from hp_trainer.trainer.module import TrainModule
from hp_trainer.trainer.trainer import Trainer

_OF_ALL_MODELS = ("training.precision",)
_OF_THE_INITIAL_WEIGHTS = (
    "model.",
    "lora.",
    "the model's",
    "training.low_precision",
    "training.master_weights",
)


def compute_ahead(
    run: RunSpec,
    module: TrainModule,
    trainer: Trainer,
    reference: Reference,
    algorithm: Algorithm,
    stopper: Stopper,
) -> int:
    """Fill the reference's cache, where that saves a second model. Return an exit status to stop with, or 0.

    Under LoRA the reference costs no memory, and sampled answers are not known ahead.
    """
    needs, mesh = run.config.needs, module.mesh
    shares_the_base = module.model.adapter and not isinstance(needs.reference, OtherModel)
    if not needs.reference or needs.sampling or shares_the_base or run.progress.step >= run.schedule.stop:
        return 0
    count = run.schedule.stop + len(DataLoader(run.data.dataset).evaluation_batches(run.config.training))
    if mesh.rank == 0:
        say(
            f"reference: the log-probabilities of {count:,} batches come first, from the cache if it has them"
        )
    with reference.ahead(lambda: LogprobCache(_content(run) | {"device": mesh.device.type})) as store:
        for records in tqdm(_batches(run), "reference", count, leave=False, disable=bool(mesh.rank) or None):
            stopper.begin_step()
            module.on_progress()
            store(algorithm.reference_samples(trainer, records))
            votes = mesh.sum({"votes": torch.tensor(stopper.votes(0))})["votes"]
            if status := stopper.exit_status(votes.tolist()):
                return status
    return 0


def _batches(run: RunSpec) -> Iterator[Records]:
    """Past steps come too, so that a resume without the cache computes each sample in the same company."""
    loader = DataLoader(run.data.dataset)
    yield from loader.evaluation(run.config.training)
    past = islice(Schedule(run.config, run.data.dataset.order.epoch_size), run.progress.step)
    for steps in (past, run.schedule):
        yield from map(loader.records, steps)


def _content(run: RunSpec) -> dict[str, Any]:
    """Return what decides the reference's values, out of all that decides the run's."""
    other = run.config.needs.reference
    own = (f"the model in {other.key}",) if isinstance(other, OtherModel) else _OF_THE_INITIAL_WEIGHTS
    seed = ("training.seed",) if run.config.model.from_scratch else ()
    return {k: v for k, v in run.record.identity.items() if k.startswith((*_OF_ALL_MODELS, *own, *seed))}
