"""Distributed checkpoint's planners for tensors that ranks hold in arbitrary rectangular shards.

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

from hp_parallel.data_parallel.parameters import LocalShard


class TensorShards(NamedTuple):
    """A whole tensor's shape, and the parts of it that this rank holds."""

    shape: torch.Size
    shards: list[LocalShard]


class SavePlanner(DefaultSavePlanner):
    """It writes the given shards, whatever the state dict holds."""

    def __init__(self, tensors: Mapping[str, TensorShards]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._tensors = tensors

    def create_local_plan(self) -> SavePlan:
        items = [
            WriteItem(
                MetadataIndex(key, shard.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(_chunk(shard), TensorProperties(shard.values.dtype), shape),
            )
            for key, (shape, shards) in self._tensors.items()
            for shard in shards
        ]
        self.plan = SavePlan(items)
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        return _values(self._tensors, write_item.index).contiguous()


class LoadPlanner(DefaultLoadPlanner):
    """It fills the given shards, however the tensors were sharded when they were saved."""

    def __init__(self, tensors: Mapping[str, TensorShards]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._tensors = tensors

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        items = []
        for key, (shape, shards) in self._tensors.items():
            stored = self.metadata.state_dict_metadata[key]
            assert isinstance(stored, TensorStorageMetadata) and stored.size == shape
            items += create_read_items_for_chunk_list(key, stored, [_chunk(shard) for shard in shards])
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return _values(self._tensors, index)


def elements_found(stored: object, own: TensorShards) -> int:
    """Return how many elements of these shards an index's entry holds. One of another shape holds none."""
    if not isinstance(stored, TensorStorageMetadata) or stored.size != own.shape:
        return 0
    items = create_read_items_for_chunk_list("", stored, [_chunk(shard) for shard in own.shards])
    return sum(item.lengths.numel() for item in items)


def _chunk(shard: LocalShard) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(shard.offsets), shard.values.shape)


def _values(tensors: Mapping[str, TensorShards], index: MetadataIndex) -> torch.Tensor:
    return next(shard.values for shard in tensors[index.fqn].shards if shard.offsets == index.offset)
