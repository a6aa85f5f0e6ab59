"""S3 through pyarrow, for those who have no s3fs."""

from typing import Any

from fsspec.implementations.arrow import ArrowFSWrapper
from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType


class ArrowS3(ArrowFSWrapper):  # type: ignore[misc]
    """fsspec's own listing takes a dropped connection for an empty folder, and would lose files."""

    cachable = False

    @classmethod
    def at(cls, address: str) -> tuple["ArrowS3", str]:
        """Return the file system of an address's bucket, and the address's path in it."""
        bucket, slash, key = address.removeprefix("s3://").partition("/")
        system, name = FileSystem.from_uri(f"s3://{bucket}")
        return cls(system), f"{name}{slash}{key}".rstrip("/")

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        if (found := self.fs.get_file_info(path.rstrip("/"))).type == FileType.NotFound:
            raise FileNotFoundError(path)
        return _entry(found)

    def isdir(self, path: str) -> bool:
        return bool(self.fs.get_file_info(path.rstrip("/")).type == FileType.Directory)

    def find(self, path: str, *_: Any, detail: bool = False, **__: Any) -> Any:
        found = self.fs.get_file_info(FileSelector(path.rstrip("/"), allow_not_found=True, recursive=True))
        files = {one.path: _entry(one) for one in found if one.is_file}
        return files if detail else sorted(files)


def _entry(found: FileInfo) -> dict[str, Any]:
    # A listing may have fractions of a second, which a file's own header lacks.
    changed = found.mtime and int(found.mtime.timestamp())
    kind = "file" if found.is_file else "directory"
    return {"name": found.path, "size": found.size, "type": kind, "mtime": changed}
