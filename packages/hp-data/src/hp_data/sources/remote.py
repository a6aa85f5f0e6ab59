"""Fetches the files at a URL or on the Hub, once for each version of them."""

import glob
import json
import re
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

import fsspec

from hp_base import cache_root, first_line, private_cache
from hp_data.errors import DataError
from hp_data.sources.copies import cached_folder
from hp_data.sources.folders import choose, natural_key
from hp_data.sources.limits import MAX_UNSTATED_DOWNLOAD, check_room
from hp_data.sources.selection import Selection
from hp_data.wording import listed

_ON_THE_HUB = re.compile(r"hf://(?:datasets/)?([^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/\w+|[^/]+))?(/.*)?")
_COMMIT = re.compile("[0-9a-f]{40}")
# What the file systems call a value that changes with the content.
_VERSIONS = ("etag", "content-md5", "md5hash", "generation", "versionid", "mtime", "lastmodified")
_SETTLED_SECONDS = 3


class Fetched(NamedTuple):
    """A remote source's name without secrets, and each of its files by name, with the local copy."""

    name: str
    files: dict[str, str]
    left_out: dict[str, list[str]]
    is_folder: bool


def pinned_to_commit(address: str) -> str:
    """Return a Hub address with its present commit. Offline, that is the one that was seen last."""
    from huggingface_hub import HfApi

    match = _ON_THE_HUB.fullmatch(address)
    if not match or _COMMIT.fullmatch(match[2] or ""):
        return address
    note = _note(f"{match[1]}@{match[2]}")
    try:
        commit = HfApi().dataset_info(match[1], revision=match[2] and unquote(match[2]), timeout=30).sha
        _remember(note, commit)
    except Exception:  # If the data set cannot be reached and was never seen, fetching it says why.
        commit = _recalled(note)
    return f"hf://datasets/{match[1]}@{commit}{match[3] or ''}" if commit else address


def fetch(
    address: str, scratch: Path, *, evaluation: bool, wanted: Selection | None, old_rules: bool
) -> Fetched:
    """Fetch a source's files. Those without a version go to `scratch`, and the rest are cached."""
    if not address.startswith("hf://"):
        return _fetch(address, scratch, evaluation, None, old_rules)
    address = pinned_to_commit(re.sub("^hf://(datasets/)?", "hf://datasets/", address))
    # A commit never changes, and a list of its files tells a whole download from half of one.
    selected = f" {wanted.subset} {wanted.split}" if wanted and wanted.chooses_files else ""
    # An earlier release's list has the files that its runs were trained on.
    selected += "" if old_rules else " by datasets"
    match, note = _ON_THE_HUB.fullmatch(address), _note(f"{address} {evaluation}{selected}")
    if (known := _recalled(note)) and all(Path(file).is_file() for file in Fetched(*known).files.values()):
        return Fetched(*known)
    fetched = _fetch(address, scratch, evaluation, wanted, old_rules)
    if match and _COMMIT.fullmatch(match[2] or ""):
        _remember(note, fetched)
    return fetched


