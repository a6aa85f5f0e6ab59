"""Stores records from memory in hp's cache, so that a run on them can resume in another process.

The file is JSON Lines: a header, a line for each record, and the number of records. What JSON cannot hold
(bytes, an image, a cell's error) is an object with one reserved key.
"""

import base64
import hashlib
import io
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from hp_base import cache_root, first_line, private_cache
from hp_data.errors import DataError, RecordError, as_data_error
from hp_data.schema import MemoryOrigin
from hp_data.sources.cache import NO_ROOM, file_digest
from hp_data.sources.memory import memory_rows
from hp_data.sources.rows import ReadOptions, Row

SUFFIX = ".hp-records"
_SAVE_AGAIN = "Pass the records from Python again, which saves them anew."
# Unicode reserves U+FDD3 for a program's own use, so no key of a record starts with it.
_BYTES, _ERROR = "\ufdd3bytes", "\ufdd3error"
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def save_records(records: Any, name: str) -> str:
    """Store a list of dicts, a `datasets.Dataset` or a DataFrame, and return an address for `load_dataset`.

    Equal records get the same address, and several processes may save them at once. Errors call the
    collection `name`, such as "data.source". Relative media paths start at the present working directory.
    """
    root, digest = cache_root() / "records", hashlib.sha256()
    draft = root / f"{uuid.uuid4().hex}.draft"
    try:
        with _writing(root):
            private_cache("records")
            draft.touch(0o600, exist_ok=False)
            file = draft.open("wb")
        with file:
            for line in _lines(records, name):
                data = f"{line}\n".encode()
                digest.update(data)
                with _writing(root):
                    file.write(data)
            with _writing(root):
                file.flush()
                os.fsync(file.fileno())
        stem = re.sub(r"\W+", "_", name).strip("_")[:100] or "records"
        path = root / digest.hexdigest()[:32] / (stem + SUFFIX)
        with _writing(root):
            path.parent.mkdir(exist_ok=True)
            # Windows cannot replace a file that another process is reading.
            if not path.is_file() or file_digest(path) != digest.hexdigest():
                draft.replace(path)
        return str(path)
    finally:
        with suppress(OSError):
            draft.unlink()


class SavedRecords:
    """A file that `save_records` wrote, read as a part of a source."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._reading(), path.open("rb") as file:
            header = json.loads(file.readline())
            self.origin = MemoryOrigin(header["name"], directory=header["directory"])

    def identity(self) -> str:
        with self._reading():
            return file_digest(self._path)

    def rows(self, options: ReadOptions) -> Iterator[Row]:
        with self._reading(), self._path.open("rb") as file:
            file.readline()
            for number, line in enumerate(file, 1):
                value = json.loads(line, object_hook=from_json)
                if value == number - 1:
                    return
                yield Row(0, number, value, len(line))
            raise ValueError("the file is cut short")

    def _reading(self) -> AbstractContextManager[None]:
        errors = (OSError, ValueError, KeyError, TypeError)
        return as_data_error(errors, f"{self._path} cannot be read", _SAVE_AGAIN)


def _writing(root: Path) -> AbstractContextManager[None]:
    return as_data_error(OSError, f"the records cannot be saved in {root}", NO_ROOM)


def _lines(records: Any, name: str) -> Iterator[str]:
    yield json.dumps({"format_version": 1, "name": name, "directory": str(Path.cwd())})
    count = 0
    for row in memory_rows(records, name):
        count += 1
        yield "{" + ", ".join(f"{json.dumps(key)}: {_cell(key, value)}" for key, value in row.items()) + "}"
    if not count:
        raise DataError(f"{name} holds no records.\nAdd some.")
    yield str(count)


def _cell(column: str, value: Any) -> str:
    try:
        return json.dumps(value, default=to_json)
    except Exception as error:  # Pillow decodes lazily, and each format's decoder has its own errors
        problem = f"the column {column} cannot be read ({first_line(error)}).\nReplace its value."
        return json.dumps({_ERROR: problem})


def to_json(value: Any) -> dict[str, str]:
    if isinstance(value, RecordError):
        return {_ERROR: str(value)}
    return {_BYTES: base64.b64encode(value if isinstance(value, bytes) else _image_bytes(value)).decode()}


def from_json(value: dict[str, Any]) -> Any:
    if _ERROR in value:
        return RecordError(value[_ERROR])
    return base64.b64decode(value[_BYTES]) if _BYTES in value else value


def _image_bytes(image: Any) -> bytes:
    """Encode a Pillow image without loss, keeping its orientation and transparency."""
    file = io.BytesIO()
    if image.mode in _PNG_MODES:
        image.save(file, "PNG", compress_level=1, exif=image.getexif())
    else:
        image.save(file, "TIFF", compression="raw", exif=image.getexif())
    return file.getvalue()
