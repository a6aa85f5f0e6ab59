"""Quantized checkpoints, read as if they held the decoded tensors under the usual keys."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hp_kernels import MXFP4, BlockFP8, FourBit, WeightFormat
from hp_models.errors import ModelError
from hp_models.io.tensor_files import TensorFiles

CONFIG_KEYS = ("quantization_config", "quantization")
_BNB_STATE = ".quant_state.bitsandbytes__"
_BNB_PARTS = {"scales": "absmax", "nested_scales": "nested_absmax", "nested_map": "nested_quant_map"}
_FP8_BLOCK = 128


@dataclass(frozen=True)
class Quantization:
    """A checkpoint's scheme, by its config. `kind` is nf4, fp4, mxfp4 or fp8."""

    kind: str
    settings: Mapping[str, Any]

    @classmethod
    def of(cls, name: str, config: Mapping[str, Any]) -> "Quantization | None":
        """Return the scheme that a config.json states, and refuse one that hp cannot decode."""
        holders = (config, config.get("text_config") or {})
        settings = next((one[key] for one in holders for key in CONFIG_KEYS if one.get(key)), None)
        if not settings:
            return None
        method = settings.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in settings else "?")
        if method == "bitsandbytes" and settings.get("load_in_4bit"):
            return cls(settings.get("bnb_4bit_quant_type", "fp4"), settings)
        if method in ("mxfp4", "fp8"):
            return cls(method, settings)
        raise ModelError(
            f"{name} is quantized ({method}{', 8 bits' if method == 'bitsandbytes' else ''}), and hp decodes "
            "only bitsandbytes' 4 bits, MXFP4 and block-scaled FP8.\nUse the model that it was made from, "
            "with model.quantization=nf4 and lora.rank=16 to train it in 4 bits."
        )

    def expected_format(self, name: str, weight: Tensor) -> WeightFormat | None:
        """Return a matrix's likely format. This is for estimates, before the files say what it is."""
        left = self.settings.get("modules_to_not_convert") or self.settings.get("llm_int8_skip_modules") or ()
        if any(fnmatchcase(f".{name}.", f"*.{module}.*") for module in left):
            return None
        shape = tuple(weight.shape)
        if self.kind == "mxfp4":
            return MXFP4(shape) if len(shape) == 3 else None
        return BlockFP8(shape, _FP8_BLOCK) if self.kind == "fp8" else FourBit(shape, weight.dtype, self.kind)


class _Stored(NamedTuple):
    format: WeightFormat
    keys: dict[str, str]  # the key of each part in the files
    offset: float = 0.0  # of bitsandbytes' nested scales
    block_rows: int = 1  # the rows that share FP8's scales in the files


