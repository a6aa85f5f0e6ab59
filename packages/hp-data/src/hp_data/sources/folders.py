"""Chooses the data files in a folder or an archive, and says why each other file is left out."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from hp_base import cache_root
from hp_data.errors import DataError, listed
from hp_data.sources.archives import ARCHIVE_SUFFIXES
from hp_data.sources.cards import card_in, has_shards, selected_files
from hp_data.sources.files import DOCUMENT_SUFFIXES, MARKDOWN_SUFFIXES, SUFFIXES, WORKBOOK_SUFFIXES, suffix_of
from hp_data.sources.migrations import files_of_an_old_run
from hp_data.sources.selection import FileRequest, of_split

_NOT_DATA = "that hp does not read as data"
_BESIDE_DATA = "that hp reads only when named, or alone in a folder,"
_ABOUT_THE_DATA = re.compile(
    r"(dataset_(info|infos|dict)|state)\.json|(readme|licen[cs]e)\.(txt|md)|(changelog|contributing)\.md|~\$.*"
)
_OF_A_RUN = re.compile(
    r"(run|abnormal_training_state.*)\.json|(metrics|held_out|rollouts).*\.jsonl"
    r"|(checkpoints|model|adapter|profil\w*|monitor\w*|wandb|tensorboard)/.*"
)


class Listing(NamedTuple):
    """A folder's data files in order, and its other files by the reason for leaving them out."""

    files: list[str]
    left_out: dict[str, list[str]]


def files_in(folder: Path) -> list[str]:
    """Return the files under a folder, through links. A run or a model is one name, ending in /."""
    names, seen = list[str](), {cache_root().resolve()} - {folder.resolve()}
    waiting = [folder]
    while waiting:
        # Links come last, so that a folder that is reached twice keeps its own name.
        here = waiting.pop()
        if here.resolve() in seen:
            continue
        seen.add(here.resolve())
        if here != folder and (_is_run(here) or _is_model(here)):
            names.append(here.relative_to(folder).as_posix() + "/")
            continue
        try:
            entries = [entry for entry in here.iterdir() if not entry.name.startswith((".", "__"))]
        except OSError as error:
            raise DataError(f"{here} cannot be read ({error.strerror}).\nCheck its permissions.") from None
        for entry in entries:
            if entry.is_dir():
                waiting.insert(0 if entry.is_symlink() else len(waiting), entry)
            elif entry.is_file() or not entry.exists():
                names.append(entry.relative_to(folder).as_posix())
    return [name for name in names if not _OF_A_RUN.fullmatch(name)] if _is_run(folder) else names


def outside_runs(files: list[Path], start: Path) -> list[Path]:
    """Return a glob's matches without what a run wrote. `start` is the folder at which the glob begins."""
    folders = {folder for file in files for folder in file.parents if folder.is_relative_to(start)}
    runs = set(filter(_is_run, folders))

    def of_a_run(file: Path) -> bool:
        own = runs.intersection(file.parents)
        return any(run != start or _OF_A_RUN.fullmatch(file.relative_to(run).as_posix()) for run in own)

    return [file for file in files if not of_a_run(file)]


