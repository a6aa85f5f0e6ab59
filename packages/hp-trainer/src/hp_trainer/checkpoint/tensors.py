"""A checkpoint's tensors, through torch's distributed checkpoint. Any layout loads what another saved."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed.checkpoint as dcp

from hp_base import InputError, TrainingError, first_line, ran_out_of_memory, write_atomically
from hp_mesh import HostGroup, MeshContext
from hp_parallel import LocalShard, Weights
from hp_parallel.checkpoint import LoadPlanner, SavePlanner, TensorShards, elements_found
from hp_trainer.checkpoint import checksums, index, packed_moments
from hp_trainer.checkpoint.state import Checkpoint
from hp_trainer.checkpoint.writer import Writer
from hp_trainer.optim.optimizer import Optimizer

T = TypeVar("T")


def save(
    checkpoint: Checkpoint,
    shards: Mapping[str, TensorShards],
    ranks: HostGroup,
    draft: Path,
    publish: Callable[[], None],
    discard: Callable[[], None],
) -> None:
    """Write, sync and checksum a draft on every rank. Rank 0 then calls `publish`, or else `discard`."""

    writer, planner, joint = Writer(draft), SavePlanner(shards), ranks.size <= index.MOST_RANKS_IN_ONE

    def write() -> dict[str, list[int]]:
        if not joint:
            writer.save_alone(planner, ranks.rank)
        return checksums.of(writer.files)

    def finish(sums: list[dict[str, list[int]]]) -> None:
        checkpoint.write_state(draft)
        sums.append(checksums.of([draft / "state.json", *([draft / index.JOINT] if joint else [])]))
        write_atomically(
            draft / checksums.FILE, json.dumps(dict(pair for own in sums for pair in own.items()))
        )
        publish()

    fix = "The earlier checkpoints are whole. Make room, and run the same command again"
    with _explained(TrainingError, f"{checkpoint.path} cannot be written", fix):
        try:
            if joint:
                group = ranks.group
                dcp.save({}, storage_writer=writer, planner=planner, process_group=group, no_dist=not group)
            sums = ranks.on_each_rank(write)
            ranks.on_first_rank(lambda: finish(sums))
        except BaseException:
            if ranks.rank == 0:
                with suppress(OSError):
                    discard()
            raise


def load(checkpoint: Checkpoint, parameters: Weights, optimizer: Optimizer, mesh: MeshContext) -> None:
    """Fill the trainable parameters and their moments. A checkpoint that does not fit changes nothing."""
    shards = _shards(parameters, optimizer, parameters.trainable)

    def check() -> index.SafeReader:
        reader = _open(checkpoint, shards, mesh.rank, mesh.size)
        _check_fit(checkpoint, reader.read_metadata(), parameters, optimizer)
        return reader

    reader = _on_every_rank(mesh, check)
    stored = reader.read_metadata().state_dict_metadata

    @_reading(checkpoint)
    def fill() -> None:
        planner = LoadPlanner({key: own for key, own in shards.items() if key in stored and own.shards})
        dcp.load({}, storage_reader=reader, planner=planner, no_dist=True)
        packed = packed_moments.saved_shards(stored)
        for name, own in optimizer.packed.items():
            for shard, moments_8bit in zip(parameters.pieces(name), own, strict=True):
                if packed_moments.key_of(name, shard) not in stored:
                    packed_moments.requantize(
                        moments_8bit, shard.offsets, packed[name], partial(_read, reader)
                    )

    _on_every_rank(mesh, fill)


def _check_fit(
    checkpoint: Checkpoint, found: dcp.Metadata, parameters: Weights, optimizer: Optimizer
) -> None:
    """Refuse a checkpoint that lacks any element of this rank's shards."""
    stored = found.state_dict_metadata
    packed = packed_moments.saved_shards(stored)
    for name in parameters.trainable:
        own, moments = (
            TensorShards(parameters.shapes[name], parameters.pieces(name)),
            optimizer.moment_names(name),
        )
        elements = sum(shard.values.numel() for shard in own.shards)
        lacking = [key for key in keys_of(name, moments) if elements_found(stored.get(key), own) != elements]
        as_saved = all(packed_moments.key_of(name, shard) in stored for shard in own.shards)
        if not (moments or as_saved or packed_moments.covers(packed.get(name, ()), own.shape)):
            lacking.append(packed_moments.PREFIX + name)
        if lacking:
            raise InputError(
                f"{checkpoint.path} does not fit this model: it has no {lacking[0]} of shape "
                f"{tuple(own.shape)}.\nUse the model, the LoRA keys and the optimizer that it was saved with."
            )


def _on_every_rank(mesh: MeshContext, work: Callable[[], T]) -> T:
    """Return what `work` gives on this rank. If it fails on any, all raise."""
    try:
        result = work()
    except Exception as error:
        mesh.gather_objects(error)
        raise
    failures: list[Exception | None] = mesh.gather_objects(None)
    if failure := next(filter(None, failures), None):
        raise failure
    return result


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
    if sum(chunk.sizes.numel() for chunk in stored.chunks) != stored.size.numel():
        raise ValueError(f"its index lacks a part of {key}")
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


def _open(
    checkpoint: Checkpoint, wanted: Mapping[str, TensorShards] | None = None, rank: int = 0, ranks: int = 1
) -> index.SafeReader:
    with _explained(InputError, f"{checkpoint.path} is damaged", "Move it away to go on from the one before"):
        return index.SafeReader(checkpoint.path, wanted, rank, ranks)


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
