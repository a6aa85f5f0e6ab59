"""Telling a run's files from its user's, so that only the former are ever replaced or deleted."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from hp_trainer.checkpoint import checksums

ABNORMAL_RECORD = "abnormal_training_state.json"
ANSWERS = "a file of scored answers"
# How each of a run's single files begins, in every release. Exports have manifests instead.
_BEGINNINGS = {
    "run.json": rb'\{\s*"format_version": \d+,',
    "metrics.jsonl": rb'\{"step": \d+, "\w+/|\{"step": [^\n]*\Z',
    "held_out.jsonl": rb'\{"record": \d+, "file": ',
    "trained_prompts.npy": rb"(?s)\x93NUMPY.*\('turns', '<u8'\), \('system', ",
    "stream.json": rb'\{"format_version": \d+, "sources": \[\{"pin": ',
    "labels.json": rb'\{\s*"format_version": \d+,\s*"labels": ',
    "sweep.json": rb'\{\s*"format_version": \d+,\s*"settings": ',
    "answers.json": rb'\[\s*\{\s*"format_version": \d+,\s*"step": ',
    ANSWERS: rb'\{"format_version": \d+, "prompt": ',
    "scores.json": rb'\{\s*"format_version": \d+,\s*"records": ',
    "model_integration.json": rb'\{\s*"format_version": \d+,\s*"ok": ',
    ABNORMAL_RECORD: rb'\[\s*\{\s*"step": \d+,\s*"rank": \d+,\s*"metric": ',
}
_IN_CHECKPOINTS = re.compile(
    r"__\d+_\d+\.distcp|(__\d+)?\.metadata(\.tmp)?|"
    rf"(state\.json|{checksums.FILE})|\.(state|checksums)\.json\.draft"
)


def is_foreign(file: Path, kind: str | None = None, *, begins: bytes = b"") -> bool:
    """Return whether something is at this path that a run did not write as the file named `kind`.

    An algorithm's own file `begins` as the algorithm says.
    """
    if not file.is_file():
        return os.path.lexists(file)
    with file.open("rb") as stream:
        beginning = stream.read(200)
    return bool(beginning) and not re.match(begins or _BEGINNINGS[kind or file.name], beginning)


def checkpoint_files(folder: Path) -> Collection[Path]:
    """Return those of a folder's files that are part of a checkpoint, or of its draft."""
    return [file for file in folder.glob("*") if _IN_CHECKPOINTS.fullmatch(file.name) and not file.is_dir()]
