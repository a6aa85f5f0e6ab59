"""Writes and uploads outputs in a way that never stops training."""

import itertools
import mmap
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def warn_on_failure(what: str) -> Iterator[None]:
    """Turn any exception in the context into a warning that begins with `what`."""
    try:
        yield
    except Exception as error:  # the disk, the server and the driver raise their own
        print(f"warning: {what} ({type(error).__name__}); training goes on", file=sys.stderr, flush=True)


def make_way(file: Path, mark: bytes | None) -> Path:
    """Return a free path for an output: `file`, or a numbered name where somebody else's file has that one.

    An earlier output, which is known by the `mark` in it, is removed.
    """
    file.parent.mkdir(parents=True, exist_ok=True)
    stem, _, suffixes = file.name.partition(".")
    numbered = (file.with_name(f"{stem}.{number}.{suffixes}") for number in itertools.count(2))
    paths = itertools.chain([file], numbered)
    path = next(path for path in paths if not os.path.lexists(path) or (mark and _holds(path, mark)))
    path.unlink(missing_ok=True)
    return path


def _holds(file: Path, mark: bytes) -> bool:
    if not (file.is_file() and file.stat().st_size):
        return False
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(mark) >= 0


def upload(folder: Path, files: Iterable[Path], url: str) -> None:
    """Copy some of a folder's files into an fsspec URL. The local ones stay."""
    shown = re.sub(r"//[^/]*@", "//", url).partition("?")[0]
    with warn_on_failure(f"{folder} could not be copied to {shown}, and stays where it is"):
        import fsspec

        system, root = fsspec.url_to_fs(url)
        for file in files:
            target = f"{root.rstrip('/')}/{file.relative_to(folder.parent).as_posix()}"
            system.makedirs(target.rpartition("/")[0], exist_ok=True)
            system.put_file(str(file), target)