class QuantizedFiles:
    """Decodes tensors, and reads like `TensorFiles`. `dtype` serves schemes that record none."""

    def __init__(self, files: TensorFiles, quantization: Quantization, name: str, dtype: torch.dtype) -> None:
        self._files, self._quantization, self._name = files, quantization, name
        find = {"mxfp4": self._mxfp4, "fp8": self._fp8}.get(quantization.kind, self._four_bit)
        self._stored = dict(filter(None, map(find, files.meta_tensors)))
        parts = {key for stored in self._stored.values() for key in stored.keys.values()}
        # hp computes with activations as they are, so FP8's scales for them have no use.
        self.meta_tensors = {
            key: tensor
            for key, tensor in files.meta_tensors.items()
            if key not in parts and not key.endswith("activation_scale")
        }
        for key, (stored, *_) in self._stored.items():
            own = stored.dtype if isinstance(stored, FourBit) else dtype
            self.meta_tensors[key] = torch.empty(stored.shape, dtype=own, device="meta")

    def read(self, key: str) -> Tensor:
        """Return one tensor, decoded without any rounding that its scheme does not have."""
        if key not in self._stored:
            return self._files.read(key)
        stored = self._stored[key].format
        dtype = torch.float32 if isinstance(stored, BlockFP8) else self.meta_tensors[key].dtype
        return stored.decode(stored.pack(self.parts(key)), dtype)

    def format(self, key: str) -> WeightFormat | None:
        """Return how a tensor is stored, or None if it is not quantized."""
        return self._stored[key].format if key in self._stored else None

    def parts(self, key: str) -> dict[str, Tensor]:
        """Return a quantized tensor's parts, as its format packs them."""
        stored, keys, offset, block_rows = self._stored[key]
        parts = {part: self._files.read(own) for part, own in keys.items()}
        parts["codes"], scales = parts["codes"].view(torch.uint8), parts["scales"]
        if isinstance(stored, BlockFP8):
            # One byte is a power of two's exponent.
            scales = (scales.view(torch.uint8) - 127.0).exp2() if scales.itemsize == 1 else scales.float()
            scales = scales.reshape(*stored.shape[:-2], math.ceil(stored.shape[-2] / block_rows), -1)
            parts["scales"] = scales.repeat_interleave(block_rows, -2)[..., : stored.shape[-2], :]
        return parts | {"offset": torch.tensor(offset)}

    def row_format(self, key: str) -> WeightFormat | None:
        """Return a format that stores each of a matrix's rows by itself, so that matrices can be stacked."""
        stored = self.format(key)
        if isinstance(stored, FourBit) and stored.shape[-1] % stored.block == 0:
            return replace(stored, nested_block=0)
        return stored if isinstance(stored, BlockFP8) else None

    def row_part(self, part: str, key: str) -> Tensor:
        """Return the `codes` or the `scales` of that format, with a row for each of the matrix's."""
        stored, parts = self._stored[key].format, self.parts(key)
        rows = stored.scales(parts) if isinstance(stored, FourBit) and part == "scales" else parts[part]
        return rows.reshape(*stored.shape[:-1], -1)

    def _four_bit(self, state_key: str) -> tuple[str, _Stored] | None:
        key, found, _ = state_key.partition(_BNB_STATE)
        if not found:
            return None
        state, held = json.loads(self._files.read(state_key).numpy().tobytes()), self._files.meta_tensors
        shape, dtype = tuple(state["shape"]), getattr(torch, state["dtype"])
        stored = FourBit(
            shape, dtype, state["quant_type"], state["blocksize"], state.get("nested_blocksize", 0)
        )
        keys = {part: f"{key}.{own}" for part, own in _BNB_PARTS.items() if part in stored.layout()}
        for part, own in keys.items():
            self._require(own in held and held[own].numel() == stored.layout()[part][0], own)
        self._require(key in held and held[key].nbytes == math.ceil(math.prod(stored.shape) / 2), key)
        keys |= {"codes": key, "state": state_key, "map": f"{key}.quant_map"}
        self._require(keys["map"] in held, keys["map"])
        return key, _Stored(stored, keys, state.get("nested_offset", 0.0))

    def _mxfp4(self, blocks: str) -> tuple[str, _Stored] | None:
        if (key := blocks.removesuffix("_blocks")) == blocks:
            return None
        held, scales = self._files.meta_tensors, f"{key}_scales"
        self._require(scales in held and held[blocks].shape == (*held[scales].shape, 16), scales)
        *experts, outputs, groups = held[scales].shape
        return key, _Stored(MXFP4((*experts, 32 * groups, outputs)), {"codes": blocks, "scales": scales})

    def _fp8(self, scales: str) -> tuple[str, _Stored] | None:
        if (key := scales.removesuffix("_scale_inv")) == scales:
            return None
        held = self._files.meta_tensors
        self._require(key in held and held[key].dtype == torch.float8_e4m3fn and held[key].ndim > 1, key)
        *stack, rows, columns = shape = tuple(held[key].shape)
        stated = self._quantization.settings.get("weight_block_size", (_FP8_BLOCK, _FP8_BLOCK))
        one_for_each = held[scales].numel() == math.prod(stack)
        block_rows, block = (rows, columns) if one_for_each or not stated else stated
        grid = (*stack, math.ceil(rows / block_rows), math.ceil(columns / block))
        self._require(one_for_each or held[scales].shape == grid, scales)
        return key, _Stored(BlockFP8(shape, block), {"codes": key, "scales": scales}, block_rows=block_rows)

    def _require(self, sound: bool, key: str) -> None:
        if not sound:
            raise ModelError(
                f"{self._name} is quantized ({self._quantization.kind}), and {key} is missing or not what "
                "that scheme stores.\nCopy the model again, or use the model that it was made from."
            )
