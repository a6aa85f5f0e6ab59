"""Whether a checkpoint is as it was written."""

import json
import zlib
from collections.abc import Iterable
from pathlib import Path

from hp_base import InputError
from hp_mesh import MeshContext
from hp_trainer.checkpoint.index import FIRST_OWN, JOINT

FILE = "checksums.json"


def of(files: Iterable[Path]) -> dict[str, list[int]]:
    """Return each file's size and CRC-32, by name."""
    found = {}
    for file in files:
        crc = 0
        with file.open("rb") as stream:
            while block := stream.read(1 << 22):
                crc = zlib.crc32(block, crc)
            found[file.name] = [stream.tell(), crc]
    return found


def damage(folder: Path, mesh: MeshContext | None = None) -> str | None:
    """Say what is wrong with a checkpoint, if anything.

    With a mesh, every rank calls this and reads its share.
    """
    rank, size = (mesh.rank, mesh.size) if mesh else (0, 1)
    fault = None
    try:
        listed = dict(json.loads((folder / FILE).read_bytes()))
        always = {"state.json", FIRST_OWN if FIRST_OWN in listed else JOINT}
        for name in sorted(listed.keys() | always)[rank::size]:
            if of([folder / Path(name).name]) != {name: listed.get(name)}:
                fault = fault or f"{name} does not have its checksum"
    except FileNotFoundError as error:
        fault = f"{Path(error.filename).name} is missing"
    except (ValueError, TypeError):
        fault = f"{FILE} cannot be read"
    except OSError as error:
        # The error may be temporary, so it is no reason to set a checkpoint aside.
        raise InputError(
            f"{error.filename or folder} cannot be read ({error.strerror}).\nCheck its disk and owner."
        ) from None
    return next(filter(None, mesh.gather_objects(fault)), None) if mesh else fault


def require_sound(folder: Path, mesh: MeshContext | None = None) -> None:
    if fault := damage(folder, mesh):
        raise InputError(f"{folder} is damaged: {fault}.\nRestore it, or use another checkpoint.")