def choose(folder: str, names: Iterable[str], read: Callable[[str], bytes], request: FileRequest) -> Listing:
    """Choose among a folder's files, which are named from the folder on. `read` returns one's content.

    `datasets` chooses if the folder has a card or shards, or if the request names a subset or a split.
    """
    visible = [name for name in names if not any(part.startswith((".", "__")) for part in name.split("/"))]
    files, left_out = sorted(visible, key=natural_key), dict[str, list[str]]()

    def keep(marks: Iterable[bool], reason: str) -> None:
        marked = list(zip(files, marks, strict=True))
        files[:] = [name for name, kept in marked if kept]
        if others := [name for name, kept in marked if not kept]:
            left_out.setdefault(reason, []).extend(others)

    saved = _saved_datasets(files, read)
    keep([_may_be_data(name, saved) for name in files], _NOT_DATA)
    is_asked, old_rules = request.chooses_files, request.old_rules
    card = card_in(visible, read) if is_asked or not old_rules else ""
    # Beside records, these are more often their source, their backup or their description.
    for rarer in (ARCHIVE_SUFFIXES, (*WORKBOOK_SUFFIXES, *MARKDOWN_SUFFIXES)):
        if {suffix_of(name) for name in files} - {*rarer, *DOCUMENT_SUFFIXES}:
            keep([suffix_of(name) not in rarer for name in files], _BESIDE_DATA)
    present = set(files)
    is_original = [name.endswith(".gz") or name.rpartition(".")[0] not in present for name in files]
    keep(is_original, "that repeat[s|] another")
    if not files:
        others = [name for names in left_out.values() for name in names]
        raise DataError(
            f"{folder} holds no data files{f', only {listed(others)}' if others else ''}.\n"
            f"They end in {', '.join(SUFFIXES)}, and may be compressed. A run's folder is not data."
        )
    if old_rules and is_asked and (old := files_of_an_old_run(files, card, request)):
        return _only(old, Listing(files, left_out))
    if is_asked or card or (has_shards(files) and not old_rules):
        # A card may name a file that would be left out.
        candidates = [name for name in visible if _may_be_data(name, saved)] if card else files
        selected = selected_files(folder, candidates, card, request)
        return _only(sorted(selected, key=natural_key) if old_rules else selected, Listing(files, left_out))
    # A document's name is its title, which may well be "Testing".
    titled = [name.rpartition("/")[0] if suffix_of(name) in MARKDOWN_SUFFIXES else name for name in files]
    keep(of_split(titled, evaluation=request.evaluation), "named for another split")
    return Listing(files, left_out)


def _only(selected: list[str], before: Listing) -> Listing:
    """Return the choice of just these files, with every other one among those left out."""
    kept = set(selected)
    reasons = before.left_out | {"outside the subset and the split": before.files}
    others = {reason: [name for name in names if name not in kept] for reason, names in reasons.items()}
    return Listing(selected, {reason: names for reason, names in others.items() if names})


def natural_key(name: str) -> list[int | str]:
    """Return a sort key that puts part2 before part10."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"([0-9]+)", name))]


def _may_be_data(name: str, saved: dict[PurePosixPath, set[str]]) -> bool:
    path = PurePosixPath(name)
    if path.parent in saved:
        return path.name in saved[path.parent]
    known = suffix_of(name) in (*SUFFIXES, *ARCHIVE_SUFFIXES)
    return known and not name.endswith("/") and not _ABOUT_THE_DATA.fullmatch(path.name.lower())


def _saved_datasets(names: list[str], read: Callable[[str], bytes]) -> dict[PurePosixPath, set[str]]:
    """Return the files of each folder that `datasets` saved. Its caches lie there too, and are not data."""
    saved = {}
    for path in map(PurePosixPath, names):
        if path.name == "state.json":
            with suppress(OSError, ValueError, KeyError, TypeError):
                saved[path.parent] = {file["filename"] for file in json.loads(read(str(path)))["_data_files"]}
    present = set(names)
    for folder, files in saved.items():
        if missing := sorted(name for name in files if str(folder / name) not in present):
            raise DataError(
                f"{folder / 'state.json'} names {listed(missing)}, which is gone.\nCopy it again."
            )
    return saved


def _is_run(folder: Path) -> bool:
    with suppress(OSError), (folder / "run.json").open("rb") as file:
        return b'"format_version"' in file.read(1 << 16)
    return False


def _is_model(folder: Path) -> bool:
    configs = ("config.json", "adapter_config.json", "state.json")
    weights = ("*.safetensors", "*.distcp")
    return any((folder / name).is_file() for name in configs) and any(any(folder.glob(w)) for w in weights)
