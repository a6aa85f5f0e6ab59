"""The log-probabilities under the weights that training began with, or under another model."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache

import torch
from torch import Tensor

from hp_data import Sample
from hp_mesh import release_freed_memory
from hp_trainer.config.needs import OtherModel
from hp_trainer.trainer.batch import GlobalBatch
from hp_trainer.trainer.engine import empty_cache
from hp_trainer.trainer.frozen.cache import LogprobCache
from hp_trainer.trainer.frozen.model import load_frozen
from hp_trainer.trainer.module import TrainModule


class Reference:
    """Every rank makes each call. What `ahead` has not stored is computed when it is asked for."""

    def __init__(self, module: TrainModule) -> None:
        self._module, self._needs = module, module.spec.config.needs
        self._other: TrainModule | None = None
        self._caching = False
        self._cache: LogprobCache | None = None  # on rank 0

    def logprobs(self, batch: GlobalBatch, temperature: float) -> list[Tensor]:
        """Return the log-probabilities of each sample's targets."""
        if self._caching and temperature == 1:
            stored = [own for own in self._stored(batch.samples) if own is not None]
            if len(stored) == len(batch):
                return stored
        with self._holding(again=True) as module, module.model.loss_mode(temperature=temperature):
            return module.logprobs_by_sample(batch if module is self._module else module.pack(batch.samples))

    @contextmanager
    def ahead(self, open_cache: Callable[[], LogprobCache]) -> Iterator[Callable[[Sequence[Sample]], None]]:
        """Yield a function that stores some samples' values. Weights are loaded only if one is missing."""
        mesh = self._module.mesh

        def begin() -> None:
            self._cache = open_cache()

        mesh.on_first_rank(begin)
        self._caching = True
        with ExitStack() as stack:
            reference = cache(lambda: stack.enter_context(self._holding(again=False)))

            def store(samples: Sequence[Sample]) -> None:
                missing = [
                    one for one, own in zip(samples, self._stored(samples), strict=True) if own is None
                ]
                if missing:
                    # Packed as in training, the initial weights give the same bits both times.
                    size = self._needs.group_size if len(missing) == len(samples) else 1
                    found = reference().logprobs_by_sample(reference().pack(missing, size))
                    values = [own.numpy() for own in found]
                    mesh.on_first_rank(lambda: self._cache.write(missing, values) if self._cache else None)

            yield store
            reference.cache_clear()
        if self._other:
            self._other = None
            gc.collect()
            empty_cache(mesh.device)
        release_freed_memory()

    def _stored(self, samples: Sequence[Sample]) -> list[Tensor | None]:
        found = self._module.mesh.on_first_rank(lambda: self._cache.read(samples) if self._cache else [])
        return [None if own is None else torch.from_numpy(own) for own in found]

    @contextmanager
    def _holding(self, *, again: bool) -> Iterator[TrainModule]:
        if isinstance(self._needs.reference, OtherModel):
            self._other = self._other or load_frozen(self._needs.reference, self._module)
            yield self._other
        else:
            with self._module.initial_weights(again=again):
                yield self._module
