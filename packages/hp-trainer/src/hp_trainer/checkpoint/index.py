"""A checkpoint's index, which says where each shard lies. Many ranks each write their own."""

import pathlib
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata

from hp_parallel.checkpoint import TensorShards, elements_found
from hp_trainer._compat import LAYOUT_IN_PICKLES, checkpoint_index_types
from hp_trainer.checkpoint import packed_moments

JOINT, FIRST_OWN = ".metadata", "__0.metadata"
# A joint index has an entry for each tensor of each rank, which rank 0 gathers and every rank reads.
MOST_RANKS_IN_ONE = 16

_INDEX_TYPES: tuple[type, ...] = (
    *(metadata.Metadata, metadata.MetadataIndex, metadata.StorageMeta, metadata.TensorStorageMetadata),
    *(metadata.ChunkStorageMetadata, metadata.TensorProperties, torch.Size, *checkpoint_index_types()),
)


class SafeReader(dcp.FileSystemReader):
    """It reads a checkpoint that may be somebody else's.

    Of the ranks' own indexes, it reads only as many as hold the shards that are `wanted` on `rank` of
    `ranks`. In the layout that saved them, that is mostly one.
    """

    def __init__(
        self, path: Path, wanted: Mapping[str, TensorShards] | None = None, rank: int = 0, ranks: int = 1
    ) -> None:
        super().__init__(path)
        if (path / JOINT).exists() or not (path / FIRST_OWN).exists():
            self._metadata = _read(path / JOINT)
            return
        self._metadata = dcp.Metadata({}, storage_data={})
        missing = {key: sum(s.values.numel() for s in own.shards) for key, own in (wanted or {}).items()}
        for index in map(_read, _likeliest_first(path, rank, ranks)):
            for key, stored in index.state_dict_metadata.items():
                if missing.get(key) and wanted and (found := elements_found(stored, wanted[key])):
                    missing[key] -= found
                    self._add(key, index)
                elif wanted is None or (key.startswith(packed_moments.PREFIX) and key not in wanted):
                    self._add(key, index)
            if wanted is not None and not any(missing.values()):
                break

    def read_metadata(self, *_: object, **__: object) -> dcp.Metadata:
        return self._metadata

    def _add(self, key: str, index: dcp.Metadata) -> None:
        stored: Any = index.state_dict_metadata[key]
        joint: Any = self._metadata.state_dict_metadata.setdefault(key, replace(stored, chunks=[]))
        joint.chunks += stored.chunks
        for place in (metadata.MetadataIndex(key, chunk.offsets) for chunk in stored.chunks):
            self._metadata.storage_data[place] = index.storage_data[place]


def _likeliest_first(path: Path, rank: int, ranks: int) -> Iterator[Path]:
    """Yield the indexes: the rank's own, that of a replica's likely owner, and then its neighbours'."""
    writers = sorted(int(file.stem[2:]) for file in path.glob("__*.metadata") if file.stem[2:].isdecimal())
    likely = (rank, writers[rank % len(writers)])
    middle = rank * (writers[-1] + 1) / ranks
    for writer in sorted(writers, key=lambda one: (one != rank, one not in likely, abs(one - middle))):
        yield path / f"__{writer}.metadata"


def _read(file: Path) -> dcp.Metadata:
    with file.open("rb") as stream:
        index: dcp.Metadata = _IndexUnpickler(stream).load()
    # torch would import an extension by its name.
    for stored in index.storage_data.values():
        if stored.transform_descriptors or Path(stored.relative_path).name != stored.relative_path:
            raise ValueError("its index points outside it")
    return index


class _IndexUnpickler(pickle.Unpickler):
    """It admits only the classes of an index. torch stores that as a pickle, which could run anything."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == LAYOUT_IN_PICKLES:
            return super().find_class(module, name)
        if module.partition(".")[0] == "pathlib":
            return pathlib.PurePosixPath
        for known in _INDEX_TYPES:
            if (module, name) == (known.__module__, known.__name__):
                return known
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        raise pickle.UnpicklingError(f"its index asks for {module}.{name}, which no checkpoint needs")
