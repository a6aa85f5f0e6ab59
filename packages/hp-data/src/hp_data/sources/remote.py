"""Fetches the files at a URL or on the Hub, once for each version of them."""

import glob
import json
import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

import fsspec

from hp_base import first_line
from hp_data.errors import DataError, listed
from hp_data.sources.cache import SETTLED_SECONDS, cached_folder, recall, remember
from hp_data.sources.folders import choose, natural_key
from hp_data.sources.limits import MAX_UNSTATED_DOWNLOAD, check_room, check_worth_holding
from hp_data.sources.selection import FileRequest

_ON_THE_HUB = re.compile(r"hf://(?:datasets/)?([^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/\w+|[^/]+))?(/.*)?")
_WEB = ("http://", "https://")
_COMMIT = re.compile("[0-9a-f]{40}")
# What the file systems call a value that changes with the content.
VERSIONS = ("etag", "content-md5", "md5hash", "generation", "versionid", "mtime", "lastmodified")


class Fetched(NamedTuple):
    """A remote source's name without secrets, and each of its files by name, with the local copy."""

    name: str
    files: dict[str, str]
    left_out: dict[str, list[str]]
    is_folder: bool


class RemoteFiles(NamedTuple):
    """A remote source's files: each one's path by its name, and what its file system says of each path."""

    system: fsspec.AbstractFileSystem
    files: dict[str, str]
    infos: dict[str, dict[str, Any]]
    left_out: dict[str, list[str]]
    is_folder: bool


def pinned_to_commit(address: str) -> str:
    """Return a Hub address with its present commit. Offline, that is the one that was seen last."""
    from huggingface_hub import HfApi

    match = _ON_THE_HUB.fullmatch(address)
    if not match or _COMMIT.fullmatch(match[2] or ""):
        return address
    key = f"{match[1]}@{match[2]}"
    try:
        commit = HfApi().dataset_info(match[1], revision=match[2] and unquote(match[2]), timeout=30).sha
        remember("hub", key, commit)
    except Exception:  # If the data set cannot be reached and was never seen, fetching it says why.
        commit = recall("hub", key)
    return f"hf://datasets/{match[1]}@{commit}{match[3] or ''}" if commit else address


def fetch(address: str, scratch: Path, request: FileRequest) -> Fetched:
    """Fetch a source's files. Those without a version go to `scratch`, and the rest are cached."""
    if not address.startswith("hf://"):
        return _fetch(address, scratch, request)
    address = pinned_to_commit(re.sub("^hf://(datasets/)?", "hf://datasets/", address))
    # A commit never changes, and a list of its files tells a whole download from half of one.
    key = f"{address} {request.evaluation}"
    if request.selection and request.chooses_files:
        key += f" {request.selection.subset} {request.selection.split}"
    if not request.old_rules:  # An earlier release's list has the files that its runs were trained on.
        key += " by datasets"
    if (known := recall("hub", key)) and all(Path(file).is_file() for file in Fetched(*known).files.values()):
        return Fetched(*known)
    fetched = _fetch(address, scratch, request)
    if is_at_a_commit(address):
        remember("hub", key, fetched)
    return fetched


def is_at_a_commit(address: str) -> bool:
    return bool((match := _ON_THE_HUB.fullmatch(address)) and _COMMIT.fullmatch(match[2] or ""))


def without_secrets(address: str) -> str:
    """Return an address for messages. A URL may hold a password or a signature."""
    return re.sub(r"//[^/]*@", "//", address.partition("?")[0] if address.startswith(_WEB) else address)


