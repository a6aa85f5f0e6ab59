"""The floating-point operations that a step needs. Recomputation and filler do not count."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Matmuls:
    """Weights that multiply each row: all, those that train, and those whose input needs a gradient."""

    weights: float = 0
    trained: float = 0
    passing_back: float = 0

    def __add__(self, other: "Matmuls") -> "Matmuls":
        return Matmuls(
            self.weights + other.weights, self.trained + other.trained, self.passing_back + other.passing_back
        )

    def flops(self, rows: float) -> float:
        return 2 * rows * (self.weights + self.trained + self.passing_back)


@dataclass(frozen=True)
class Attention:
    """One layer's. Sharing keys between heads saves projections, and no work here."""

    width: int  # query heads x (a key's width + a value's)
    backward: bool = True
    causal: bool = True
    window: int | None = None
    chunk: int | None = None

    def flops(self, length: int) -> float:
        chunks, rest = divmod(length, self.chunk) if self.chunk else (0, length)
        return (
            (6 if self.backward else 2)
            * self.width
            * (chunks * self._pairs(self.chunk or 0) + self._pairs(rest))
        )

    def _pairs(self, length: int) -> int:
        reach = min(self.window or length, length)
        return length * reach - (reach * (reach - 1) // 2 if self.causal else 0)


@dataclass(frozen=True)
class ModelCost:
    body: Matmuls
    attention: Sequence[Attention] = ()
    head: Matmuls = Matmuls()

    def flops(self, lengths: Sequence[int], head_rows: float = 0) -> float:
        """For documents of these lengths, of which `head_rows` rows reach the head."""
        attention = sum(count * layer.flops(n) for layer, count in self._kinds.items() for n in lengths)
        return self.body.flops(sum(lengths)) + attention + self.head.flops(head_rows)

    @cached_property
    def _kinds(self) -> Counter[Attention]:
        return Counter(self.attention)
