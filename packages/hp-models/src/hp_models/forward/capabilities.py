"""What a model can do exactly. The support table and the engines ask this, and never a family's name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Capabilities:
    """Each is found by itself, from the probe's verdict and from the kinds of layer that the model has.

    Attributes:
        packing: Several documents may run in one call.
        prefix_sharing: A prefix that documents have in common may be computed once.
        context_parallel: A document's tokens may be sharded over ranks.
        compilation: Its blocks may be compiled, or its step captured as one graph.
        chunked_head: The head and the loss run in chunks, without the full logits.
    """

    packing: bool
    prefix_sharing: bool
    context_parallel: bool
    compilation: bool
    chunked_head: bool
