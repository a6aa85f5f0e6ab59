"""A checkpoint's tensors, through torch's distributed checkpoint. Any layout loads what another saved."""

import json
import pathlib
import pickle
import shutil
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem, metadata

from hp_mesh import MeshContext
from hp_parallel import Weights
from hp_trainer import checksums
from hp_trainer.errors import InputError, TrainingError, first_line
from hp_trainer.optimizer import Optimizer
from hp_trainer.planners import Held, Reader, Writer
from hp_trainer.run_folder import Checkpoint, RunFolder, write_atomically

_METADATA: tuple[type, ...] = (
    *(metadata.Metadata, metadata.MetadataIndex, metadata.StorageMeta, metadata.TensorStorageMetadata),
    *(metadata.ChunkStorageMetadata, metadata.TensorProperties, metadata._MEM_FORMAT_ENCODING),
    *(filesystem._StorageInfo, torch.Size),
)


def save(
    checkpoint: Checkpoint,
    held: Mapping[str, Held],
    folder: RunFolder,
    keep: int,
    group: "dist.ProcessGroup | None",
) -> None:
    """Written, synced, checksummed, and only then given its name. All ranks of `group` call this."""
    draft, rank = _draft(checkpoint.path), group.rank() if group else 0
    fix = "The earlier checkpoints are whole. Make room, and run the same command again"
    with _explained(TrainingError, f"{checkpoint.path} cannot be written", fix):
        try:
            writer = dcp.FileSystemWriter(draft, sync_files=True)
            dcp.save(
                {}, storage_writer=writer, planner=Writer(held), process_group=group, no_dist=group is None
            )
            sums = [checksums.of(draft.glob(f"__{rank}_*"))] * (group.size() if group else 1)
            if group:
                dist.all_gather_object(sums, sums[0], group)
            if rank == 0:
                checkpoint.write_state(draft)
                sums.append(checksums.of([draft / "state.json", draft / ".metadata"]))
                write_atomically(draft / checksums.FILE, json.dumps(dict(ChainMap(*sums))))
                folder.publish(draft, checkpoint.path)
                remove(folder, folder.steps()[:-keep])
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
    if group:
        dist.barrier(group)


def remove(folder: RunFolder, steps: Iterable[int]) -> None:
    for step in steps:
        # Renamed first: a half-deleted checkpoint must not stand under its name.
        shutil.rmtree(folder.checkpoint(step).rename(_draft(folder.checkpoint(step))))


def load(checkpoint: Checkpoint, weights: Weights, optimizer: Optimizer, mesh: MeshContext) -> None:
    with _reading(checkpoint):
        reader = _SafeReader(checkpoint.path)
        dcp.load(
            {},
            storage_reader=reader,
            planner=Reader(_held(weights, optimizer, weights.trainable)),
            no_dist=mesh.size == 1,
        )


def weight_reader(checkpoint: Checkpoint) -> Callable[[str], torch.Tensor]:
    """Reads one trained parameter at a time, whole, on one process."""
    with _reading(checkpoint):
        reader = _SafeReader(checkpoint.path)

    def read(name: str) -> torch.Tensor:
        with _reading(checkpoint):
            stored = reader.read_metadata().state_dict_metadata[f"model.{name}"]
            assert isinstance(stored, dcp.TensorStorageMetadata)
            tensor = torch.empty(stored.size, dtype=stored.properties.dtype)
            dcp.load({f"model.{name}": tensor}, storage_reader=reader, no_dist=True)
            return tensor

    return read


class _OnlyMetadata(pickle.Unpickler):
    """torch's index of a checkpoint is a pickle, which could otherwise run anything."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.serialization", "_get_layout"):
            return super().find_class(module, name)
        if module.partition(".")[0] == "pathlib":
            return pathlib.PurePosixPath
        for known in _METADATA:
            if (module, name) == (known.__module__, known.__name__):
                return known
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        raise pickle.UnpicklingError(f"its index asks for {module}.{name}, which no checkpoint needs")


class _SafeReader(dcp.FileSystemReader):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with (path / ".metadata").open("rb") as file:
            self._metadata: dcp.Metadata = _OnlyMetadata(file).load()
        # torch would import an extension by its name.
        for stored in self._metadata.storage_data.values():
            if stored.transform_descriptors or Path(stored.relative_path).name != stored.relative_path:
                raise ValueError("its index points outside it")

    def read_metadata(self, *_: object, **__: object) -> dcp.Metadata:
        return self._metadata


def keys_of(name: str, moments: Iterable[str]) -> list[str]:
    """Those of a parameter and its moments."""
    return [f"model.{name}", *(f"optimizer.{moment}.{name}" for moment in moments)]


def written(weights: Weights, optimizer: Optimizer) -> dict[str, Held]:
    """What this rank saves: each element is written by its one owner."""
    return _held(weights, optimizer, filter(weights.owns, weights.trainable))


def _held(weights: Weights, optimizer: Optimizer, names: Iterable[str]) -> dict[str, Held]:
    return {
        key: Held(weights.shapes[name], weights.pieces(name, tensor))
        for name in names
        for key, tensor in zip(
            keys_of(name, optimizer.moment_names(name)), (None, *optimizer.moments[name]), strict=True
        )
    }


def _draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")


@contextmanager
def _reading(checkpoint: Checkpoint) -> Iterator[None]:
    with _explained(InputError, f"{checkpoint.path} is damaged", "Move it away to go on from the one before"):
        yield


@contextmanager
def _explained(kind: type[Exception], what: str, fix: str) -> Iterator[None]:
    try:
        # For good: catch_warnings is not safe on a thread.
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        yield
    except (Exception, dcp.CheckpointException) as error:
        cause = (
            next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
        )
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        # torch.save buries the system's own words.
        cause = cause.__context__ if isinstance(cause.__context__, OSError) else cause
        raise kind(f"{what} ({first_line(cause, named=True)}).\n{fix}.") from None
