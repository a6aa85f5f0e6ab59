"""A trained model as a folder that whatever served its source can serve."""

import shutil
from collections.abc import Callable, Collection
from pathlib import Path

import torch

from hp_models.served_files import TokenizerEdits, write_served_files
from hp_models.start import StartingWeights
from hp_models.tensor_files import write_safetensors


def export_model(
    start: StartingWeights,
    trained: Collection[str],
    read: Callable[[str], torch.Tensor],
    to: Path | None,
    *,
    edits: TokenizerEdits | None = None,
    dtype: torch.dtype | None = None,
) -> None:
    """Write the model to `to`, replacing what is there once the new folder is whole.

    `read(name)` gives a trained parameter, whole. Where that is a collective, the other ranks call
    this too, with `to=None`. Each tensor keeps the source's type unless `dtype` is given.
    """
    tensors = start.as_in_source(trained, read, dtype)
    if to is None:
        for _ in tensors:
            pass
        return
    to = to.resolve()
    draft, old = (to.with_name(f".{to.name}.{state}") for state in ("draft", "old"))
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        write_safetensors(tensors, draft)
        edits = edits or TokenizerEdits(None, [], None, None, [])
        write_served_files(start.source, draft, edits, start.vocab_size, dtype)
        if to.exists():
            shutil.rmtree(old, ignore_errors=True)
            to.rename(old)
        draft.rename(to)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
