"""Writes and uploads outputs in a way that never stops training."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def warn_on_failure(what: str) -> Iterator[None]:
    """Turn any exception in the context into a warning that begins with `what`."""
    try:
        yield
    except Exception as error:  # the disk, the server and the driver raise their own
        print(f"warning: {what} ({type(error).__name__}); training goes on", file=sys.stderr, flush=True)


def upload(folder: Path, url: str) -> None:
    """Copy a folder into an fsspec URL. The local one stays."""
    shown = re.sub(r"//[^/]*@", "//", url).partition("?")[0]
    with warn_on_failure(f"{folder} could not be copied to {shown}, and stays where it is"):
        import fsspec

        system, root = fsspec.url_to_fs(url)
        for file in filter(Path.is_file, folder.rglob("*")):
            target = f"{root.rstrip('/')}/{file.relative_to(folder.parent).as_posix()}"
            system.makedirs(target.rpartition("/")[0], exist_ok=True)
            system.put_file(str(file), target)
