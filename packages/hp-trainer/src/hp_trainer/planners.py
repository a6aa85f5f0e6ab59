"""Distributed checkpoint's planners for tensors that ranks hold as any boxes.

A DTensor cannot describe a fused projection's two halves, or a pipeline stage that lacks the tensor.
The files are the usual ones, which torch's own tools read.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch.distributed.checkpoint import (
    ChunkStorageMetadata,
    DefaultLoadPlanner,
    DefaultSavePlanner,
    LoadPlan,
    SavePlan,
    TensorStorageMetadata,
    WriteItem,
)
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from hp_parallel import Piece


class Held(NamedTuple):
    shape: torch.Size  # of the whole
    pieces: list[Piece]


class Writer(DefaultSavePlanner):
    def __init__(self, held: Mapping[str, Held]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._held = held

    def create_local_plan(self) -> SavePlan:
        items = [
            WriteItem(
                MetadataIndex(key, piece.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(_chunk(piece), TensorProperties(piece.values.dtype), shape),
            )
            for key, (shape, pieces) in self._held.items()
            for piece in pieces
        ]
        self.plan = SavePlan(items)
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        return _values(self._held, write_item.index).contiguous()


class Reader(DefaultLoadPlanner):
    def __init__(self, held: Mapping[str, Held]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._held = held

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        items = []
        for key, (shape, pieces) in self._held.items():
            stored = self.metadata.state_dict_metadata.get(key)
            if not isinstance(stored, TensorStorageMetadata) or stored.size != shape:
                raise ValueError(f"it has no {key} of the shape {tuple(shape)}")
            items += create_read_items_for_chunk_list(key, stored, [_chunk(piece) for piece in pieces])
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return _values(self._held, index)


def _chunk(piece: Piece) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(piece.offsets), piece.values.shape)


def _values(held: Mapping[str, Held], index: MetadataIndex) -> torch.Tensor:
    return next(piece.values for piece in held[index.fqn].pieces if piece.offsets == index.offset)
