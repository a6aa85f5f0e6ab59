"""The signature that all attention backends share. Each backend is a module."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

_Part = TypeVar("_Part", contravariant=True)
QKVGrads = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class AttentionOptions:
    """The arguments of `attend` that apply to every range, and the seed of its dropout mask."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0
    seed: int = 0


class Saved(NamedTuple):
    """The tensors that a backward needs. `out` and `lse` are over all the keys that the queries see."""

    query: Tensor
    key: Tensor
    value: Tensor
    out: Tensor
    lse: Tensor


class AttentionBackend(Protocol[_Part]):
    """A kernel for a part of an attention call: one range, several, or all of them.

    Tensors are [tokens, heads, head_dim], and hold only the part's own queries and keys.
    """

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, part: _Part, options: AttentionOptions, /
    ) -> tuple[Tensor, Tensor]:
        """Return the output, and the log-sum-exp of each query's scores as fp32 [queries, heads]."""

    def backward(self, grad_out: Tensor, saved: Saved, part: _Part, options: AttentionOptions, /) -> QKVGrads:
        """Return the gradients of query, key and value."""
