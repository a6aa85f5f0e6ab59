"""Inductor on the emulated card: its Triton kernels run in the interpreter, and are compiled to cubins."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from hp_testkit.cuda import streams
from hp_testkit.cuda.memory import block_of, on_host
from hp_testkit.cuda.state import count_launch, state


class Cubin(NamedTuple):
    name: str
    registers: int
    spilled: int  # bytes


def turn_off() -> None:
    """Do what the variable would have done before torch's import."""
    os.environ["TORCH_COMPILE_DISABLE"] = "1"
    vars(torch)["_dynamo"].config.disable = True


def install(*, interpret: bool = True) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    import triton
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import config
    from torch._inductor.runtime import triton_helpers
    from torch.utils._triton import has_triton
    from triton.backends.compiler import GPUTarget

    config.shape_padding = False  # It times matmuls on the device.
    config.compile_threads = 1
    target = GPUTarget("cuda", 10 * state.card.capability[0] + state.card.capability[1], 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_target=lambda: target)
    )
    vars(triton_helpers)["set_driver_to_gpu"] = lambda: None
    same = ["is_available", "current_device", "set_device", "device_count", "get_device_properties"]
    same += ["is_bf16_supported"]
    zeros = ("exchange_device", "maybe_exchange_device", "get_raw_stream")
    for name in (*same, *zeros):
        setattr(CudaInterface, name, staticmethod(getattr(torch.cuda, name) if name in same else lambda _: 0))
    vars(torch._C)["_cuda_getCurrentRawStream"] = lambda _: 0
    vars(torch._C._dynamo.guards)["_empty_strided_cuda"] = lambda size, stride, dtype: torch.empty_strided(
        size, stride, dtype=dtype, device="cuda"
    )
    has_triton.cache_clear()
    if interpret:
        _mend_interpreter()


def _mend_interpreter() -> None:
    """It has no libdevice, rounds and multiplies bf16 wrongly, and knows only the host's tensors."""
    import triton.language as tl
    from torch._inductor.runtime import triton_helpers, triton_heuristics
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    for name in ("rsqrt", "sqrt", "exp", "exp2", "log", "log2", "cos", "sin", "erf"):
        setattr(libdevice, name, lambda x, name=name: getattr(tl, name)(x))
    libdevice.tanh = lambda x: 2 / (1 + tl.exp(-2 * x)) - 1
    vars(triton_helpers)["max2"] = lambda x, dim: tl.max(x, dim)  # Its own would take each element in turn.
    convert, run = interpreter._convert_float, interpreter.GridExecutor.__call__

    def rounded(bits: Any, source: Any, target: Any, mode: Any) -> Any:
        if (source, target) == (tl.bfloat16, tl.float32):
            return bits.astype("uint32") << 16
        if (source, target) == (tl.float32, tl.bfloat16):
            bits = bits.view("uint32")
            return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype("uint16")
        return convert(bits, source, target, mode)

    def widened(matrix: Any) -> Any:
        if matrix.dtype.scalar != tl.bfloat16:
            return matrix
        return interpreter.TensorHandle((matrix.data.astype("uint32") << 16).view("float32"), tl.float32)

    dot = interpreter.InterpreterBuilder.create_dot
    interpreter.InterpreterBuilder.create_dot = lambda own, a, b, *rest: dot(
        own, widened(a), widened(b), *rest
    )

    def to_host(argument: Any) -> Any:
        if not isinstance(argument, torch.Tensor):
            return argument
        if not argument.is_cuda:
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        block_of(argument).accesses.use("a Triton kernel", writes=False)
        return on_host(argument)

    def launch(executor: Any, *args: Any, **kwargs: Any) -> Any:
        assert not state.capture, "a graph of Triton's kernels is not emulated"
        streams.current_stream().advance()
        count_launch("triton")
        return run(executor, *map(to_host, args), **kwargs)

    def widest_first(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        """The first configuration is interpreted, one block at a time."""
        tuner.configs.sort(key=lambda config: -config.kwargs.get("XBLOCK", 1))
        return tuned(tuner, *args, **kwargs)

    tuned: Any = triton_heuristics.CachingAutotuner.run
    triton_heuristics.CachingAutotuner.run = widest_first  # type: ignore[method-assign,assignment]
    interpreter._convert_float, interpreter.GridExecutor.__call__ = rounded, launch


def cubins(cache: Path) -> list[Cubin]:
    """Compile the kernels in one of Inductor's caches for this card, in each configuration it would try."""
    install(interpret=False)
    from torch._inductor import config
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    config.use_static_cuda_launcher = config.use_static_triton_launcher = False
    found = []
    for file in sorted(cache.rglob("*.py")):
        if "@triton.jit" in (text := file.read_text()) and "async_compile" not in text:
            for name, kernel in vars(PyCodeCache.load_by_key_path(file.stem, str(file))).items():
                if isinstance(kernel, CachingAutotuner):
                    kernel.precompile(warm_cache_only=True)  # type: ignore[no-untyped-call]
                    found += [measure(name, result.kernel) for result in kernel.compile_results]
    return found


def measure(name: str, kernel: Any) -> Cubin:
    """Ask the assembler about a compiled Triton kernel. A cubin's stack would also count cos's table."""
    ptx, tool = kernel.asm["ptx"], sys.modules["triton"].knobs.nvidia.ptxas.path
    (target,) = re.findall(r"^\.target (\w+)", ptx, re.M)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        words = [tool, "-v", f"--gpu-name={target}", "kernel.ptx"]
        text = subprocess.check_output(words, cwd=folder, stderr=subprocess.STDOUT, text=True)
    found = (re.findall(rf"(\d+) {what}", text) for what in ("registers", "bytes spill stores"))
    return Cubin(name, *(max(map(int, numbers)) for numbers in found))
