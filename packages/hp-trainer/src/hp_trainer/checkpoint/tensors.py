"""A checkpoint's tensors, through torch's distributed checkpoint. Any layout loads what another saved."""

import json
import pathlib
import pickle
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata

from hp_base import InputError, TrainingError, first_line, ran_out_of_memory, write_atomically
from hp_mesh import HostGroup, MeshContext
from hp_parallel import LocalShard, Weights
from hp_parallel.checkpoint import LoadPlanner, SavePlanner, TensorShards
from hp_trainer._compat import LAYOUT_IN_PICKLES, checkpoint_index_types
from hp_trainer.checkpoint import checksums, packed_moments
from hp_trainer.checkpoint.state import Checkpoint
from hp_trainer.optim.optimizer import Optimizer

_INDEX_TYPES: tuple[type, ...] = (
    *(metadata.Metadata, metadata.MetadataIndex, metadata.StorageMeta, metadata.TensorStorageMetadata),
    *(metadata.ChunkStorageMetadata, metadata.TensorProperties, torch.Size, *checkpoint_index_types()),
)


def save(
    checkpoint: Checkpoint,
    shards: Mapping[str, TensorShards],
    ranks: HostGroup,
    draft: Path,
    publish: Callable[[], None],
    discard: Callable[[], None],
) -> None:
    """Write, sync and checksum a draft on every rank. Rank 0 then calls `publish`, or else `discard`."""

    def finish(sums: list[dict[str, list[int]]]) -> None:
        checkpoint.write_state(draft)
        sums.append(checksums.of([draft / "state.json", draft / ".metadata"]))
        write_atomically(draft / checksums.FILE, json.dumps(dict(ChainMap(*sums))))
        publish()

    fix = "The earlier checkpoints are whole. Make room, and run the same command again"
    with _explained(TrainingError, f"{checkpoint.path} cannot be written", fix):
        try:
            writer, planner = _writer(draft, shards), SavePlanner(shards)
            dcp.save(
                {}, storage_writer=writer, planner=planner, process_group=ranks.group, no_dist=not ranks.group
            )
            sums = ranks.on_each_rank(lambda: checksums.of(draft.glob(f"__{ranks.rank}_*")))
            ranks.on_first_rank(lambda: finish(sums))
        except BaseException:
            if ranks.rank == 0:
                with suppress(OSError):
                    discard()
            raise


def _writer(draft: Path, shards: Mapping[str, TensorShards]) -> dcp.FileSystemWriter:
    """Return a writer that holds one tensor's copy on the host at a time, and never touches another GPU.

    torch keeps the copies until their file ends. Copying ahead would pin them, on the first GPU's stream.
    """
    on_host = all(shard.values.is_cpu for tensor in shards.values() for shard in tensor.shards)
    return dcp.FileSystemWriter(draft, single_file_per_rank=on_host, sync_files=True, per_thread_copy_ahead=0)


def load(checkpoint: Checkpoint, parameters: Weights, optimizer: Optimizer, mesh: MeshContext) -> None:
    """Fill the trainable parameters and their moments. A checkpoint that does not fit changes nothing."""
    reader = _open(checkpoint)
    stored = reader.read_metadata().state_dict_metadata
    packed = packed_moments.saved_shards(stored)
    for name, shape in parameters.shapes.items():
        moments = optimizer.moment_names(name)
        lacking = [
            key
            for key in keys_of(name, moments)
            if not isinstance(entry := stored.get(key), dcp.TensorStorageMetadata) or entry.size != shape
        ]
        if not (moments or packed_moments.covers(packed.get(name, ()), shape)):
            lacking.append(packed_moments.PREFIX + name)
        if lacking:
            raise InputError(
                f"{checkpoint.path} does not fit this model: it has no {lacking[0]} of shape "
                f"{tuple(shape)}.\nUse the model, the LoRA keys and the optimizer that it was saved with."
            )
    with _reading(checkpoint):
        shards = _shards(parameters, optimizer, parameters.trainable)
        planner = LoadPlanner({key: own for key, own in shards.items() if key in stored})
        dcp.load({}, storage_reader=reader, planner=planner, no_dist=mesh.size == 1)
        for name, own in optimizer.packed.items():
            for shard, moments_8bit in zip(parameters.pieces(name), own, strict=True):
                if packed_moments.key_of(name, shard) not in stored:
                    packed_moments.requantize(
                        moments_8bit, shard.offsets, packed[name], partial(_read, reader)
                    )


