"""A model's weights in NF4, kept in hp's cache so that a resume, an export or `chat` need not quantize."""

import os
import re
import shutil
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hp_base import cache_root, digest, private_cache
from hp_kernels import FourBit
from hp_models.io.source import ModelSource

_COMPUTED_BY = ("bitsandbytes", "hp-kernels", "hp-models", "transformers")
_FOLDER, _MODELS_KEPT, _CRC_BYTES = "nf4", 2, 4


class NF4Cache:
    """One file for each weight in `formats`. A file that is missing or damaged only costs the time again."""

    def __init__(self, source: ModelSource, formats: Mapping[str, FourBit]) -> None:
        files = [*source.weight_files, *source.adapter_files]
        files += source.continued.files if source.continued else ()
        # Unlike the time of modification, that of change cannot be set back.
        marks = [(str(f.resolve()), (s := f.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for f in files]
        self._key, self._formats = [marks, source.config.model_type], formats
        self._source_bytes = sum(mark[1] for mark in marks)

    def read(self, name: str) -> Tensor | None:
        try:
            data = np.fromfile(self._file(name), np.uint8)
            os.utime(self._folder)
        except OSError:
            return None
        packed, crc = data[:-_CRC_BYTES], data[-_CRC_BYTES:].tobytes()
        is_sound = len(packed) == self._formats[name].nbytes and crc == _crc(packed)
        return torch.from_numpy(packed) if is_sound else None

    def write(self, name: str, packed: Tensor) -> None:
        draft = self._file(name).with_suffix(f".{os.getpid()}")  # Several ranks may write at once.
        with suppress(OSError):
            try:
                if self._has_room:
                    with draft.open("wb") as file:
                        file.writelines((packed.numpy().data, _crc(packed.numpy())))
                    draft.replace(self._file(name))
            finally:
                draft.unlink(missing_ok=True)

    def _file(self, name: str) -> Path:
        return self._folder / digest([name, self._formats[name].key])

    @cached_property
    def _folder(self) -> Path:
        return cache_root() / _FOLDER / digest([*self._key, *map(version, _COMPUTED_BY)])

    @cached_property
    def _has_room(self) -> bool:
        """Drop the models that were used longest ago, and leave the disk enough for two exports."""
        named = re.compile(f"[0-9a-f]{{{len(self._folder.name)}}}")
        others = [
            f for f in private_cache(_FOLDER).iterdir() if named.fullmatch(f.name) and f != self._folder
        ]
        for folder in sorted(others, key=lambda folder: -folder.stat().st_mtime)[_MODELS_KEPT - 1 :]:
            shutil.rmtree(folder, ignore_errors=True)
        self._folder.mkdir(exist_ok=True)
        needed = sum(stored.nbytes for stored in self._formats.values()) + 2 * self._source_bytes
        return shutil.disk_usage(self._folder).free > needed


def _crc(data: np.ndarray) -> bytes:
    return zlib.crc32(data.data).to_bytes(_CRC_BYTES)
