"""The choice of attention and output head that a model runs with, and what the model can then do exactly."""

from dataclasses import dataclass, field

from hp_models.forward.attention import PACKED


@dataclass(frozen=True)
class ExecutionPath:
    """How a model is run. The defaults are the fast path, and `probe` finds the path that is exact for it.

    Attributes:
        attention: hp's packed attention, or one of transformers' own, which takes one document in each call.
        chunked_head: Whether the head and the loss run in chunks, without ever making the full logits.
        note: Why this is not the fast path.
        unshared: Why documents cannot share a prefix.
        ends_on_last_layer: Whether a forward runs the last layer once, and after all others.
    """

    attention: str = PACKED
    chunked_head: bool = True
    note: str | None = None
    unshared: str | None = None
    ends_on_last_layer: bool = field(default=False, compare=False)

    @property
    def packed(self) -> bool:
        """Whether several documents can be packed into one call."""
        return self.attention == PACKED


@dataclass(frozen=True)
class Capabilities:
    """What a model can do exactly, by its probe and its layers. Engines ask this, and never a family's name.

    Attributes:
        context_parallel: A document's tokens may be sharded over ranks.
        compilation: Its blocks may be compiled, or its step captured as one graph.
        chunked_head: The head and the loss run in chunks, without the full logits.
        replay: Its step depends on the data only through tensors on the device, so a CUDA graph can hold it.
    """

    context_parallel: bool
    compilation: bool
    chunked_head: bool
    replay: bool
