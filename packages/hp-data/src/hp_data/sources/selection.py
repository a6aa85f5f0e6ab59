"""The subset, split and slice that end an address, as in `owner/name?subset=main&split=train[:20%]`."""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from hp_data.errors import DataError
from hp_data.sources.splits import is_training
from hp_data.wording import listed

DEFAULT_SUBSET = "default"
_QUERY = re.compile(r"(.*?)\?(\w+=[^/]*)")
_SPLIT = re.compile(r"([\w.-]+)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")
_HELD_OUT = ("validation", "test")


class Selection(NamedTuple):
    """What is read of a data set. The slice's ends are as they were written: `100`, `-5`, `20%` or empty."""

    subset: str | None = None
    split: str | None = None
    start: str = ""
    stop: str = ""

    def rows(self, count: Callable[[], int]) -> slice:
        """Return the slice in rows. `count` is called only for a share, or a place from the end."""
        ends = (self.start, self.stop)
        if all(end.isdecimal() or not end for end in ends):
            return slice(int(self.start or 0), int(self.stop) if self.stop else None)
        total = count()
        places = (
            round(int(e[:-1]) * total / 100) if e.endswith("%") else int(e) if e else None for e in ends
        )
        return slice(*slice(*places).indices(total)[:2])


def split_address(address: str) -> tuple[str, Selection | None]:
    """Return an address of the Hub or of this machine without its query, and what that selects."""
    if not (found := _QUERY.fullmatch(address)):
        return address, None
    pairs = [part.partition("=")[::2] for part in found[2].split("&")]
    given = dict(pairs)
    split = _SPLIT.fullmatch(given.get("split", "train"))
    if not split or len(given) < len(pairs) or given.keys() - {"subset", "split"} or not all(given.values()):
        raise DataError(
            f"{address}: hp does not understand ?{found[2]}.\n"
            f"Write {found[1]}?subset=NAME&split=NAME, or either alone. A split may end on a slice, as "
            "train[:1000] or train[10%:] do. To join splits, list each as a source."
        )
    name = split[1] if "split" in given else None
    return found[1], Selection(given.get("subset"), name, split[2] or "", split[3] or "")


def selected_files(
    place: str, names: Sequence[str], wanted: Selection, card: Callable[[], bytes], *, evaluation: bool
) -> list[str]:
    """Return the data files of a subset's split, as the data set's card lists them or else by their names."""
    if subsets := _listed_in_card(place, card()):
        subset = wanted.subset or DEFAULT_SUBSET
        splits = subsets[_one_of(place, "subset", subset, list(subsets))]
        split = wanted.split or _usual_split(list(splits), evaluation)
        patterns = splits[_one_of(f"{place}?subset={subset}", "split", split, list(splits))]
        files = [name for name in names if any(_matches(name, pattern) for pattern in patterns)]
        if not files:
            raise DataError(f"{place} has no data files like {listed(patterns)}.\nName its files instead.")
        return files
    folders = sorted({name.partition("/")[0] for name in names if "/" in name})
    folders = [folder for folder in folders if is_training(folder) is None]
    if wanted.subset not in (None, DEFAULT_SUBSET) or len(folders) > 1:
        subset = _one_of(place, "subset", wanted.subset or DEFAULT_SUBSET, folders)
        names = [name for name in names if name.startswith(f"{subset}/")]
    by_split: dict[str, list[str]] = {}
    for name in names:
        by_split.setdefault(_split_in(name, wanted.split), []).append(name)
    if len(by_split) > 1:
        by_split.pop("", None)
    by_split = {split or "train": files for split, files in by_split.items()}
    return by_split[
        _one_of(place, "split", wanted.split or _usual_split(list(by_split), evaluation), list(by_split))
    ]


def _listed_in_card(place: str, card: bytes) -> dict[str, dict[str, list[str]]]:
    """Return the file patterns of each subset and split in a README's `configs`."""
    from huggingface_hub import DatasetCard

    subsets: dict[str, dict[str, list[str]]] = {}
    try:
        text = card.decode("utf-8-sig")
        configs = (DatasetCard(text).data.get("configs") or []) if text.startswith("---") else []
        for config in configs:
            if not (entries := config.get("data_files")):
                return {}
            entries = entries if isinstance(entries, list) else [entries]
            folder, splits = config.get("data_dir"), dict[str, list[str]]()
            for entry in entries:
                split, paths = ("train", entry) if isinstance(entry, str) else (entry["split"], entry["path"])
                for path in [paths] if isinstance(paths, str) else paths:
                    splits.setdefault(str(split), []).append(f"{folder}/{path}" if folder else path)
            subsets[str(config["config_name"])] = splits
            if config.get("default") or len(configs) == 1:
                subsets[DEFAULT_SUBSET] = splits
    except Exception as error:  # YAML's errors, and any from a value of another type
        raise DataError(
            f"{place}: the configs in its README.md cannot be read ({type(error).__name__}).\n"
            "Name its files instead, as in hf://datasets/OWNER/NAME/data/train-*."
        ) from None
    return subsets


def _matches(name: str, pattern: str) -> bool:
    pattern = pattern.removeprefix("./")
    if "**" in pattern:
        return fnmatchcase(name, pattern.replace("**/", "*"))
    return name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)


def _split_in(name: str, wanted: str | None) -> str:
    """Return the split that a file's name gives, or an empty string."""
    if shard := re.search(r"([\w.]+)-\d{5}-of-\d{5}[^/]*$", name):
        return shard[1]
    parts = [part.partition(".")[0] for part in name.split("/")]
    if wanted in parts:
        return str(wanted)
    if (training := is_training(name)) is None:
        return ""
    return "train" if training else "test" if "test" in name.lower() else "validation"


def _usual_split(splits: list[str], evaluation: bool) -> str:
    return next((split for split in _HELD_OUT if evaluation and split in splits), "train")


def _one_of(place: str, kind: str, name: str, names: list[str]) -> str:
    if name in names:
        return name
    if not names:
        raise DataError(f"{place} has no {kind}s.\nRemove {kind}={name}.")
    example = f"{place}{'&' if '?' in place else '?'}{kind}={names[0]}"
    raise DataError(f"{place} has no {kind} {name}, but {listed(names)}.\nName one, as in '{example}'.")
