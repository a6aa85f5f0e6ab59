"""Installs the emulator: every operator's kernel, the driver's hooks, and the functions of `torch.cuda`."""

import ctypes
import importlib
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hp_testkit.cuda import attention, decoding, graphs, memory, streams
from hp_testkit.cuda.cards import Card
from hp_testkit.cuda.dispatch import generators, register, replace_kernel
from hp_testkit.cuda.memory import Allocator
from hp_testkit.cuda.state import count_launch, state

aten = torch.ops.aten
_LEFT_ALONE = {"set_", "record_stream", "is_set_to", "is_pinned"}
# These have no CUDA kernel of their own, or call one past the dispatcher.
_ALSO_REPLACED = {
    *("aten::copy_", "aten::convolution", "aten::convolution_backward"),
    *(f"aten::_scaled_dot_product_flash_attention_for_cpu{end}" for end in ("", "_backward")),
}
_kept: list[object] = []


def install(card: Card) -> None:
    with suppress(ImportError):
        importlib.import_module(
            "hp_kernels"
        ).bitsandbytes()  # While it sees no GPU, it loads its CPU library.
    state.card = card
    torch._C._ensureCUDADeviceGuardSet()  # type: ignore[attr-defined]
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    _replace_hooks()
    _replace_kernels()
    decoding.install()
    _replace_functions(card)


def _replace_hooks() -> None:
    """Autograd asks the driver for a context, and only a driver pins memory. Answer in the hooks' vtable."""
    header = Path(torch.__path__[0], "include/ATen/detail/AcceleratorHooksInterface.h").read_text()
    # The destructor takes two entries, and two more stand before the first.
    names = ["", "", "", *re.findall(r"^ *virtual [^(]*?(\w+)\(", header, re.M)]
    vtable = ctypes.c_void_p.from_address(
        memory.address_from("libtorch_cpu.so", "_ZN2at6detail12getCUDAHooksEv")
    )
    table = (ctypes.c_void_p * 100).from_buffer_copy(ctypes.string_at((vtable.value or 0) - 16, 800))
    answers = {"hasPrimaryContext": 1, "getPinnedMemoryAllocator": memory.pinned_allocator(), "init": 0}
    for name, answer in answers.items():
        method = ctypes.CFUNCTYPE(ctypes.c_void_p)(partial(int, answer))
        table[names.index(name)] = ctypes.cast(method, ctypes.c_void_p)
        _kept.append(method)
    vtable.value = ctypes.addressof(table) + 16
    _kept.append(table)


def _replace_kernels() -> None:
    for full in torch._C._dispatch_get_all_op_names():
        space, _, rest = full.partition("::")
        name, _, overload = rest.partition(".")
        on_cuda = space in ("aten", "c10d") and torch._C._dispatch_has_kernel_for_dispatch_key(full, "CUDA")
        if (on_cuda or full in _ALSO_REPLACED or space == "bitsandbytes") and name not in _LEFT_ALONE:
            op = getattr(getattr(getattr(torch.ops, space), name), overload or "default")
            if not op.is_view:
                replace_kernel(op)
    stand_ins: dict[Any, Callable[..., Any]] = {
        aten._flash_attention_forward.default: attention.flash_forward,
        aten._flash_attention_backward.default: attention.flash_backward,
        aten._efficient_attention_forward.default: attention.efficient_forward,
        aten._efficient_attention_backward.default: attention.efficient_backward,
        aten._grouped_mm.default: _grouped_mm,
        aten._scaled_mm.default: _scaled_mm,
        aten.addmm.dtype_out: _addmm_into_fp32,
        aten.histc.default: lambda x, *rest: aten.histc(x.float(), *rest).to(x.dtype),
    }
    # Only CUDA's softmax goes from fp16 to fp32 by itself.
    for op in (aten._softmax.default, aten._log_softmax.default):
        stand_ins[op] = lambda x, dim, widen, op=op: op(x.float() if widen else x, dim, False)
    for op in (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default):
        stand_ins[op] = lambda grad, out, dim, dtype, op=op: op(grad, out, dim, grad.dtype).to(dtype)
    for op, compute in stand_ins.items():
        replace_kernel(op, compute)
    for key in ("AutogradCUDA", "CUDA"):
        register(aten.scaled_dot_product_attention.default, attention.sdpa, key)


