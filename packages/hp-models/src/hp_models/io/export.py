"""Exports a trained model as a folder that any server of the source model can serve."""

import json
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from hp_models.adapters.lora import Adapter
from hp_models.features.mtp import MTP_PREFIX
from hp_models.io.loader import PretrainedLoader
from hp_models.io.served_files import TokenizerEdits, write_served_files
from hp_models.io.tensor_files import write_safetensors

_MTP_FORMAT_VERSION = 1


def export_model(
    start: PretrainedLoader,
    trained: Collection[str],
    read: Callable[[str], torch.Tensor],
    to: Path | None,
    *,
    edits: TokenizerEdits | None = None,
    dtype: torch.dtype | None = None,
    adapter: Adapter | None = None,
    beside: Path | None = None,
    computed_in: torch.dtype = torch.float32,
) -> None:
    """Write the model to `to`, replacing what is there once the new folder is whole.

    `read(name)` gives a trained parameter in full. Where that is a collective, the other ranks call this too,
    with `to=None`. Each tensor keeps the source's dtype unless `dtype` is given. The `adapter` of a
    `ModelWithLoss` is merged in. It and any MTP modules also get folders of their own in `beside`, which is
    `to` by default. `computed_in` is the dtype of training, which decides how weights are rounded to bf16.
    """
    adapter_weights = adapter.read_trained(read) if adapter else {}
    mtp_weights = {name: read(name) for name in trained if name.startswith(f"{MTP_PREFIX}.")}
    merged = partial(adapter.merged, adapter_weights) if adapter else None
    tensors = start.as_in_source(trained, read, dtype, merged, computed_in)
    if to is None:
        for _ in tensors:
            pass
        return
    edits = edits or TokenizerEdits(None, [], None, None, [])
    with _replacing(to) as draft:
        write_safetensors(tensors, draft)
        write_served_files(start.source, draft, edits, start.vocab_size, dtype)
        if adapter:
            with _replacing((beside or draft) / "adapter") as folder:
                write_served_files(start.source, folder, edits, start.vocab_size, dtype)
                # With a config, transformers would take the folder for a whole model.
                (folder / "config.json").unlink()
                state = adapter.peft_state_dict(adapter_weights, start.value)
                write_safetensors(state.items(), folder, shard_bytes=1 << 62, stem="adapter_model")
                source = start.source
                base_model = source.name if source.revision else str(source.folder.absolute())
                adapter.save_peft_config(folder, base_model, source.revision)
        if mtp_weights:
            with _replacing((beside or draft) / MTP_PREFIX) as folder:
                cast = {
                    n: t if start.stays_in_fp32(n) else t.to(dtype or t.dtype) for n, t in mtp_weights.items()
                }
                write_safetensors(cast.items(), folder)
                described = {
                    "format_version": _MTP_FORMAT_VERSION,
                    "depth": len({n.split(".")[1] for n in mtp_weights}),
                }
                (folder / "mtp_config.json").write_text(json.dumps(described) + "\n", encoding="utf-8")


@contextmanager
def _replacing(folder: Path) -> Iterator[Path]:
    """Yield a draft folder, which takes the place of `folder` if the block ends without an error."""
    folder = folder.resolve()
    draft, old = (folder.with_name(f".{folder.name}.{state}") for state in ("draft", "old"))
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        if folder.exists():
            shutil.rmtree(old, ignore_errors=True)
            folder.rename(old)
        draft.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
