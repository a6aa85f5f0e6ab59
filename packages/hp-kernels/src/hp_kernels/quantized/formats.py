"""How a quantized weight is laid out in memory, and what it decodes to.

A weight's parts, such as codes and scales, are packed into one flat tensor of bytes. So it is one ordinary
frozen parameter, which FSDP can shard anywhere and no cast to the compute type touches.
"""

import functools
import importlib
import importlib.util
import logging
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hp_mesh import to_device

Layout = dict[str, tuple[int, torch.dtype]]
FORMATS: dict[str, "WeightFormat"] = {}  # by `key`, since an operator takes no objects

_CHUNK = 1 << 20  # So many elements are worked on at once on a CPU, which bounds the copies in fp32.
_ACCELERATOR_CHUNK = 1 << 24
_NESTED_BLOCK = 256
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@functools.cache
def bitsandbytes() -> Any:
    """Return `bitsandbytes.functional`.

    Where it finds the `kernels` package, its import downloads an inference kernel from the Hub, or warns.
    Training has no use for that kernel, so the package is hidden meanwhile.
    """
    if importlib.util.find_spec("bitsandbytes") is None:
        raise ModuleNotFoundError(
            "4-bit weights and 8-bit moments need bitsandbytes.\nInstall it with: pip install bitsandbytes",
            name="bitsandbytes",
        )
    modules: dict[str, Any] = sys.modules
    logger, kernels = logging.getLogger("bitsandbytes.backends.cpu.ops"), modules.get("kernels")
    modules["kernels"], disabled, logger.disabled = None, logger.disabled, True
    try:
        return importlib.import_module("bitsandbytes.functional")
    finally:
        logger.disabled = disabled
        del modules["kernels"]
        modules.update({"kernels": kernels} if kernels else {})


