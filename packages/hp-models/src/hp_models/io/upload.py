"""What an upload of an export sends and deletes, and what its owner should know first."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from hp_models.errors import ModelError
from hp_models.io.export_files import GGUF, MODELFILE, export_files, read_config, without_local_paths
from hp_models.io.file_names import ADAPTER_CONFIG, CARD, SERVED_FILES, matching
from hp_models.io.hub import CONFIG
from hp_models.io.hub_repository import HubRepository
from hp_models.io.model_card import CardContent, unedited_card
from hp_models.io.output_folder import OutputFolder
from hp_models.io.prompt_defaults import read_system_prompt
from hp_models.io.source import stated_defaults

_WEIGHTS = re.compile(r"(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")


@dataclass(frozen=True)
class Upload:
    """The files to add by name, the repository's files to delete, and notes for the export's owner."""

    add: dict[str, Path | bytes]
    delete: list[str]
    notes: list[str]

    @classmethod
    def plan(
        cls, export: OutputFolder, repository: HubRepository, card: CardContent | None = None
    ) -> "Upload":
        """Plan the upload of an export. A model's `card` is sent if it has no README.md."""
        folder, there = export.path, repository.files or set()
        names = export_files(folder, export.listed())
        for own, other, kind in ((CONFIG, ADAPTER_CONFIG, "an adapter"), (ADAPTER_CONFIG, CONFIG, "a model")):
            if own in names and other in there:
                raise ModelError(
                    f"{repository.url} holds {kind}, and transformers would load the two as one.\n"
                    "Give another name."
                )
        add: dict[str, Path | bytes] = {name: folder / name for name in names}
        notes = _notes_on_prompts(folder, names)
        for name in names:
            if content := without_local_paths(folder, name):
                add[name] = content
                rest = ", so whoever loads the adapter must name its base" if name == ADAPTER_CONFIG else ""
                notes.append(f"{name} is sent without the local path in it{rest}")
        if card and CARD not in names:
            add[CARD] = card.text(read_config(folder / CONFIG).get("model_type", "")).encode()
        if CARD not in add:
            notes.append("the export has no model card; push its run for one")
        elif read_system_prompt(folder / CARD):  # It cannot be replaced, since no other file has that prompt.
            notes.append(
                f"an earlier release's {CARD} shows the system prompt on the front page. "
                "A new export has it only in the chat template"
            )
        elif CARD in names and not unedited_card(folder):
            notes.append(f"your own {CARD} is sent as it is, as the front page")
        elif repository.has_own_card():
            del add[CARD]
            notes.append(f"the repository's own {CARD} stays, with any scores in it. Delete it to get hp's")
        return cls(add, [] if GGUF in names else sorted(_model_files(there) - set(names)), notes)


def _model_files(names: set[str]) -> set[str]:
    """Return the names that transformers would read as a part of any model beside them."""
    return set(filter(_WEIGHTS.fullmatch, names)) | (matching(SERVED_FILES, names) & names)


def _notes_on_prompts(folder: Path, names: Collection[str]) -> list[str]:
    if GGUF in names:
        if MODELFILE in names and b"\nSYSTEM " in (folder / MODELFILE).read_bytes():
            return [f"{GGUF} and the {MODELFILE} hold the system prompt, and any template variables"]
        return [f"the chat template in {GGUF} holds any system prompt and variables that it was trained with"]
    defaults = stated_defaults(folder)
    held = {"the system prompt": defaults.system, "the template variables": defaults.variables}
    return [
        f"whoever gets the model can read {what} that it was trained with"
        for what, value in held.items()
        if value
    ]
