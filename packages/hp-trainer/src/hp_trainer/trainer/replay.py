"""Short steps as CUDA graphs, since a GPU computes them faster than the host can launch their kernels."""

import time
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hp_base import first_line, ran_out_of_memory
from hp_data import Batch
from hp_kernels import Replay, StaticDocuments, capture, require_close
from hp_mesh import to_device
from hp_models import LossNormalizer, ModelInputs, ModelWithLoss
from hp_trainer.trainer.batch import BatchWithTask
from hp_trainer.trainer.engine import EagerEngine, EngineOutput

# A capture and its check cost several plain steps, so a size must have come so often.
_PATIENCE = 3
# Below these, a smaller size would add captures and save no time.
_LEAST_ROWS, _LEAST_DOCUMENTS, _LEAST_LONGEST = 256, 16, 1024
_TOLERANCE = 0.02  # Flash attention's backward adds in any order.


class Sizes(NamedTuple):
    """What a micro-batch is padded to. The last document is the padding."""

    tokens: int
    targets: int
    documents: int
    longest: int

    @classmethod
    def of(cls, batch: Batch) -> "Sizes":
        """Tokens come in four sizes for each doubling, and the others in one."""
        real = len(batch.input_ids)
        padding = -real % max(_power_of_two(real) // 8, 64)
        tokens, longest = real + padding, max(int(batch.bounds.diff().max()), padding)
        return cls(
            tokens,
            min(_power_of_two(max(len(batch.targets), _LEAST_ROWS)), tokens),
            _power_of_two(max(len(batch.bounds), _LEAST_DOCUMENTS)),
            min(_power_of_two(max(longest, _LEAST_LONGEST)), tokens),
        )

    def pad(self, batch: Batch) -> Batch:
        """Add tokens that are at position 0, which every model has, and targets without a weight."""
        lengths = dict.fromkeys(("input_ids", "positions"), self.tokens)
        lengths |= dict.fromkeys(("loss_positions", "targets", "weights"), self.targets)
        padded = {name: _padded(getattr(batch, name), length) for name, length in lengths.items()}
        if self.tokens > len(batch.input_ids):
            padded |= {"bounds": F.pad(batch.bounds, (0, 1), value=self.tokens)}
            padded |= {"shared": F.pad(batch.shared, (0, 1))}
        return replace(batch, **padded)  # type: ignore[arg-type]


class _Graph(NamedTuple):
    replay: Replay
    inputs: ModelInputs  # whose tensors it reads
    documents: StaticDocuments

    def __call__(self, inputs: ModelInputs, bounds: Tensor) -> Sequence[Tensor]:
        own = self.documents.bounds
        own.copy_(to_device(_padded(bounds, len(own), int(bounds[-1])).int(), own.device))
        for target, source in zip(_tensors_of(self.inputs), _tensors_of(inputs), strict=True):
            target.copy_(source)
        return self.replay()


class ReplayingEngine:
    """It replays an engine's steps of one micro-batch, with up to `most_tokens` and one plain loss.

    Such a step is padded alike with and without a graph, so a resumed run rounds as a whole one does.
    """

    def __init__(self, engine: EagerEngine, model: ModelWithLoss, most_tokens: int) -> None:
        self._engine, self._model, self._most_tokens = engine, model, most_tokens
        self.weights, self.needs, self.evaluate = engine.weights, engine.needs, engine.evaluate
        assert engine.weights.sums
        self._sums, self._terms = engine.weights.sums, model.objective.terms
        self._graphs: dict[tuple[Sizes, object], _Graph] = {}
        self._seen, self._captures = Counter[tuple[Sizes, object]](), True

    def forward_backward(self, batches: Sequence[Batch], totals: LossNormalizer) -> EngineOutput:
        if len(batches) != 1 or not self._takes(real := batches[0]):
            return self._engine.forward_backward(batches, totals)
        batch = (sizes := Sizes.of(real)).pad(real)
        key, inputs = (sizes, (self._model.mode, self._model.training)), self._engine.inputs(batch, totals)
        self._seen[key] += 1
        self.weights.before_micro_batch(last=True)
        if graph := self._graphs.get(key):
            results = graph(inputs, batch.bounds)
            self._sums.take_as_written()
        elif self._captures and self._seen[key] >= _PATIENCE:
            results = self._capture(key, batch, inputs, totals)
        else:
            results = self._compute(inputs)
        # The next replay overwrites its results.
        losses, *terms = (one.clone() for one in results)
        ended = time.perf_counter()
        self.weights.finish_gradients()
        return EngineOutput([losses[: len(real.targets)]], dict(zip(self._terms, terms, strict=True)), ended)

    def _takes(self, batch: Batch) -> bool:
        """A graph overwrites the gradients' sums, so it serves only a step's first round."""
        has_task = isinstance(batch, BatchWithTask) and batch.task is not None
        is_plain = not (has_task or batch.media or batch.shared.any())
        return is_plain and len(batch.input_ids) <= self._most_tokens and self._sums.are_empty

    def _compute(self, inputs: ModelInputs) -> list[Tensor]:
        losses, terms = self._engine.learn_from(inputs)
        self._sums.complete()
        return [losses, *(terms[name] for name in self._terms)]

    def _capture(
        self, key: tuple[Sizes, object], batch: Batch, inputs: ModelInputs, totals: LossNormalizer
    ) -> Sequence[Tensor]:
        """Run the step, and keep a graph that was captured on other inputs if its replay gives the same."""
        devices = [inputs.positions.device]
        with torch.random.fork_rng(devices):
            expected = self._summary(self._compute(inputs))
        try:
            # An overflow in fp16 leaves nothing to compare.
            if all(one.isfinite().all() for one in expected):
                with torch.random.fork_rng(devices):
                    graph = self._record(key[0], batch, totals)
                for gradient in self._gradients():  # The replay must write all of them.
                    gradient.fill_(torch.nan)
                with torch.random.fork_rng(devices):
                    results = graph(inputs, batch.bounds)
                self._sums.take_as_written()
                require_close("its replay", self._summary(results), expected, _TOLERANCE)
                self._graphs[key] = graph
                return results
        except Exception as error:  # Each family, and each driver, fails in its own way.
            self._captures = False
            self._graphs.clear()
            if not (isinstance(error, NotImplementedError) or ran_out_of_memory(error)):
                warnings.warn(f"CUDA graphs are off, which is slower: {first_line(error)}", stacklevel=1)
        self._sums.restart_sums(self.weights.trainable)
        return self._compute(inputs)

    def _record(self, sizes: Sizes, batch: Batch, totals: LossNormalizer) -> _Graph:
        """Capture on blank inputs, so that whatever the host bakes into the graph fails the comparison."""
        names = ("input_ids", "positions", "loss_positions", "targets", "weights")
        blank = replace(batch, **{name: torch.zeros_like(getattr(batch, name)) for name in names})  # type: ignore[arg-type]
        inputs = self._engine.inputs(blank, totals)
        bounds = (torch.arange(sizes.documents + 1) * sizes.longest).clamp(max=sizes.tokens).int()
        documents = StaticDocuments(to_device(bounds, inputs.positions.device), sizes.tokens, sizes.longest)
        ranges = replace(inputs.documents, whole=documents.ranges, chunked=documents.ranges)
        inputs, random_state = replace(inputs, documents=ranges), torch.get_rng_state()
        beside = next((graph.replay for graph in self._graphs.values()), None)
        self._sums.restart_sums(self.weights.trainable)
        with torch.compiler.set_stance("fail_on_recompile"):
            replay = capture(lambda: self._compute(inputs), _tensors_of(inputs), beside)
        if not torch.equal(random_state, torch.get_rng_state()):
            raise NotImplementedError("the model draws random numbers on the host")
        return _Graph(replay, inputs, documents)

    def _summary(self, results: Sequence[Tensor]) -> list[Tensor]:
        """Return the losses, and the norm of each parameter's gradient."""
        return [*results, torch.stack([gradient.norm() for gradient in self._gradients()])]

    def _gradients(self) -> list[Tensor]:
        return [one.grad for one in self.weights.trainable.values() if one.grad is not None]


def _tensors_of(inputs: ModelInputs) -> list[Tensor]:
    (ids,), (head,) = inputs.input_ids, inputs.rows
    return [ids, inputs.positions, head.rows, head.targets, head.weights]


def _padded(values: Tensor, length: int, value: int = 0) -> Tensor:
    return F.pad(values, (0, length - len(values)), value=value)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
