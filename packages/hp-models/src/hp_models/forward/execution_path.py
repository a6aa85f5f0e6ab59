"""The choice of attention and output head that a model runs with."""

from dataclasses import dataclass

from hp_models.forward.attention import PACKED


@dataclass(frozen=True)
class ExecutionPath:
    """How a model is run. The defaults are the fast path, and `probe` finds the path that is exact for it.

    Attributes:
        attention: hp's packed attention, or one of transformers' own, which takes one document in each call.
        chunked_head: Whether the head and the loss run in chunks, without ever making the full logits.
        note: Why this is not the fast path.
        unshared: Why documents cannot share a prefix.
    """

    attention: str = PACKED
    chunked_head: bool = True
    note: str | None = None
    unshared: str | None = None

    @property
    def packed(self) -> bool:
        """Whether several documents can be packed into one call."""
        return self.attention == PACKED
