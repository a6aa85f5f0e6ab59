"""What each kind of device can do. Code asks for a trait, so that a new kind is one more row here."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True, kw_only=True)
class Traits:
    """The defaults are those of an accelerator that has none of the optional features."""

    backends: tuple[str, ...]  # of torch.distributed, the default first
    is_host: bool = False  # Its memory is the host's, and its operators return when they are done.
    pins_memory: bool = False  # Copies from pinned memory are queued on streams, beside the computation.
    compiles: bool = False  # Inductor's kernels repay their compilation by default.
    captures_graphs: bool = False  # A step's launches can be captured, and replayed as one.
    own_generator: bool = True  # It has a random state apart from the host's.
    overlaps_collectives: bool = False  # Collectives run beside the computation.
    fused_foreach: bool = False  # A `foreach` operator takes many small tensors in one launch.
    cuda_libraries: bool = False  # It runs the kernels of flash-linear-attention and mamba-ssm.
    matmuls_into_fp32: bool = False  # torch can add a 16-bit product straight to an fp32 sum.
    layers_sum_in_fp32: bool = False  # The backward of norms, convolutions and embeddings does so by itself.
    fused_optimizer: bool = True
    ieee_arithmetic: bool = False  # It has fp64, and its products and quotients round as a CPU's do.
    has_own_profiler: bool = False  # Its library's profiler takes the place of torch's.
    without_bf16: torch.dtype = torch.float32  # what it trains in where bf16 is slow
    most_tokens: int = 16384  # Larger micro-batches are no faster.
    busy_tokens: int = 2048  # Below this it waits for launches and gathers.
    chunk_tokens: int = 4096  # Generation reads so many tokens of prompts between two decoding steps.
    slice_tokens: int = 2048  # An MLP that runs in slices takes so many at a time.

    @staticmethod
    def kinds_with(trait: Callable[["Traits"], bool]) -> tuple[str, ...]:
        """Return the names of the kinds of device that have a trait."""
        return tuple(kind for kind, traits in _TRAITS.items() if trait(traits))


_CPU = Traits(
    backends=("gloo",),
    is_host=True,
    own_generator=False,
    ieee_arithmetic=True,
    most_tokens=1024,
    busy_tokens=256,
    chunk_tokens=1024,
    slice_tokens=512,
)
_TRAITS = {
    "cpu": _CPU,
    "meta": replace(_CPU, is_host=False),
    "cuda": Traits(
        backends=("nccl", "gloo"),
        pins_memory=True,
        compiles=True,
        captures_graphs=True,
        overlaps_collectives=True,
        fused_foreach=True,
        cuda_libraries=True,
        matmuls_into_fp32=True,
        layers_sum_in_fp32=True,
        ieee_arithmetic=True,
        without_bf16=torch.float16,
    ),
    "npu": Traits(
        backends=("hccl",), overlaps_collectives=True, fused_optimizer=False, has_own_profiler=True
    ),
}


def traits_of(device: torch.device | str) -> Traits:
    """Return the traits of a device, or of a kind of device by its name."""
    return _TRAITS.get(device if isinstance(device, str) else device.type) or Traits(backends=("gloo",))
