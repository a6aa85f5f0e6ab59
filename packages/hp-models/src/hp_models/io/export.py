"""Exports a trained model as a folder that any server of the source model can serve."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from hp_mesh import release_freed_memory
from hp_models.adapters.lora import Adapter
from hp_models.architecture.modules import SCORE_WEIGHT
from hp_models.features.mtp import MTP_PREFIX
from hp_models.io.classifier import describe_classifier, with_score
from hp_models.io.file_names import SERVED_FILES, matching
from hp_models.io.loader import PretrainedLoader
from hp_models.io.model_card import CardContent, write_card
from hp_models.io.output_folder import OutputFolder
from hp_models.io.saved_adapter import BASE_QUANTIZATION
from hp_models.io.served_files import TokenizerEdits, write_served_files
from hp_models.io.tensor_files import write_safetensors

_MTP_FORMAT_VERSION = 1
_SMALL_SHARD_BYTES = 1 << 28
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


def export_model(
    start: PretrainedLoader,
    trained: Collection[str],
    read: Callable[[str], torch.Tensor],
    to: Path | None,
    *,
    edits: TokenizerEdits | None = None,
    card: CardContent | None = None,
    dtype: torch.dtype | None = None,
    adapter: Adapter | None = None,
    beside: Path | None = None,
    dithered: Collection[str] = (),
    open_folder: Callable[[Path], OutputFolder] | None = None,
) -> None:
    """Write the model to `to`, in place of any model there, once the new files are whole. Other files stay.

    `read(name)` gives a trained parameter in full. Where that is a collective, the other ranks call this too,
    with `to=None`. Each tensor keeps the source's dtype unless `dtype` is given. The `adapter` of a
    `ModelWithLoss` is merged in. It and any MTP modules also get folders of their own in `beside`, which is
    `to` by default. `dithered` names the parameters that began as `dither` gives them.
    `open_folder` gives each folder a manifest, so that only an earlier export is replaced. The model and the
    adapter each get `card` as their README.md, unless the user has one there.
    """
    adapter_weights = adapter.read_trained(read) if adapter else {}
    mtp_weights = {name: read(name) for name in trained if name.startswith(f"{MTP_PREFIX}.")}
    merged = partial(adapter.merged, adapter_weights) if adapter else None
    tensors = start.as_in_source(trained, read, dtype, merged, dithered)
    if scores := SCORE_WEIGHT in trained:
        tensors = with_score(tensors, read(SCORE_WEIGHT), start)
    if to is None:
        for _ in tensors:
            pass
        return
    edits = edits or TokenizerEdits(None, [], None, None, [])
    # With no manifest, an earlier model's tokenizer files are known only by their names.
    open_folder = open_folder or partial(OutputFolder, assumed=matching(SERVED_FILES, ()))
    with ExitStack() as drafts:

        def begin(path: Path) -> Path:
            return drafts.enter_context(open_folder(path).writing())

        draft = begin(to)
        if card:
            write_card(draft, card.text(start.source.config.model_type, scores=scores))

        def own_folder(name: str) -> Path:
            if beside:
                return begin(beside / name)
            (draft / name).mkdir()
            return draft / name

        # A model that is quantized to fit may leave no room for a shard of the usual size.
        if start.formats:
            write_safetensors(_releasing_memory(tensors), draft, _SMALL_SHARD_BYTES)
        else:
            write_safetensors(tensors, draft)
        write_served_files(start.source, draft, edits, start.vocab_size, dtype)
        if scores:
            describe_classifier(start.source, draft, edits)
        # On a source with an adapter of its own, peft would put the new one in that one's place.
        if adapter and not start.merges_adapter:
            write_served_files(start.source, folder := own_folder("adapter"), edits, start.vocab_size, dtype)
            if scores:
                describe_classifier(start.source, folder, edits)
            # With a config, transformers would take the folder for a whole model.
            (folder / "config.json").unlink()
            state = adapter.peft_state_dict(adapter_weights, start.value)
            noted = {BASE_QUANTIZATION: "nf4"} if start.quantizes else {}
            write_safetensors(state.items(), folder, 1 << 62, "adapter_model", noted)
            source = start.source
            base_model = source.name if source.revision else str(source.folder.absolute())
            adapter.save_peft_config(folder, base_model, source.revision)
            if card:
                write_card(folder, card.text(source.config.model_type, adapter=True, scores=scores))
        if mtp_weights:
            folder = own_folder(MTP_PREFIX)
            cast = {
                n: t if start.stays_in_fp32(n) else t.to(dtype or t.dtype) for n, t in mtp_weights.items()
            }
            write_safetensors(cast.items(), folder)
            depth = len({name.split(".")[1] for name in mtp_weights})
            described = {"format_version": _MTP_FORMAT_VERSION, "depth": depth}
            (folder / "mtp_config.json").write_text(json.dumps(described) + "\n", encoding="utf-8")


def write_adapter(folder: Path, adapter: Adapter, trained: Mapping[str, torch.Tensor], base: str) -> None:
    """Write only the `ADAPTER_FILES`, for an adapter that has no token rows and no whole modules."""
    state = adapter.peft_state_dict(trained, trained.__getitem__)
    write_safetensors(state.items(), folder, 1 << 62, "adapter_model")
    adapter.save_peft_config(folder, base, None)


def _releasing_memory(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Give back what decoding and merging each tensor has freed, since the next one's file is mapped too."""
    for named in tensors:
        release_freed_memory()
        yield named
