"""Finds the files on which a run from before reader version 3 was trained, so that it can resume."""

import re
from collections.abc import Sequence

from hp_data.sources.selection import DEFAULT_SUBSET, FileRequest, Selection, is_training


def files_of_an_old_run(names: Sequence[str], card: str, request: FileRequest) -> list[str]:
    """Return the files that were chosen by their names, or none if the card chose, as it still does."""
    from huggingface_hub import DatasetCard

    wanted, evaluation = request.selection or Selection(), request.evaluation
    if card and all(config.get("data_files") for config in DatasetCard(card).data.get("configs") or []):
        return []
    if wanted.subset not in (None, DEFAULT_SUBSET):
        names = [name for name in names if name.startswith(f"{wanted.subset}/")]
    splits: dict[str, list[str]] = {}
    for name in names:
        splits.setdefault(_split_in(name, wanted.split), []).append(name)
    if list(splits) == [""]:
        splits = {"train": splits[""]}
    usual = next((split for split in ("validation", "test") if evaluation and split in splits), "train")
    return splits.get(wanted.split or usual, [])


def _split_in(name: str, wanted: str | None) -> str:
    if shard := re.search(r"([\w.]+)-\d{5}-of-\d{5}[^/]*$", name):
        return shard[1]
    if wanted and wanted in (part.partition(".")[0] for part in name.split("/")):
        return wanted
    if (training := is_training(name)) is None:
        return ""
    return "train" if training else "test" if "test" in name.lower() else "validation"
