"""The decoding step. Its inputs have fixed places, so that it is captured once for each size of batch."""

import warnings
from array import array
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hp_base import first_line, ran_out_of_memory
from hp_kernels import PageTable, Replay, Strategy, can_capture, capture, choose_tokens, noise_size
from hp_mesh import traits_of
from hp_sampling.engine.model_runner import ModelRunner
from hp_sampling.engine.trial import agree

# On a CPU a capture costs some plain steps, so a size that passes quickly is not worth one.
_PLAIN_STEPS_ON_A_CPU = 3
# A GPU's step waits for the weights, so up to so many rows cost about as much as one.
_FREE_ROWS_ON_A_GPU = 32
_PAGE_NUMBERS = 1 << 15  # room for the rows' pages, at first


class Row(NamedTuple):
    """A sequence's next token, which follows the `start` tokens in its `pages`."""

    token: int
    start: int
    shift: int  # as in `Chunk`
    pages: "array[int]"


class _Shape(NamedTuple):
    rows: int
    strategy: Strategy


_FILLER = Row(0, 0, 0, array("i", [0]))


class Decoder:
    """Runs steps of up to `max_rows` rows. Call `bind` when the model or a cache has new tensors.

    Attributes:
        fallback: Why every step runs through Python, or None.
    """

    def __init__(self, runner: ModelRunner, max_rows: int) -> None:
        self._runner, self._max_rows, self._traits = runner, max_rows, traits_of(runner.device)
        self._width = 2 + noise_size(runner.vocabulary)
        self._replays: dict[_Shape, Replay] = {}
        self._plain_steps = Counter[_Shape]()
        self._variables: list[Tensor] = []
        self.fallback = None if can_capture(runner.device) else "this machine replays no steps"
        self._allocate(max_rows * (4 + self._width) + _PAGE_NUMBERS)

    def bucket(self, rows: int) -> int:
        """Return the size that a batch is filled up to. Only a CPU pays for the further rows."""
        if rows <= 4 or (rows <= _FREE_ROWS_ON_A_GPU and not self._traits.is_host):
            return min(1 << (rows - 1).bit_length(), self._max_rows)
        step = max(4, 1 << (rows - 1).bit_length() - 3) if self._traits.is_host else _FREE_ROWS_ON_A_GPU
        return min(rows + -rows % step, self._max_rows)

    def bind(self) -> None:
        runner = self._runner
        own = [self._inputs, runner.cache.memory, *runner.rows.tensors]
        self._variables = [*own, *runner.model.parameters(), *runner.model.buffers()]
        self._bound = set[_Shape]()

    def unbind(self, *, forget: bool = False) -> None:
        """Let go of those tensors. With `forget`, the model may compute something else from now on."""
        self._variables, self._bound = [], set()
        # A graph has no memory of its own to let go of, and stays of use if the tensors stay where they are.
        for replay in self._replays.values() if self._traits.is_host else ():
            replay.unbind()
        if forget:
            self._replays.clear()
            self._plain_steps.clear()

    def step(
        self, rows: Sequence[Row], settings: Sequence[np.ndarray], strategy: Strategy, coming: int = 0
    ) -> Sequence[Tensor]:
        """Start a step, and return its logits and what `choose_tokens` made of them, for a whole bucket.

        `coming` more sequences are about to join the batch.
        """
        shape = self._shape_for(len(rows), coming, strategy)
        if (needed := shape.rows * (5 + self._width) + sum(len(row.pages) for row in rows)) > len(
            self._inputs
        ):
            self._allocate(2 * needed)
            self.bind()
        if replay := self._replay_of(shape):
            self._upload(shape, rows, settings)
            return replay()
        self._plain_steps[shape] += 1
        patience = _PLAIN_STEPS_ON_A_CPU if self._traits.is_host else 1
        if not self.fallback and self._plain_steps[shape] >= patience:
            return self._capture(shape, rows, settings)
        return self._plain(shape, rows, settings)

    def _shape_for(self, rows: int, coming: int, strategy: Strategy) -> _Shape:
        """A GPU keeps one graph while a batch fills and drains, since its pace depends on the lengths."""
        least = self.bucket(rows)
        if self._traits.is_host or self.fallback:
            return _Shape(least, strategy)
        most = min([max(4 * least, _FREE_ROWS_ON_A_GPU), *map(len, self._runner.rows.tensors)])
        wanted = self.bucket(min(rows + coming, most))
        sizes = [one.rows for one in list(self._replays) if one.strategy == strategy and self._replay_of(one)]
        return _Shape(min((size for size in sizes if least <= size <= most), default=wanted), strategy)

    def _allocate(self, size: int) -> None:
        self._inputs = torch.zeros(size, dtype=torch.int32, device=self._runner.device)
        # Each step is waited for, so its upload has ended before the next one is staged.
        staged = self._inputs if self._traits.is_host else torch.zeros(size, dtype=torch.int32, device="cpu")
        self._staged = staged.pin_memory() if self._traits.pins_memory else staged

    def _replay_of(self, shape: _Shape) -> Replay | None:
        if shape in self._replays and shape not in self._bound:
            self._bound.add(shape)
            if not self._replays[shape].bind(self._variables):
                del self._replays[shape]
        return self._replays.get(shape)

    def _upload(self, shape: _Shape, rows: Sequence[Row], settings: Sequence[np.ndarray]) -> None:
        size, staged = shape.rows, self._staged.numpy()
        tokens, starts, shifts, pages = zip(*rows, *[_FILLER] * (size - len(rows)), strict=True)
        *firsts, count = accumulate(map(len, pages), initial=0)
        staged[: 4 * size].reshape(4, size)[:] = tokens, shifts, starts, firsts
        staged[size : 2 * size] += staged[2 * size : 3 * size]
        end = size * (4 + self._width)
        floats = staged[4 * size : end].view(np.float32).reshape(size, -1)
        floats[len(rows) :, 0] = 0
        if rows:
            np.stack(settings, out=floats[: len(rows)])
        staged[end : end + count] = np.frombuffer(b"".join(pages), np.int32)
        if self._staged is not self._inputs:
            self._inputs[: end + count].copy_(
                self._staged[: end + count], non_blocking=self._traits.pins_memory
            )

    def _compute(self, shape: _Shape, longest: int | None) -> tuple[Tensor, Tensor]:
        size, end = shape.rows, shape.rows * (4 + self._width)
        tokens, positions, starts, firsts = self._inputs[: 4 * size].view(4, size)
        logits = self._runner.decode(
            tokens, positions, PageTable(starts, firsts, self._inputs[end:], longest)
        )
        settings = self._inputs[4 * size : end].view(torch.float32).view(size, -1)
        return logits, choose_tokens(logits, settings, shape.strategy)

    def _plain(self, shape: _Shape, rows: Sequence[Row], settings: Sequence[np.ndarray]) -> Sequence[Tensor]:
        self._upload(shape, rows, settings)
        return self._compute(shape, max(len(row.pages) for row in rows))

    def _capture(
        self, shape: _Shape, rows: Sequence[Row], settings: Sequence[np.ndarray]
    ) -> Sequence[Tensor]:
        """Run a plain step, and keep a capture that was made on other inputs if it gives the same."""
        states = self._runner.rows.rows(0, shape.rows)
        before = [one.clone() for one in states]

        def restore() -> None:
            for state, old in zip(states, before, strict=True):
                state.copy_(old)

        expected = self._plain(shape, rows, settings)[0][: len(rows)]
        try:
            self._settle()
            self._upload(shape, [], [])
            beside = next(filter(None, map(self._replay_of, list(self._replays))), None)
            replay = capture(lambda: self._compute(shape, None), self._variables, beside)
            restore()
            self._settle()
            self._upload(shape, rows, settings)
            found = replay()
            if agree(found[0][: len(rows)], expected, self._runner.model.dtype):
                self._replays[shape] = replay
                self._bound.add(shape)
                return found
            self.fallback = "its replay gives other logits"
        except Exception as error:  # Each family, and each driver, fails in its own way.
            if ran_out_of_memory(error):
                raise
            self.fallback = f"its step cannot be captured ({first_line(error)})"
        warnings.warn(
            f"the model decodes through Python, which is slower, since {self.fallback}", stacklevel=1
        )
        restore()
        self._settle()
        return self._plain(shape, rows, settings)

    def _settle(self) -> None:
        """Wait for the last upload, so that another may be staged within one step."""
        if self._traits.pins_memory:
            torch.cuda.current_stream(self._runner.device).synchronize()
