"""Counts the floating-point operations that a step needs. Recomputation and padding do not count."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Matmuls:
    """The numbers of weights that multiply each token.

    `weights` counts all of them, `trained` those that get a gradient, and `passing_back` those whose input
    needs a gradient.
    """

    weights: float = 0
    trained: float = 0
    passing_back: float = 0

    def __add__(self, other: "Matmuls") -> "Matmuls":
        return Matmuls(
            self.weights + other.weights, self.trained + other.trained, self.passing_back + other.passing_back
        )

    def flops(self, rows: float) -> float:
        """Return the FLOPs of the forward and backward passes for `rows` tokens."""
        return 2 * rows * (self.weights + self.trained + self.passing_back)


@dataclass(frozen=True)
class Attention:
    """The shape of one layer's attention. Grouped-query attention saves only projections, not work here."""

    width: int  # query heads x (a key's width + a value's)
    backward: bool = True
    causal: bool = True
    window: int | None = None
    chunk: int | None = None

    def flops(self, length: int) -> float:
        """Return the FLOPs of attention over one document of `length` tokens."""
        chunks, rest = divmod(length, self.chunk) if self.chunk else (0, length)
        pairs = chunks * self._pairs(self.chunk or 0) + self._pairs(rest)
        return (6 if self.backward else 2) * self.width * pairs

    def _pairs(self, length: int) -> int:
        """Return the number of query-key pairs that the mask leaves."""
        reach = min(self.window or length, length)
        return length * reach - (reach * (reach - 1) // 2 if self.causal else 0)


@dataclass(frozen=True)
class ModelCost:
    """A model's FLOPs, from the matmuls of its body and head and the attention of each layer."""

    body: Matmuls
    attention: Sequence[Attention] = ()
    head: Matmuls = Matmuls()

    def flops(self, lengths: Sequence[int], head_rows: float = 0) -> float:
        """Return the FLOPs for documents of these lengths, of whose tokens `head_rows` reach the head."""
        attention = sum(count * layer.flops(n) for layer, count in self._kinds.items() for n in lengths)
        return self.body.flops(sum(lengths)) + attention + self.head.flops(head_rows)

    @cached_property
    def _kinds(self) -> Counter[Attention]:
        return Counter(self.attention)
