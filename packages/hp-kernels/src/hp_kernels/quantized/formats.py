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

from hp_mesh import to_device, traits_of

Layout = dict[str, tuple[int, torch.dtype]]
FORMATS: dict[str, "WeightFormat"] = {}  # by `key`, since an operator takes no objects

_CHUNK = 1 << 20  # So many elements are worked on at once on a CPU, which bounds the copies in fp32.
_ACCELERATOR_CHUNK = 1 << 24
_CHUNK_TO_ENCODE = 1 << 22  # Its copies take 12 bytes an element, beside a model that may fill the device.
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
        """Return each part's number of elements and type. The order must leave each part aligned."""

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
        for name, part in self.parts(packed).items():
            part[: parts[name].numel()] = parts[name].flatten()
        return packed

    def decode(self, packed: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
        """Return the weight that `packed` holds, on its device. `out` is flat memory for it."""
        return self.decode_parts(self.parts(packed), dtype, out)

    def parts(self, packed: Tensor) -> dict[str, Tensor]:
        """Return views of the parts that `pack` has joined."""
        layout = self.layout()
        parts = packed.split([count * dtype.itemsize for count, dtype in layout.values()])
        return {
            name: part.view(dtype) for (name, (_, dtype)), part in zip(layout.items(), parts, strict=True)
        }


@dataclass(frozen=True)
class FourBit(WeightFormat):
    """The 4-bit blocks of bitsandbytes. The defaults are QLoRA's: NF4, with double quantization.

    As in bitsandbytes, values are rounded to the `dtype` that was quantized before any other cast. Only an
    accelerator decodes straight to the other 16-bit type, which saves a pass over the weight.
    """

    dtype: torch.dtype
    kind: str = "nf4"
    block: int = 64
    nested_block: int = _NESTED_BLOCK  # the scales that share a scale of their own; 0 keeps them in fp32

    @property
    def _blocks(self) -> int:
        return math.ceil(math.prod(self.shape) / self.block)

    def layout(self) -> Layout:
        codes = {"codes": (self._blocks * self.block // 2, torch.uint8)}  # first, for a GPU's wide loads
        if not self.nested_block:
            return codes | {"scales": (self._blocks, torch.float32)}
        return {
            **codes,
            "nested_map": (256, torch.float32),
            "nested_scales": (math.ceil(self._blocks / self.nested_block), torch.float32),
            "offset": (1, torch.float32),
            "scales": (self._blocks, torch.uint8),
        }

    def encode(self, weight: Tensor, device: torch.device | None = None) -> Tensor:
        """Return what `quantize_4bit` makes of the whole weight on a CPU, packed, on the host.

        Most of the work is done on `device`, by operators that round alike on all, as bitsandbytes' do not.
        """
        library, values = bitsandbytes(), weight.detach().flatten()
        device = device if device and traits_of(device).ieee_arithmetic else torch.device("cpu")
        whole = len(values) - len(values) % self.block
        size = _CHUNK if traits_of(device).is_host else _CHUNK_TO_ENCODE
        chunks = [
            _encode_blocks(chunk.to(self.dtype).to(device).view(-1, self.block), self.kind)
            for chunk in values[:whole].split(size)
        ]
        if whole < len(values):
            rest = values[whole:].to("cpu", self.dtype)
            codes, state = library.quantize_4bit(rest, blocksize=self.block, quant_type=self.kind)
            chunks.append((codes.flatten(), state.absmax))
        codes, scales = map(torch.cat, zip(*chunks, strict=True))
        if not self.nested_block:
            return self.pack({"codes": codes, "scales": scales})
        offset = _mean_on_one_thread(scales)
        scales, nested = library.quantize_blockwise(scales - offset, blocksize=self.nested_block)
        nested_parts = {"nested_map": nested.code, "nested_scales": nested.absmax, "offset": offset}
        return self.pack({"codes": codes, "scales": scales} | nested_parts)

    def multiply(self, x: Tensor, packed: Tensor) -> Tensor:
        """Return `x @ weight.T` by the kernel of bitsandbytes that decodes as it reads, for few rows."""
        parts, _ = self.parts(packed), bitsandbytes()
        nested = [parts[name] for name in ("scales", "nested_map", "offset")] if self.nested_block else []
        scales = parts["nested_scales" if nested else "scales"]
        product: Tensor = torch.ops.bitsandbytes.gemm_4bit(
            x, parts["codes"].view(-1, 1), self.shape, scales, self.block, self.kind, None, *nested
        )
        return product

    @property
    def multiplies(self) -> bool:
        """Whether `multiply` takes this format."""
        is_matrix = len(self.shape) == 2 and self.shape[1] % self.block == 0
        return is_matrix and self.nested_block in (0, _NESTED_BLOCK)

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
        is_direct = self.dtype == torch.float32 or (dtype.itemsize == 2 and not codes.is_cpu)
        state = library.QuantState(
            scales,
            shape=torch.Size((len(codes), self.block)),
            blocksize=self.block,
            quant_type=self.kind,
            dtype=dtype if is_direct else self.dtype,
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


def _encode_blocks(blocks: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """Return the codes, two to a byte, and each block's scale, on the host."""
    values, order = bitsandbytes().get_4bit_type(kind, device="cpu").sort(stable=True)
    edges, order = (to_device(one, blocks.device) for one in ((values[1:] + values[:-1]) / 2, order.byte()))
    scales = blocks.abs().amax(1).float()
    scaled = blocks * scales.clamp(min=1e-38).reciprocal()[:, None]
    ranks = torch.bucketize(scaled, edges, out_int32=True).view(-1, 2)
    codes = ranks.byte() if kind == "nf4" else order[ranks]
    return (codes[:, 0] * 16 + codes[:, 1]).cpu(), scales.cpu()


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