def _addmm_into_fp32(start: Tensor, a: Tensor, b: Tensor, dtype: torch.dtype, **more: Any) -> Tensor:
    return torch.addmm(start, a.to(dtype), b.to(dtype), **more)


def _grouped_mm(a: Tensor, b: Tensor, ends: Tensor, *rest: Any) -> Any:
    if not state.card.has_bf16:
        raise RuntimeError("torch._grouped_mm needs compute capability 8.0")
    if not (state.card.has_grouped_matmul and a.dtype == torch.bfloat16):
        streams.host_waits("the experts' sizes")
        count_launch("mm", len(ends))
    return aten._grouped_mm(a, b, ends, *rest)


def _scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *rest: Any) -> Tensor:
    if not state.card.has_fp8:
        raise RuntimeError("torch._scaled_mm is only supported with compute capability >= 9.0 or 8.9")
    bias, _, dtype = (*rest, None, None, None)[:3]
    product = (a.float() * scale_a) @ (b.float() * scale_b)
    return (product if bias is None else product + bias).to(dtype or a.dtype)


class _Generator(torch.Generator):
    def __new__(cls, device: Any = "cpu") -> "_Generator":
        self: Any = super().__new__(cls)
        if torch.device(device).type == "cuda":
            generators[self._cdata] = self
        return self  # type: ignore[no-any-return]

    def __init__(self, device: Any = "cpu") -> None:
        pass


def _memory_stats(*_: Any) -> dict[str, int]:
    now = {"current": Allocator.live, "peak": Allocator.peak}
    kinds = ("allocated", "reserved", "active")
    return defaultdict(
        int, {f"{kind}_bytes.all.{when}": size for kind in kinds for when, size in now.items()}
    )


def _replace_functions(card: Card) -> None:
    idle = "_lazy_init init set_device empty_cache manual_seed manual_seed_all set_rng_state"
    functions: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(idle.split(), lambda *_, **__: None),
        **dict.fromkeys(("is_available", "is_initialized"), lambda: True),
        **dict.fromkeys(("current_device", "_exchange_device", "_maybe_exchange_device"), lambda *_: 0),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda *_: Allocator.live),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), lambda *_: Allocator.peak),
        "reset_peak_memory_stats": lambda *_: Allocator.reset_peak(),
        "memory_stats": _memory_stats,
        "mem_get_info": lambda *_: (state.card.memory - Allocator.live, state.card.memory),
        "device_count": lambda: 1,
        "get_device_properties": lambda *_: state.card.properties(),
        "get_device_capability": lambda *_: card.capability,
        "get_device_name": lambda *_: card.name,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or card.has_bf16,
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "current_stream": streams.current_stream,
        "default_stream": lambda *_: streams.DEFAULT,
        "set_stream": streams.set_stream,
        "stream": streams.on_stream,
        "synchronize": streams.synchronize,
        "is_current_stream_capturing": lambda: state.capture is not None,
        "graph": graphs.graph,
        "graph_pool_handle": graphs.graph_pool_handle,
    }
    # The compiler's tables need another object for each name.
    vars(torch.cuda).update({name: _copy_of(function) for name, function in functions.items()})
    vars(torch.cuda).update(Stream=streams.Stream, Event=streams.Event, CUDAGraph=graphs.CUDAGraph)
    vars(torch).update(Generator=_Generator)
    vars(torch._C).update(_cuda_endAllocateToPool=lambda *_: None)
    methods: list[tuple[type, str, Any]] = [
        (torch.UntypedStorage, "resize_", memory.resize_storage),
        (Tensor, "is_pinned", memory.is_pinned),
        (Tensor, "pin_memory", lambda x, *_: x if x.is_pinned() else _pinned_copy(x)),
        (Tensor, "record_stream", lambda x, stream: memory.block_of(x).accesses.recorded.add(stream)),
    ]
    for owner, name, method in methods:
        setattr(owner, name, method)


def _pinned_copy(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor)


def _copy_of(function: Callable[..., Any]) -> Callable[..., Any]:
    """There is one card, so which device is meant makes no difference."""
    return lambda *args, device=None, **kwargs: function(*args, **kwargs)
