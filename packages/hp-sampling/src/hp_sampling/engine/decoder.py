"""The decoding step. Its inputs have fixed places, so that it is captured once for each size of batch."""

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hp_base import first_line, ran_out_of_memory
from hp_kernels import Replay, Strategy, can_capture, capture, choose_tokens
from hp_mesh import traits_of
from hp_sampling.engine.model_runner import ModelRunner
from hp_sampling.engine.states import copies_of, copy_states
from hp_sampling.engine.step_inputs import Row, StepInputs
from hp_sampling.engine.trial import agree, tries_for

# On a CPU a capture costs about ten plain steps, and more steps at a larger size that has one.
_PATIENCE_ON_A_CPU, _PATIENCE_BESIDE_A_LARGER_SIZE = 8, 40
# A GPU's step waits for the weights, so up to so many rows cost about as much as one.
_FREE_ROWS_ON_A_GPU = 32


class _Shape(NamedTuple):
    rows: int
    strategy: Strategy


class Decoder:
    """Runs steps of up to `max_rows` rows. Call `bind` when the model or a cache has new tensors.

    Attributes:
        fallback: Why every step runs through Python, or None.
    """

    def __init__(self, runner: ModelRunner, max_rows: int, *, repeatable: bool = False) -> None:
        self._runner, self._max_rows, self._traits = runner, max_rows, traits_of(runner.device)
        # Only a CPU keeps its captures when the caches are released.
        self._repeatable = repeatable and self._traits.is_host
        self._inputs = StepInputs(runner.device, runner.vocabulary, runner.host_embedding)
        self._replays: dict[_Shape, Replay] = {}
        self._steps, self._mismatches = Counter[_Shape](), 0
        self._variables: list[Tensor] = []
        self._bound = set[_Shape]()  # the replays that have been given those
        self.fallback = None if can_capture(runner.device) else "this machine replays no steps"

    def bucket(self, rows: int) -> int:
        """Return the size that a batch is filled up to. Only a CPU pays for the further rows."""
        if rows <= 4 or (rows <= _FREE_ROWS_ON_A_GPU and not self._traits.is_host):
            return min(1 << (rows - 1).bit_length(), self._max_rows)
        step = max(4, 1 << (rows - 1).bit_length() - 3) if self._traits.is_host else _FREE_ROWS_ON_A_GPU
        return min(rows + -rows % step, self._max_rows)

    def bind(self) -> None:
        runner = self._runner
        own = [self._inputs.buffer, runner.cache.memory, *runner.rows.tensors]
        self._variables = [*own, *runner.model.parameters(), *runner.model.buffers()]
        self._bound = set()

    def unbind(self, *, forget: bool = False) -> None:
        """Let go of those tensors. With `forget`, the model may compute something else from now on."""
        self._variables, self._bound = [], set()
        # A graph has no memory of its own to let go of, and stays of use if the tensors stay where they are.
        for replay in self._replays.values() if self._traits.is_host else ():
            replay.unbind()
        if forget:
            self._replays.clear()
            self._steps.clear()

    def step(self, rows: Sequence[Row], strategy: Strategy, coming: int = 0) -> Sequence[Tensor]:
        """Start a step, and return its logits and what `choose_tokens` made of them, for a whole bucket.

        `coming` more sequences are about to join the batch.
        """
        if self._inputs.make_room(self._max_rows, rows):
            self.bind()
        # A replay rounds otherwise than a plain step or another size, and a resumed run has none as yet.
        exact = self._repeatable or torch.are_deterministic_algorithms_enabled()
        shape = (
            _Shape(self.bucket(len(rows)), strategy)
            if exact
            else self._shape_for(len(rows), coming, strategy)
        )
        if replay := self._replay_of(shape):
            self._inputs.upload(shape.rows, rows)
            return replay()
        if self.fallback or (self._traits.is_host and not exact and self._steps[shape] < _PATIENCE_ON_A_CPU):
            return self._plain(shape, rows)
        return self._capture(shape, rows)

    def _shape_for(self, rows: int, coming: int, strategy: Strategy) -> _Shape:
        """Keep a larger capture while a batch fills and drains, since its pace depends on the lengths."""
        own = _Shape(self.bucket(rows), strategy)
        self._steps[own] += 1
        if self._traits.is_host:
            most = 2 * own.rows + 8 if self._steps[own] < _PATIENCE_BESIDE_A_LARGER_SIZE else own.rows
            wanted = own.rows
        else:
            most = min([max(4 * own.rows, _FREE_ROWS_ON_A_GPU), *map(len, self._runner.rows.tensors)])
            wanted = own.rows if self.fallback else self.bucket(min(rows + coming, most))
        fitting = sorted(
            one for one in self._replays if one.strategy == strategy and own.rows <= one.rows <= most
        )
        return next(filter(self._replay_of, fitting), _Shape(wanted, strategy))

    def _replay_of(self, shape: _Shape) -> Replay | None:
        if shape in self._replays and shape not in self._bound:
            self._bound.add(shape)
            if not self._replays[shape].bind(self._variables):
                del self._replays[shape]
        return self._replays.get(shape)

    def _compute(self, shape: _Shape, longest: int | None) -> tuple[Tensor, Tensor]:
        views = self._inputs.views(shape.rows)
        logits = self._runner.decode(views.numbers[0], views.numbers[1], views.table(longest), views.embedded)
        return logits, choose_tokens(logits, views.settings, shape.strategy)

    def _plain(self, shape: _Shape, rows: Sequence[Row]) -> Sequence[Tensor]:
        self._inputs.upload(shape.rows, rows)
        return self._compute(shape, max(len(row.pages) for row in rows))

    def _capture(self, shape: _Shape, rows: Sequence[Row]) -> Sequence[Tensor]:
        """Run a plain step, and keep a capture that was made on other inputs if it gives the same."""
        states, dtype = self._runner.rows.rows(0, shape.rows), self._runner.model.dtype
        before = copies_of(states)

        def rewind() -> None:
            copy_states(states, before)
            self._inputs.wait()

        expected = self._plain(shape, rows)[0][: len(rows)]
        try:
            rewind()
            self._inputs.upload(shape.rows, [])
            beside = next(filter(None, map(self._replay_of, list(self._replays))), None)
            replay = capture(lambda: self._compute(shape, None), self._variables, beside)
            rewind()
            self._inputs.upload(shape.rows, rows)
            found = replay()
            if agree(found[0][: len(rows)], expected, dtype):
                self._replays[shape], self._mismatches = replay, 0
                self._bound.add(shape)
                return found
            self._mismatches += 1  # In 16 bits, a tie between experts may fall the other way.
            if self._mismatches >= tries_for(dtype):
                self.fallback = "its replay gives other logits"
        except Exception as error:  # Each family, and each driver, fails in its own way.
            if ran_out_of_memory(error):
                raise
            self.fallback = f"its step cannot be captured ({first_line(error)})"
        if self.fallback:
            warnings.warn(
                f"the model decodes through Python, which is slower, since {self.fallback}", stacklevel=1
            )
        rewind()
        return self._plain(shape, rows)