def _fetch(
    address: str, scratch: Path, evaluation: bool, wanted: Selection | None, old_rules: bool
) -> Fetched:
    on_hub, on_web = address.startswith("hf://"), address.startswith(("http://", "https://"))
    # A URL may hold a password or a signature, which no message should.
    shown = re.sub(r"//[^/]*@", "//", address.partition("?")[0] if on_web else address)
    try:
        system, root = fsspec.url_to_fs(address, **({"client_kwargs": {"trust_env": True}} if on_web else {}))
        paths, left_out, is_folder = [root], dict[str, list[str]](), False
        if not on_web and glob.has_magic(root):
            paths = sorted(filter(system.isfile, system.glob(root)), key=natural_key)
        elif is_folder := not on_web and system.isdir(root):
            root = root.rstrip("/") + "/"
            inside = [path.removeprefix(root) for path in system.find(root)]
            read: Callable[[str], bytes] = lambda name: system.cat_file(root + name)  # noqa: E731
            place = re.sub(f"@{_COMMIT.pattern}", "", shown)
            chosen, left_out = choose(
                place, inside, read, evaluation=evaluation, wanted=wanted, old_rules=old_rules
            )
            paths = [root + name for name in chosen]
            subsets = sorted({str(PurePosixPath(path).parent) for path in paths})
            # Below a data set's root, no card says which folders belong together.
            if on_hub and not wanted and len(subsets) > 1 and root.strip("/").count("/") > 2:
                named = listed(re.sub(f"@{_COMMIT.pattern}", "", f"hf://{subset}") for subset in subsets)
                raise DataError(f"{shown} has several subsets.\nName one: {named}")
        if not paths:
            raise FileNotFoundError("no file matches")
        if on_hub:
            _check_room_for_hub(system, paths, shown)
        files = {
            shown if path == root else system.unstrip_protocol(path): str(
                _from_hub(system, path)
                if on_hub
                else _copy(system, path, address, shown, scratch / str(index))
            )
            for index, path in enumerate(paths)
        }
        return Fetched(shown, files, left_out, is_folder)
    except DataError:
        raise
    except Exception as error:  # each file system has its own
        cause = f"{type(error).__name__}: {first_line(error)}".replace(address, shown)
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
    check_room(shown, size, Path(constants.HF_HUB_CACHE), "HF_HUB_CACHE")


class _Limit(fsspec.Callback):  # type: ignore[misc]
    """Ends a download whose stated size does not fit the disk, or that grows large without stating one."""

    def __init__(self, name: str, folder: Path, variable: str, size: int | None) -> None:
        super().__init__()
        self._name, self._folder, self._variable = name, folder, variable
        self.set_size(size)

    def set_size(self, size: int | None) -> None:
        if size:
            check_room(self._name, size, self._folder, self._variable)
            self.size = size

    def call(self, *_: Any, **__: Any) -> None:
        # What a server compresses on the way arrives larger than it was stated.
        if self.value > max(self.size or 0, MAX_UNSTATED_DOWNLOAD):
            raise DataError(
                f"{self._name} is over the limit of {MAX_UNSTATED_DOWNLOAD:,} bytes for a download whose "
                "size the server does not state.\nDownload it yourself, and give the file."
            )


def _copy(system: fsspec.AbstractFileSystem, path: str, address: str, shown: str, scratch: Path) -> Path:
    """Return a local copy of a file. If it has a version, one process fetches it for all, and for good."""
    info = {str(key).lower(): value for key, value in system.info(path).items()}
    version = [str(info[key]) for key in _VERSIONS if info.get(key)]
    with suppress(KeyError, ValueError):
        # HTTP gives whole seconds, so a file that was just written could change unseen.
        if time.time() - parsedate_to_datetime(info["last-modified"]).timestamp() > _SETTLED_SECONDS:
            version.append(info["last-modified"])

    def download(to: Path, variable: str) -> Path:
        system.get_file(path, str(to), callback=_Limit(shown, to.parent, variable, info.get("size")))
        return to

    if not version:
        return download(scratch, "TMPDIR")
    key = json.dumps([address, path, version, info.get("size")])
    return cached_folder(key, lambda folder: download(folder / "file", "HP_CACHE")) / "file"


def _note(key: str) -> Path:
    return cache_root() / "hub" / sha256(key.encode()).hexdigest()[:32]


def _remember(note: Path, value: Any) -> None:
    with suppress(OSError):
        private_cache("hub")
        (draft := note.with_suffix(f".{uuid.uuid4().hex}")).write_text(json.dumps(value), encoding="ascii")
        draft.replace(note)


def _recalled(note: Path) -> Any:
    with suppress(OSError, ValueError):
        return json.loads(note.read_bytes())
    return None