def file_system(address: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return an address's file system, and its path there."""
    if address.startswith("s3://") and not find_spec("s3fs"):
        from hp_data.sources.s3 import ArrowS3

        return ArrowS3.at(address)
    options = {"client_kwargs": {"trust_env": True}} if address.startswith(_WEB) else {}
    system, root = fsspec.url_to_fs(re.sub("^hf://(datasets/)?", "hf://datasets/", address), **options)
    return system, root


def list_files(address: str, request: FileRequest) -> RemoteFiles:
    """List a source's files in order. It raises the file system's own errors."""
    (system, root), shown = file_system(address), without_secrets(address)
    on_hub, on_web = address.startswith("hf://"), address.startswith(_WEB)
    left_out, is_folder = dict[str, list[str]](), False
    if not on_web and glob.has_magic(root):
        infos = system.glob(root, detail=True)
        found = (path for path, info in infos.items() if info["type"] == "file" or system.isfile(path))
        paths = sorted(found, key=natural_key)
    elif is_folder := not on_web and system.isdir(root):
        root = root.rstrip("/") + "/"
        infos = system.find(root, detail=True)
        place, inside = re.sub(f"@{_COMMIT.pattern}", "", shown), [path.removeprefix(root) for path in infos]
        chosen, left_out = choose(place, inside, lambda name: system.cat_file(root + name), request)
        paths = [root + name for name in chosen]
        subsets = sorted({str(PurePosixPath(path).parent) for path in paths})
        # Below a data set's root, no card says which folders belong together.
        if on_hub and not request.selection and len(subsets) > 1 and root.strip("/").count("/") > 2:
            named = listed(re.sub(f"@{_COMMIT.pattern}", "", f"hf://{subset}") for subset in subsets)
            raise DataError(f"{shown} has several subsets.\nName one: {named}")
    else:
        paths, infos = [root], {root: system.info(root)}
    if not paths:
        raise FileNotFoundError("no file matches")
    files = {shown if path == root else system.unstrip_protocol(path): path for path in paths}
    return RemoteFiles(system, files, infos, left_out, is_folder)


def _fetch(address: str, scratch: Path, request: FileRequest) -> Fetched:
    wanted, shown = request.selection, without_secrets(address)
    try:
        system, files, infos, left_out, is_folder = list_files(address, request)
        paths = list(files.values())
        if address.startswith("hf://"):
            _check_room_for_hub(system, paths, shown)
            copies = [_from_hub(system, path) for path in paths]
        else:
            check_worth_holding(shown, sum(infos[path].get("size") or 0 for path in paths), "copies")
            copies = [_copy(system, path, address, scratch / str(at)) for at, path in enumerate(paths)]
        return Fetched(shown, dict(zip(files, map(str, copies), strict=True)), left_out, is_folder)
    except DataError:
        raise
    except Exception as error:  # each file system has its own
        cause = first_line(error, named=True).replace(address, shown)
        raise DataError(
            f"{shown} cannot be fetched ({cause}).\nCheck the address, and your access to it."
            + (f" If you meant a folder, there is none of that name in {Path.cwd()}." if wanted else "")
        ) from None


def _from_hub(system: fsspec.AbstractFileSystem, path: str) -> Path:
    """Download a file into the Hub's cache, so that a second start fetches nothing."""
    from huggingface_hub import hf_hub_download

    file = system.resolve_path(path)
    return Path(hf_hub_download(file.repo_id, file.path_in_repo, repo_type="dataset", revision=file.revision))


def _check_room_for_hub(system: fsspec.AbstractFileSystem, paths: list[str], shown: str) -> None:
    from huggingface_hub import constants, try_to_load_from_cache

    def is_cached(path: str) -> bool:
        file = system.resolve_path(path)
        found = try_to_load_from_cache(file.repo_id, file.path_in_repo, None, file.revision, "dataset")
        return isinstance(found, str)

    size = sum(system.size(path) for path in paths if not is_cached(path))
    check_room(shown, size, Path(constants.HF_HUB_CACHE), "HF_HUB_CACHE", can_stream=True)


class _DownloadLimit(fsspec.Callback):  # type: ignore[misc]
    """Ends a download whose stated size does not fit the disk, or that grows large without stating one."""

    def __init__(self, name: str, folder: Path, variable: str, size: int | None) -> None:
        super().__init__()
        self._name, self._folder, self._variable = name, folder, variable
        self.set_size(size)

    def set_size(self, size: int | None) -> None:
        if size:
            check_room(self._name, size, self._folder, self._variable, can_stream=True)
            self.size = size

    def call(self, *_: Any, **__: Any) -> None:
        # What a server compresses on the way arrives larger than it was stated.
        if self.value > max(self.size or 0, MAX_UNSTATED_DOWNLOAD):
            raise DataError(
                f"{self._name} is over the limit of {MAX_UNSTATED_DOWNLOAD:,} bytes for a download whose "
                "size the server does not state.\nDownload it yourself, and give the file."
            )


def _copy(system: fsspec.AbstractFileSystem, path: str, address: str, scratch: Path) -> Path:
    """Return a local copy of a file. If it has a version, one process fetches it for all, and for good."""
    info = {str(key).lower(): value for key, value in system.info(path).items()}
    shown, version = without_secrets(address), [str(info[key]) for key in VERSIONS if info.get(key)]
    with suppress(KeyError, ValueError):
        if time.time() - parsedate_to_datetime(info["last-modified"]).timestamp() > SETTLED_SECONDS:
            version.append(info["last-modified"])

    def download(to: Path, variable: str) -> Path:
        system.get_file(path, str(to), callback=_DownloadLimit(shown, to.parent, variable, info.get("size")))
        return to

    if not version:
        return download(scratch, "TMPDIR")
    key = json.dumps([address, path, version, info.get("size")])
    return cached_folder(key, lambda folder: download(folder / "file", "HP_CACHE")) / "file"
