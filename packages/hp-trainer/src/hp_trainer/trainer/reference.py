"""The log-probabilities under the weights that training began with, or under another model."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache

import torch
from torch import Tensor

from hp_data import Sample
from hp_mesh import release_freed_memory
from hp_trainer.trainer.batch import GlobalBatch
from hp_trainer.trainer.engine import empty_cache
from hp_trainer.trainer.logprob_cache import LogprobCache
from hp_trainer.trainer.module import TrainModule, load_frozen


class Reference:
    """Every rank makes each call. What was not precomputed is computed when it is asked for."""

    def __init__(self, module: TrainModule) -> None:
        self._module, self._initial = module, dict[str, Tensor]()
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
    def precomputing(
        self, open_cache: Callable[[], LogprobCache], group_size: int
    ) -> Iterator[Callable[[Sequence[Sample]], None]]:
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
                    size = group_size if len(missing) == len(samples) else 1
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
        module = self._module
        if other := module.spec.frozen.reference:
            self._other = self._other or load_frozen(other, module)
            yield self._other
        elif module.is_initial:
            if again and module.spec.keeps_reference and not self._initial:  # This spares reading the files.
                weights = module.parameters
                self._initial = {name: weights.as_computed(name).clone() for name in weights.trainable}
            yield module
        else:
            # Frozen weights are shared. The others are kept, if they are to be used `again`.
            initial = self._initial or self._read_initial_shards(
                on_host=not (again and module.spec.keeps_reference)
            )
            self._initial = initial if again else {}
            with module.parameters.computing_with(initial):
                yield module

    def _read_initial_shards(self, *, on_host: bool) -> dict[str, Tensor]:
        weights, place = self._module.parameters, "cpu" if on_host else None
        shards = {
            name: torch.empty_like(weights.as_computed(name), device=place) for name in weights.trainable
        }
        self._module.masters.initial(weights, shards.__contains__, into=shards)
        return shards
