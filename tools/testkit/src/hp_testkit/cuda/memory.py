"""A tensor of the card is a second label on host memory. Each allocation is counted while it lives."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from hp_testkit.cuda.state import CPU, CUDA, state
from hp_testkit.cuda.streams import Accesses

_ROUNDING = 512  # as in the caching allocator
_resize_on_host = UntypedStorage.resize_


class Allocator:
    live = peak = 0

    @classmethod
    def take(cls, size: int) -> None:
        if size > 0 and cls.live + size > state.card.memory:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size / 2**20:.2f} MiB. GPU 0 has a total capacity "
                f"of {state.card.memory / 2**20:.2f} MiB, of which {cls.live / 2**20:.2f} MiB is allocated."
            )
        cls.live += size
        cls.peak = max(cls.peak, cls.live)
        for usage in state.counters:
            usage.peak = max(usage.peak, cls.live)
        if state.capture:
            state.capture.peak = max(state.capture.peak, cls.live)

    @classmethod
    def reset_peak(cls) -> None:
        cls.peak = cls.live


class Block:
    """One allocation. It lives as long as its storage, which holds it as `block`."""

    def __init__(self, size: int, host: UntypedStorage | None = None) -> None:
        self.size, self.host, self.accesses = 0, host, Accesses()
        self.resize(size)

    def resize(self, size: int) -> None:
        size += -size % _ROUNDING
        if size > self.size:
            self.accesses.allocated()
        elif self.size and not size:
            self.accesses.freed()
        Allocator.take(size - self.size)
        self.size = size

    def __del__(self) -> None:
        self.resize(0)


def block_of(tensor: Tensor) -> Block:
    block: Block = tensor.untyped_storage().block  # type: ignore[attr-defined]
    return block


def on_host(tensor: Tensor) -> Tensor:
    """Return the same memory as a tensor of the CPU."""
    empty: Any = torch.empty(0, dtype=tensor.dtype, device=CPU)
    host: Tensor = empty.set_(block_of(tensor).host, tensor.storage_offset(), tensor.shape, tensor.stride())
    host = host.conj() if tensor.is_conj() else host
    return torch._neg_view(host) if tensor.is_neg() else host


def on_card(tensor: Tensor, storage: Any = None) -> Tensor:
    """Return the same memory as a tensor of the card, in a new allocation unless it has a `storage`."""
    host = tensor.untyped_storage()
    if storage is None:
        storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), CUDA, host.nbytes())
        storage.block = Block(host.nbytes(), host)
    form = {
        "size": tensor.shape,
        "stride": tensor.stride(),
        "storage_offset": tensor.storage_offset(),
        "dtype": tensor.dtype,
        "device": CUDA,
        "nbytes": host.nbytes(),
        "data_ptr": host.data_ptr(),
    }
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(form, storage)


def resize_storage(storage: Any, size: int) -> Any:
    """FSDP frees and refills its weights in this way."""
    if storage.device != CUDA:
        return _resize_on_host(storage, size)
    storage.block.resize(size)
    _resize_on_host(storage.block.host, size)
    follow_host(storage)
    return storage


def follow_host(storage: Any) -> None:
    """Point a storage at its host memory, which has moved. No public call does, so write StorageImpl."""
    host, (pointer_at, size_at) = storage.block.host, _layout()
    storage.block.resize(host.nbytes())
    words = _words(storage)
    words[pointer_at], words[size_at] = host.data_ptr(), host.nbytes()


def is_pinned(tensor: Tensor, device: object = None) -> bool:
    """Pinned memory comes from an allocator that nothing else uses, and a storage notes its allocator."""
    return tensor.is_cpu and pinned_allocator() in _words(tensor.untyped_storage())[:]


@functools.cache
def pinned_allocator() -> int:
    return address_from("libc10.so", "_ZN3c1028GetDefaultMobileCPUAllocatorEv")


def address_from(library: str, symbol: str) -> int:
    """Call one of torch's C++ functions that returns a pointer."""
    function = getattr(ctypes.CDLL(f"{torch.__path__[0]}/lib/{library}"), symbol)
    function.restype = ctypes.c_void_p
    return int(function())


def _words(storage: Any) -> Any:
    return (ctypes.c_uint64 * 10).from_address(storage._cdata)


@functools.cache
def _layout() -> tuple[int, int]:
    probe = torch._C._construct_storage_from_data_pointer(0x12340, CUDA, 0x777)
    words = _words(probe)[:]
    return words.index(0x12340), words.index(0x777)
