"""A model's weights under llama.cpp's names and in its types, read and written one at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hp_models.gguf.architectures import Architecture, head_width, refusal, rope_of
from hp_models.io.loader import PretrainedLoader

_TYPES = {
    torch.bfloat16: (Type.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    torch.float16: (Type.F16, gguf.LlamaFileType.MOSTLY_F16),
    torch.float32: (Type.F32, gguf.LlamaFileType.ALL_F32),
}
_FUSED_EXPERTS, _Q8_BLOCK = ".experts.gate_up_proj", 32


@dataclass(frozen=True)
class Entry:
    """One tensor of the file."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[], Tensor]


def write_tensors(
    writer: Any, model: PreTrainedModel, loader: PretrainedLoader, architecture: Architecture, *, q8_0: bool
) -> None:
    """Finish the file. Matrices keep the embedding's type or take 8 bits, and all else is in fp32."""
    entries = list(_entries(model, loader, architecture))
    usual, file_type = _TYPES.get(entries[0].read().dtype, _TYPES[torch.float32])

    def type_of(entry: Entry) -> Type:
        if len(entry.shape) == 1 or "ffn_gate_inp" in entry.name:  # Rounding would change a router's choices.
            return Type.F32
        return Type.Q8_0 if q8_0 and entry.shape[-1] % _Q8_BLOCK == 0 else usual

    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0 if q8_0 else file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for entry in entries:
        in_bytes = gguf.quant_shape_to_byte_shape(entry.shape, type_of(entry))
        writer.add_tensor_info(
            entry.name, in_bytes, np.dtype(np.uint8), int(np.prod(in_bytes)), type_of(entry)
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for entry in tqdm(entries, desc="writing", unit=" tensors", delay=2, leave=False, disable=None):
        writer.write_tensor_data(gguf.quantize(entry.read().float().contiguous().numpy(), type_of(entry)))


def _entries(model: PreTrainedModel, loader: PretrainedLoader, architecture: Architecture) -> Iterator[Entry]:
    settings = model.config.to_dict()
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name)
    names, width = gguf.get_tensor_name_map(kind, settings["num_hidden_layers"]), head_width(settings)

    def renamed(name: str) -> str:
        name = name if name.endswith((".weight", ".bias")) else f"{name}.weight"
        if not (found := names.get_name(name, try_suffixes=(".weight", ".bias"))):
            raise refusal(f"a model with the tensor {name}")
        return str(found)

    def read(name: str, half: int | None = None) -> Tensor:
        value = loader.value(name) if half is None else loader.value(name).chunk(2, 1)[half]
        if architecture.pairs_neighbours and (".q_proj." in name or ".k_proj." in name):
            return torch.unflatten(value, 0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)
        return value.float() + architecture.norm_offset if name.endswith("norm.weight") else value

    for name, parameter in model.named_parameters():
        if name.endswith(_FUSED_EXPERTS):
            experts, rows, columns = parameter.shape
            for half, part in enumerate(("gate", "up")):
                own = renamed(name.replace("gate_up", part))
                yield Entry(own, (experts, rows // 2, columns), partial(read, name, half))
        else:
            yield Entry(renamed(name), tuple(parameter.shape), partial(read, name))
    if (rope := rope_of(settings))["rope_type"] == "llama3":
        # llama.cpp divides the plain frequencies by these.
        plain = rope["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        yield Entry(
            "rope_freqs.weight", (width // 2,), lambda: plain / ROPE_INIT_FUNCTIONS["llama3"](model.config)[0]
        )