@dataclass(frozen=True)
class WeightFormat(ABC):
    """The storage of one weight. `shape` is that of the decoded weight."""

    shape: tuple[int, ...]
    key: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", repr(self))
        FORMATS[self.key] = self

    @abstractmethod
    def layout(self) -> Layout:
        """Return each part's number of elements and type. Wider types come first, which aligns them."""

    @abstractmethod
    def decode_parts(self, parts: Mapping[str, Tensor], dtype: torch.dtype, out: Tensor | None) -> Tensor:
        """Return the weight of these flat parts, in the flat memory `out` if that is given."""

    @property
    def nbytes(self) -> int:
        """The size of the packed weight."""
        return sum(count * dtype.itemsize for count, dtype in self.layout().values())

    def pack(self, parts: Mapping[str, Tensor]) -> Tensor:
        """Join the parts into one tensor of bytes. A part that ends inside a block is padded."""
        packed = torch.zeros(self.nbytes, dtype=torch.uint8)
        for name, part in self._unpack(packed).items():
            part[: parts[name].numel()] = parts[name].flatten()
        return packed

    def decode(self, packed: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
        """Return the weight that `packed` holds, on its device. `out` is flat memory for it."""
        return self.decode_parts(self._unpack(packed), dtype, out)

    def _unpack(self, packed: Tensor) -> dict[str, Tensor]:
        layout = self.layout()
        parts = packed.split([count * dtype.itemsize for count, dtype in layout.values()])
        return {
            name: part.view(dtype) for (name, (_, dtype)), part in zip(layout.items(), parts, strict=True)
        }


@dataclass(frozen=True)
class FourBit(WeightFormat):
    """The 4-bit blocks of bitsandbytes. The defaults are QLoRA's: NF4, with double quantization.

    As in bitsandbytes, values are rounded to the `dtype` that was quantized before any other cast.
    """

    dtype: torch.dtype
    kind: str = "nf4"
    block: int = 64
    nested_block: int = _NESTED_BLOCK  # the scales that share a scale of their own; 0 keeps them in fp32

    @property
    def _blocks(self) -> int:
        return math.ceil(math.prod(self.shape) / self.block)

    def layout(self) -> Layout:
        codes = {"codes": (self._blocks * self.block // 2, torch.uint8)}
        if not self.nested_block:
            return {"scales": (self._blocks, torch.float32)} | codes
        return {
            "nested_map": (256, torch.float32),
            "nested_scales": (math.ceil(self._blocks / self.nested_block), torch.float32),
            "offset": (1, torch.float32),
            **codes,
            "scales": (self._blocks, torch.uint8),
        }

    def encode(self, weight: Tensor) -> Tensor:
        """Return what `quantize_4bit` makes of the whole weight on the host, packed."""
        library, values = bitsandbytes(), weight.detach().cpu().flatten()
        chunks = [
            library.quantize_4bit(chunk.to(self.dtype), blocksize=self.block, quant_type=self.kind)
            for chunk in values.split(_CHUNK)
        ]
        codes, scales = torch.cat([c for c, _ in chunks]), torch.cat([state.absmax for _, state in chunks])
        if not self.nested_block:
            return self.pack({"codes": codes, "scales": scales})
        offset = _mean_on_one_thread(scales)
        scales, nested = library.quantize_blockwise(scales - offset, blocksize=self.nested_block)
        nested_parts = {"nested_map": nested.code, "nested_scales": nested.absmax, "offset": offset}
        return self.pack({"codes": codes, "scales": scales} | nested_parts)

    def scales(self, parts: Mapping[str, Tensor]) -> Tensor:
        """Return each block's scale in fp32."""
        if not self.nested_block:
            return parts["scales"]
        scales: Tensor = bitsandbytes().dequantize_blockwise(
            parts["scales"],
            absmax=parts["nested_scales"],
            code=parts["nested_map"],
            blocksize=self.nested_block,
        )
        return scales.add_(parts["offset"])

    def decode_parts(self, parts: Mapping[str, Tensor], dtype: torch.dtype, out: Tensor | None) -> Tensor:
        codes, scales = parts["codes"].view(self._blocks, -1), self.scales(parts)
        if out is None:
            blocks = self._decode_blocks(codes, scales, dtype)
            return blocks[: math.prod(self.shape)].view(self.shape).to(dtype)
        for rows in _row_chunks(codes):
            own = out[rows.start * self.block : rows.stop * self.block]
            own.copy_(self._decode_blocks(codes[rows], scales[rows], dtype)[: len(own)])
        return out.view(self.shape)

    def _decode_blocks(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        library = bitsandbytes()
        state = library.QuantState(
            scales,
            shape=torch.Size((len(codes), self.block)),
            blocksize=self.block,
            quant_type=self.kind,
            dtype=dtype if self.dtype == torch.float32 else self.dtype,
        )
        blocks: Tensor = library.dequantize_4bit(codes.view(-1, 1), state)
        return blocks.view(-1)


@dataclass(frozen=True)
class BlockFP8(WeightFormat):
    """FP8 (e4m3) values, with a scale for every `block` columns of each row, so that rows can be stacked."""

    block: int

    def layout(self) -> Layout:
        scales = math.prod(self.shape[:-1]) * math.ceil(self.shape[-1] / self.block)
        return {"scales": (scales, torch.float32), "codes": (math.prod(self.shape), torch.uint8)}

    def decode_parts(self, parts: Mapping[str, Tensor], dtype: torch.dtype, out: Tensor | None) -> Tensor:
        codes = parts["codes"].view(-1, columns := self.shape[-1])
        scales = parts["scales"].view(len(codes), -1, 1)
        out = codes.new_empty(codes.shape, dtype=dtype) if out is None else out.view(codes.shape)
        # A table needs no FP8 type on the device.
        values = torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn).float()
        values = to_device(values, codes.device)
        for rows in _row_chunks(codes):
            padded = F.pad(codes[rows], (0, -columns % self.block)).int()
            blocks = values[padded].view(len(padded), -1, self.block)
            out[rows] = blocks.mul_(scales[rows]).flatten(1)[:, :columns]
        return out.view(self.shape)


@dataclass(frozen=True)
class MXFP4(WeightFormat):
    """gpt-oss's experts [experts, in, out]: FP4 (e2m1), with a power of two for every 32 inputs."""

    def layout(self) -> Layout:
        count = math.prod(self.shape)
        return {"codes": (count // 2, torch.uint8), "scales": (count // 32, torch.uint8)}

    def decode_parts(self, parts: Mapping[str, Tensor], dtype: torch.dtype, out: Tensor | None) -> Tensor:
        codes, exponents = parts["codes"].view(-1, 16), parts["scales"].view(-1, 1)
        values = torch.tensor([*_E2M1, *(-value for value in _E2M1)])
        # A byte's low half comes first.
        pairs = to_device(torch.cartesian_prod(values, values).flip(1), codes.device)
        out = codes.new_empty(len(codes), 32, dtype=dtype) if out is None else out.view(-1, 32)
        for rows in _row_chunks(codes):
            scales = (exponents[rows].float() - 127).exp2()
            out[rows] = F.embedding(codes[rows].int(), pairs).flatten(1).mul_(scales)
        *experts, inputs, outputs = self.shape
        return out.view(*experts, outputs, inputs).mT


def _row_chunks(matrix: Tensor) -> list[slice]:
    step = max((_CHUNK if matrix.is_cpu else _ACCELERATOR_CHUNK) // matrix.shape[1], 1)
    return [slice(start, start + step) for start in range(0, len(matrix), step)]


def _mean_on_one_thread(values: Tensor) -> Tensor:
    """The order of a parallel sum depends on the threads, and with it every decoded weight would."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return values.mean()
    finally:
        torch.set_num_threads(threads)
