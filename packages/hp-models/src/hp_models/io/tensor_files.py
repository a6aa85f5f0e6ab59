"""Reads and writes weight files without holding the whole model in memory."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from hp_models.errors import ModelError, model_fault

_SHARD_BYTES = 4 << 30


class TensorFiles:
    """Reads safetensors or pickled files. `meta_tensors` has each key's shape and dtype, on `meta`."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.meta_tensors: dict[str, torch.Tensor] = {}
        self.metadata: dict[str, str] = {}  # from the headers of safetensors
        self._file_of: dict[str, Path] = {}
        self._pickled: dict[str, torch.Tensor] = {}
        for file in files:
            try:
                if file.suffix == ".safetensors":
                    with safe_open(file, "pt") as tensors:
                        self.metadata |= tensors.metadata() or {}
                        # This maps the tensors, and does not read them.
                        found = {key: tensors.get_tensor(key).to("meta") for key in tensors.keys()}  # noqa: SIM118
                else:
                    # The format from before torch 1.6 cannot be memory-mapped.
                    mapped = torch.load(file, map_location="cpu", weights_only=True, mmap=is_zipfile(file))
                    self._pickled |= mapped
                    found = {key: tensor.to("meta") for key, tensor in mapped.items()}
            except Exception as error:  # safetensors and pickle raise their own.
                raise ModelError(
                    f"{file} cannot be read ({model_fault(error)}).\nCopy the model again."
                ) from None
            self.meta_tensors |= found
            self._file_of |= dict.fromkeys(found, file)

    def read(self, key: str) -> torch.Tensor:
        """Return one tensor."""
        if key in self._pickled:
            return self._pickled[key]
        # The file is opened anew, so that the pages of earlier tensors do not stay mapped.
        with safe_open(self._file_of[key], "pt") as tensors:
            tensor: torch.Tensor = tensors.get_tensor(key)
            return tensor


def write_safetensors(
    tensors: Iterable[tuple[str, torch.Tensor]],
    folder: Path,
    shard_bytes: int = _SHARD_BYTES,
    stem: str = "model",
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write the tensors under transformers' file names, holding one shard in memory at a time."""
    shards: list[list[str]] = []
    held: dict[str, torch.Tensor] = {}
    held_bytes = total_bytes = 0

    def flush() -> None:
        try:
            save_file(held, folder / f"shard-{len(shards)}", metadata={"format": "pt", **(metadata or {})})
        except SafetensorError as error:  # This is how it reports a full disk.
            raise OSError(str(error)) from None
        shards.append(list(held))
        held.clear()

    for key, tensor in tensors:
        if held and held_bytes + tensor.nbytes > shard_bytes:
            flush()
            held_bytes = 0
        # The copy parts tensors that share memory, and one that fills a shard has no neighbour.
        alone = tensor.nbytes > shard_bytes
        held[key] = tensor.contiguous() if alone else tensor.clone(memory_format=torch.contiguous_format)
        held_bytes, total_bytes = held_bytes + tensor.nbytes, total_bytes + tensor.nbytes
    flush()
    count = len(shards)
    numbered = [f"{stem}-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    names = numbered if count > 1 else [f"{stem}.safetensors"]
    for number, name in enumerate(names):
        # safetensors writes for the owner alone, which a server under another user cannot read.
        (folder / f"shard-{number}").rename(folder / name).chmod(folder.stat().st_mode & 0o666)
    if count > 1:
        weight_map = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")
