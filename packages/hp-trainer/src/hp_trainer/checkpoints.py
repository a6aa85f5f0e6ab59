"""A checkpoint's tensors, through torch's distributed checkpoint. Any layout loads what another saved."""

import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from hp_mesh import MeshContext
from hp_parallel import Weights
from hp_trainer.errors import InputError, TrainingError
from hp_trainer.optimizer import MOMENTS, AdamW
from hp_trainer.planners import Held, Reader, Writer
from hp_trainer.run_folder import Checkpoint, RunFolder


def save(checkpoint: Checkpoint, weights: Weights, optimizer: AdamW, mesh: MeshContext) -> None:
    """Under its name only once it is complete."""
    draft = _draft(checkpoint.path)

    def publish() -> None:
        checkpoint.write_state(draft)
        draft.rename(checkpoint.path)

    with _explained(
        TrainingError, f"{checkpoint.path} cannot be written", "Make room, and run the same command again"
    ):
        writer = dcp.FileSystemWriter(draft)
        dcp.save(
            {}, storage_writer=writer, planner=Writer(written(weights, optimizer)), no_dist=mesh.size == 1
        )
        mesh.on_first_rank(publish)


def prune(folder: RunFolder, keep: int) -> None:
    for step in folder.steps()[:-keep]:
        # Renamed first: a half-deleted checkpoint must not stand under its name.
        shutil.rmtree(folder.checkpoint(step).rename(_draft(folder.checkpoint(step))))


def load(checkpoint: Checkpoint, weights: Weights, optimizer: AdamW, mesh: MeshContext) -> None:
    with _reading(checkpoint):
        reader = dcp.FileSystemReader(checkpoint.path)
        dcp.load(
            {},
            storage_reader=reader,
            planner=Reader(_held(weights, optimizer, weights.trainable)),
            no_dist=mesh.size == 1,
        )


def weight_reader(checkpoint: Checkpoint) -> Callable[[str], torch.Tensor]:
    """Reads one trained parameter at a time, whole, on one process."""
    with _reading(checkpoint):
        reader = _ReadsMetadataOnce(checkpoint.path)

    def read(name: str) -> torch.Tensor:
        with _reading(checkpoint):
            stored = reader.read_metadata().state_dict_metadata[f"model.{name}"]
            assert isinstance(stored, dcp.TensorStorageMetadata)
            tensor = torch.empty(stored.size, dtype=stored.properties.dtype)
            dcp.load({f"model.{name}": tensor}, storage_reader=reader, no_dist=True)
            return tensor

    return read


class _ReadsMetadataOnce(dcp.FileSystemReader):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._metadata = super().read_metadata()

    def read_metadata(self, *_: object, **__: object) -> dcp.Metadata:
        return self._metadata


def keys_of(name: str) -> list[str]:
    """Those of a parameter and its moments."""
    return [f"model.{name}", *(f"optimizer.{moment}.{name}" for moment in MOMENTS)]


def written(weights: Weights, optimizer: AdamW) -> dict[str, Held]:
    """What this rank saves: each element is written by its one owner."""
    return _held(weights, optimizer, filter(weights.owns, weights.trainable))


def _held(weights: Weights, optimizer: AdamW, names: Iterable[str]) -> dict[str, Held]:
    return {
        key: Held(weights.shapes[name], weights.pieces(name, tensor))
        for name in names
        for key, tensor in zip(keys_of(name), (None, *optimizer.moments[name]), strict=True)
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
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except (Exception, dcp.CheckpointException) as error:
        cause = (
            next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
        )
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        reason = f"{type(cause).__name__}: {cause}".splitlines()[0]
        raise kind(f"{what} ({reason}).\n{fix}.") from None