def weight_reader(checkpoint: Checkpoint) -> Callable[[str], torch.Tensor]:
    """Return a function that reads one trained parameter, whole and in fp32, on one process."""
    reader = _open(checkpoint)

    def read(name: str) -> torch.Tensor:
        with _reading(checkpoint):
            return _read(reader, f"model.{name}").float()

    return read


def _read(reader: dcp.FileSystemReader, key: str) -> torch.Tensor:
    stored = reader.read_metadata().state_dict_metadata[key]
    assert isinstance(stored, dcp.TensorStorageMetadata)
    tensor = torch.empty(stored.size, dtype=stored.properties.dtype)
    dcp.load({key: tensor}, storage_reader=reader, no_dist=True)
    return tensor


def keys_of(name: str, moments: Iterable[str]) -> list[str]:
    """Return the checkpoint's keys for a parameter and its moments."""
    return [f"model.{name}", *(f"optimizer.{moment}.{name}" for moment in moments)]


def owned_shards(parameters: Weights, optimizer: Optimizer) -> dict[str, TensorShards]:
    """Return what this rank saves. Each element is written by its one owner."""
    return _shards(parameters, optimizer, filter(parameters.owns, parameters.trainable))


def _shards(parameters: Weights, optimizer: Optimizer, names: Iterable[str]) -> dict[str, TensorShards]:
    found = {}
    for name in names:
        keys, moments = keys_of(name, optimizer.moment_names(name)), optimizer.moments[name]
        if name in optimizer.packed:
            for shard, packed in zip(parameters.pieces(name), moments, strict=True):
                found[packed_moments.key_of(name, shard)] = TensorShards(
                    packed.shape, [LocalShard((0,), packed)]
                )
            moments = []
        for key, tensor in zip(keys, (None, *moments), strict=True):
            found[key] = TensorShards(parameters.shapes[name], parameters.pieces(name, tensor))
    return found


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


class _SafeReader(dcp.FileSystemReader):
    """It reads a checkpoint that may be somebody else's."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with (path / ".metadata").open("rb") as file:
            self._metadata: dcp.Metadata = _IndexUnpickler(file).load()
        # torch would import an extension by its name.
        for stored in self._metadata.storage_data.values():
            if stored.transform_descriptors or Path(stored.relative_path).name != stored.relative_path:
                raise ValueError("its index points outside it")

    def read_metadata(self, *_: object, **__: object) -> dcp.Metadata:
        return self._metadata


def _open(checkpoint: Checkpoint) -> _SafeReader:
    with _explained(InputError, f"{checkpoint.path} is damaged", "Move it away to go on from the one before"):
        return _SafeReader(checkpoint.path)


@contextmanager
def _reading(checkpoint: Checkpoint) -> Iterator[None]:
    """The checksums have passed by now, so a failure is no reason to give the checkpoint up."""
    with _explained(TrainingError, f"{checkpoint.path} cannot be read", "Check its disk, and try again"):
        yield


@contextmanager
def _explained(kind: type[Exception], what: str, fix: str) -> Iterator[None]:
    try:
        yield
    except (Exception, dcp.CheckpointException) as error:
        cause = (
            next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
        )
        if not isinstance(cause, Exception) or ran_out_of_memory(cause):
            raise cause from None
        # torch.save hides the operating system's own message.
        cause = cause.__context__ if isinstance(cause.__context__, OSError) else cause
        raise kind(f"{what} ({first_line(cause, named=True)}).\n{fix}.") from None
