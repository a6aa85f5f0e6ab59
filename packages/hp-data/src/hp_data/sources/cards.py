"""Asks `datasets` which of a data set's files make each split, by its card or else by their names."""

import posixpath
import re
import shlex
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import fsspec

from hp_base import first_line
from hp_data.errors import DataError, listed
from hp_data.sources.selection import DEFAULT_SUBSET, FileRequest, Selection, is_training, of_split

_SHARD = re.compile(r"(data/)?[\w.-]+-\d{5}-of-\d{5}[^/]*")
_CONFIGS = re.compile(r"""^["']?configs["']? *:""", re.M)
_MEMORY = "memory://"
_HELD_OUT = ("validation", "test")
_ROW_FILTERS = ("filters", "nrows")  # of a card's settings for the readers of `datasets`


def card_in(names: Collection[str], read: Callable[[str], bytes]) -> str:
    """Return the text of a folder's card if that lists subsets, and else an empty string."""
    with suppress(FileNotFoundError):
        text = read("README.md").decode("utf-8-sig", "replace") if "README.md" in names else ""
        if text.lstrip().startswith("---") and _CONFIGS.search(text.lstrip()[3:].partition("\n---")[0]):
            return text
    return ""


def has_shards(names: Collection[str]) -> bool:
    """Return whether a folder holds files as `push_to_hub` names them."""
    return any(map(_SHARD.fullmatch, names))


def selected_files(place: str, names: Sequence[str], card: str, request: FileRequest) -> list[str]:
    """Return the files of a subset's split, in the order in which `datasets` reads them."""
    wanted = request.selection or Selection()
    subset = _subset(place, names, card, wanted.subset)
    with _explained(place):
        splits = _splits(names, subset, one_format=not card)
    if subset.get("data_files") is None:
        splits = _with_other_names(splits, wanted.split)
    split = wanted.split or _default_split(list(splits), request)
    address = f"{place}?subset={wanted.subset}" if wanted.subset else place
    if not (files := splits[_one_of(address, "split", split, list(splits))]):
        raise DataError(f"{place} has no data files for the split {split}.\nName its files instead.")
    return files


def _subset(place: str, names: Sequence[str], card: str, name: str | None) -> dict[str, Any]:
    """Return a subset's entry in the card. Without a card, a subset is a folder."""
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    with _explained(place):
        configs = (
            MetadataConfigs.from_dataset_card_data(DatasetCard(card).data) if card else MetadataConfigs()
        )
        default = configs.get_default_config_name()
    subsets = {str(key): entry for key, entry in configs.items()}
    if not subsets:
        folders = {file.partition("/")[0] for file in names if "/" in file}
        subsets = {one: {"data_dir": one} for one in sorted(folders) if is_training(one) is None}
    if name in (None, DEFAULT_SUBSET) and (default is not None or not configs):
        subset = configs.get(default, {})
    else:
        subset = subsets[_one_of(place, "subset", name or DEFAULT_SUBSET, list(subsets))]
    if key := next((key for key in _ROW_FILTERS if subset.get(key)), None):
        raise DataError(
            f"{place}: its README.md chooses rows with {key}, which hp does not apply.\n"
            "Load it with datasets, and give the folder that save_to_disk writes."
        )
    return dict(subset)


def _splits(names: Sequence[str], subset: dict[str, Any], *, one_format: bool) -> dict[str, list[str]]:
    """Return each split's files. `datasets` gets only their names, and reads or writes nothing."""
    from datasets.data_files import get_data_patterns, sanitize_patterns

    with _empty_files(names) as root:
        base = _inside(root, str(subset.get("data_dir") or "."))
        given = subset.get("data_files")
        patterns = get_data_patterns(base) if given is None else sanitize_patterns(given)
        splits = {str(split): _matches(some, base, root) for split, some in patterns.items()}
    return {split: _of_one_format(files) for split, files in splits.items()} if one_format else splits


def _matches(patterns: list[str], base: str, root: str) -> list[str]:
    """Return the files that the patterns match in the folder `base`, each once and named from `root` on."""
    from datasets.data_files import resolve_pattern

    files: list[str] = []
    for pattern in patterns:
        # As in `datasets`, only a pattern with a wildcard may match nothing.
        with suppress(*([FileNotFoundError] if fsspec.core.has_magic(pattern) else [])):
            files += resolve_pattern(_inside(base, pattern), base)
    return [file.partition(f"{root.removeprefix(_MEMORY)}/")[2] for file in dict.fromkeys(files)]


def _of_one_format(files: list[str]) -> list[str]:
    """Return the files of the format that `datasets` would choose, and those of formats that it lacks."""
    from datasets.load import infer_module_for_data_files_list

    def reader(some: list[str]) -> str | None:
        # An archive would be opened to tell its format.
        module: str | None = infer_module_for_data_files_list([f for f in some if ".zip" not in f.lower()])[0]
        return module

    usual = reader(files)
    return [file for file in files if reader([file]) in (usual, None)]


def _with_other_names(splits: dict[str, list[str]], wanted: str | None) -> dict[str, list[str]]:
    """Return the splits without held-out files that `datasets` would train on, such as `Test.csv`."""
    files = splits.get("train", [])
    if wanted and wanted not in (*splits, "train", *_HELD_OUT):
        named = re.compile(rf"(^|/){re.escape(wanted)}([./]|-\d{{5}}-of-)")
        found = [name for some in splits.values() for name in some if named.search(name)]
        return splits | ({wanted: found} if found else {})
    others: dict[str, list[str]] = {}
    for name, trained in zip(files, of_split(files, evaluation=False), strict=True):
        split = "train" if trained else "test" if "test" in name.lower() else "validation"
        others.setdefault(split, []).append(name)
    return others | {split: some for split, some in splits.items() if split != "train"}


def _default_split(splits: list[str], request: FileRequest) -> str:
    held_out = [split for split in (*_HELD_OUT, *splits) if split in splits and is_training(split) is False]
    if request.evaluation and held_out:
        return held_out[0]
    return splits[0] if len(splits) == 1 and not (request.chooses_files and held_out) else "train"


def _one_of(place: str, kind: str, name: str, names: list[str]) -> str:
    if name in names:
        return name
    if not names:
        raise DataError(f"{place} has no {kind}s.\nRemove {kind}={name}.")
    usual = min(names, key=lambda one: is_training(one) is False)
    example = shlex.quote(f"{place}{'&' if '?' in place else '?'}{kind}={usual}")
    raise DataError(f"{place} has no {kind} {name}, but {listed(names)}.\nName one, as in {example}")


def _inside(folder: str, path: str) -> str:
    """Return a card's path in a folder. One that leaves it would have other files read."""
    if "//" in path or "::" in path or (path := posixpath.normpath(path)).startswith(("/", "..")):
        raise ValueError(f"{path} is outside the data set")
    return folder if path == "." else f"{folder}/{path}"


@contextmanager
def _empty_files(names: Sequence[str]) -> Iterator[str]:
    """Yield the address of a folder in memory that has a file of each name."""
    system, root = fsspec.filesystem("memory"), _MEMORY + uuid.uuid4().hex
    try:
        system.pipe({f"{root}/{name}": b"" for name in names})
        yield root
    finally:
        for name in names:
            system.rm_file(f"{root}/{name}")


@contextmanager
def _explained(place: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # YAML's, those of `datasets`, and any from a value of another type
        cause = re.sub(rf"{_MEMORY}\w+/?", "", first_line(error))
        raise DataError(
            f"{place}: its card or its files' names give no splits ({cause:.200}).\n"
            "Correct that, or name the files with a glob."
        ) from None
