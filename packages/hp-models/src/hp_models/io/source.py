"""A model's files, in a folder or on the Hub. Weights are fetched last, and only when asked for."""

import copy
import hashlib
import json
import re
import stat
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from hp_base import first_line
from hp_models.errors import ModelError
from hp_models.io import file_names
from hp_models.io.chat_templates import files_with_templates, templates_in
from hp_models.io.file_names import ADAPTER_CONFIG, ADAPTER_WEIGHT_FILES, CARD, LICENSE_FILES, SERVED_FILES
from hp_models.io.hub import CONFIG, HubCommit
from hp_models.io.prompt_defaults import PromptDefaults, read_system_prompt
from hp_models.io.quantized_files import CONFIG_KEYS, Quantization
from hp_models.io.saved_adapter import SavedAdapter


class ModelSource:
    """A pretrained model's config, tokenizer and weight files, from a folder or from one commit on the Hub.

    `folder` holds every file but the weights once this object is made. The attribute `revision` is the
    commit's hash, or None for a folder. If `name_or_path` is an adapter, that is `continued`, and all else is
    about its base. `quantization` is the scheme of a quantized checkpoint, which `config` does not mention.
    """

    def __init__(
        self, name_or_path: str, *, revision: str | None = None, trust_remote_code: bool = False
    ) -> None:
        self.name, self.trust_remote_code = name_or_path, trust_remote_code
        self.folder, self.revision = Path(name_or_path), revision
        self.continued: SavedAdapter | None = None
        if self._locate(name_or_path, revision):
            self.continued = SavedAdapter(self.name, self.revision, self._files_of_adapter())
            self._find(CARD)
            self._locate_base(self.continued)
        self.quantization = Quantization.of(self.name, self.read_json(CONFIG))
        names = (CONFIG, "tokenizer_config.json", *file_names.PROCESSOR_CONFIGS)
        configs = {name: self.read_json(name) if (self.folder / name).is_file() else {} for name in names}
        self._referenced_files = file_names.remote_code_files(configs.values(), self._find)
        self.config: PreTrainedConfig = self._load(AutoConfig, "config")
        for holder, key in product((self.config, self.config.get_text_config()), CONFIG_KEYS):
            vars(holder).pop(key, None)
        trusted = self.folder if trust_remote_code else None
        vocabulary = file_names.vocabulary_file_names(self.config, configs["tokenizer_config.json"], trusted)
        vocabulary += file_names.vocabularies_in_code(self._referenced_files)
        self._referenced_files += filter(None, map(self._find, vocabulary))

    @property
    def asked_for(self) -> tuple[str, str | None]:
        """The name and the commit of what `name_or_path` names, be it the model or an adapter."""
        return (self.continued or self).name, (self.continued or self).revision

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The model's own tokenizer, whose template is without the `prompt_defaults`.

        Change only a copy of it, so that the export can tell what changed.
        """
        config = copy.copy(self.config)
        if self._hub:
            # For some models, transformers corrects the tokenizer's class by the name on the Hub.
            config.name_or_path = self.name
        tokenizer: PreTrainedTokenizerBase = self._load(AutoTokenizer, "tokenizer", config=config)
        # With no files, some tokenizer classes come up with nothing but their special tokens.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise self._incomplete(
                f"{self.name} has no tokenizer files.", "Save the model's tokenizer into that folder"
            )
        PromptDefaults.take_from(tokenizer)
        return tokenizer

    @cached_property
    def continued_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The tokenizer that was saved with the continued adapter, if any. It may add to the model's."""
        adapter = self.continued
        if not (adapter and ((folder := adapter.files[0].parent) / "tokenizer_config.json").is_file()):
            return None
        tokenizer: PreTrainedTokenizerBase = self._load(
            AutoTokenizer, "adapter's tokenizer", folder, config=self.config
        )
        if not self.tokenizer.get_vocab().items() <= tokenizer.get_vocab().items():
            raise adapter.refusal(f"its tokenizer is not that of {self.name}")
        PromptDefaults.take_from(tokenizer)
        tokenizer.chat_template = tokenizer.chat_template or self.tokenizer.chat_template
        return tokenizer

    @property
    def stop_token_ids(self) -> tuple[int, ...]:
        """The tokens that `generate` stops on."""
        if (self.folder / "generation_config.json").is_file():
            stops = self.read_json("generation_config.json").get("eos_token_id")
        else:
            stops = self.config.get_text_config().to_dict().get("eos_token_id")
        return (stops,) if isinstance(stops, int) else tuple(stops or ())

    @property
    def adapter_stop_token_ids(self) -> tuple[int, ...]:
        """Those in the continued adapter's own generation_config.json, if it has one."""
        file = self.continued.files[0].with_name("generation_config.json") if self.continued else None
        stops = (
            GenerationConfig.from_pretrained(file.parent).eos_token_id if file and file.is_file() else None
        )
        return (stops,) if isinstance(stops, int) else tuple(stops or ())

    def prompt_defaults(self, adapter: Path | None = None) -> PromptDefaults:
        """Return the system prompt and the template variables that hp trained this model with, if it did.

        Those of the `adapter` in a folder, or of the continued one, take the place of its base's.
        """
        if adapter := adapter or (self.continued.files[0].parent if self.continued else None):
            own = stated_defaults(adapter)
            if own or any(templates_in(adapter)):
                return own
        # An earlier release's export has a system prompt only in its card.
        self._find(CARD)
        return stated_defaults(self.folder)

    @property
    def has_private_template(self) -> bool:
        """Whether not everybody may read the chat template, with any system prompt in it."""
        folder = self.continued.files[0].parent if self.continued else self.folder
        return not all(file.stat().st_mode & stat.S_IROTH for file in files_with_templates(folder))

    def system_prompt(self, adapter: Path | None = None) -> str | None:
        """Return the system prompt among the `prompt_defaults`."""
        return self.prompt_defaults(adapter).system

    @cached_property
    def weight_files(self) -> list[Path]:
        """The files that hold the weights. The first use downloads them."""
        explicit = self.read_json(CONFIG).get("transformers_weights")
        names = [explicit] if explicit else list(file_names.WEIGHT_FILES)
        if self._hub and self._hub.outage:
            names = [name for name in names if (self.folder / name).is_file()] or names
        for name in names:
            (file,) = self._find_weights([name])
            if file is None:
                continue
            if file.suffix != ".json":
                return [file]
            shards = sorted(set(self.read_json(name).get("weight_map", {}).values()))
            files = self._find_weights(shards)
            if None in files:
                missing = shards[files.index(None)]
                raise ModelError(f"{self.name} lacks {missing}, which {name} lists.\nCopy the model again.")
            return [file for file in files if file]
        raise ModelError(
            f"{self.name} has no {explicit or 'model.safetensors or pytorch_model.bin'}.\n"
            "Name a model with weights, or set model.from_scratch=true."
        )

    @cached_property
    def adapter_files(self) -> list[Path]:
        """The config and weights of an adapter beside the model's, if any. Set it to [] to ignore one."""
        if not self._find(ADAPTER_CONFIG):
            return []
        if self._hub:
            raise ModelError(
                f"{self.name} has both weights and an adapter, and transformers would load that adapter on "
                "another model's weights.\nDownload it into a folder, where the adapter is applied to these "
                f"weights. If they have it merged in already, remove {ADAPTER_CONFIG} there."
            )
        return self._files_of_adapter()

    def _files_of_adapter(self) -> list[Path]:
        if not (weights := next(filter(None, map(self._find, ADAPTER_WEIGHT_FILES)), None)):
            raise ModelError(
                f"{self.name} has {ADAPTER_CONFIG} and no {ADAPTER_WEIGHT_FILES[0]}.\n"
                f"Copy the model again, or move {ADAPTER_CONFIG} away to train without the adapter."
            )
        return [self.folder / ADAPTER_CONFIG, weights]

    def weights_digest(self) -> str:
        """Return a hash of the weight and adapter files' contents, wherever they lie."""
        files = [*self.weight_files, *self.adapter_files, *(self.continued.files if self.continued else ())]
        with ThreadPoolExecutor(8) as pool:
            return hashlib.sha256("".join(pool.map(_sha256, files)).encode()).hexdigest()

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the content of one of the model's JSON files."""
        try:
            return dict(json.loads((self.folder / name).read_text(encoding="utf-8")))
        except (OSError, ValueError, TypeError) as error:
            raise ModelError(
                f"{self.folder / name} cannot be read ({error}).\nCopy the model again."
            ) from None

    def served_files(self) -> list[Path]:
        """Return the files that an export copies, which are all that a server needs beside the weights."""
        hub = self._hub
        if hub and not self._has_licenses and hub.is_back():
            self._fetch_licenses(hub)
        patterns = (CONFIG, *SERVED_FILES, *LICENSE_FILES)
        matches = [file for pattern in patterns for file in self.folder.glob(pattern) if file.is_file()]
        return list(dict.fromkeys([*matches, *self._referenced_files]))

    def _locate(self, name: str, revision: str | None) -> bool:
        """Point this object at a folder or a commit, and return whether that holds only an adapter."""
        self.name, self.folder = name, Path(name).expanduser()
        self.revision = None
        self._hub: HubCommit | None = None
        self._has_licenses = False
        if self.folder.is_dir():
            return _check_folder(name, self.folder, revision)
        if self.folder.is_file() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise ModelError(
                f"{name}: no such model folder.\nGive a folder that holds config.json, or a name on the Hub."
            )
        hub = self._hub = HubCommit(name, revision)
        hub.fetch_all(file_names.matching(SERVED_FILES, hub.listing))
        self.folder, self.revision = hub.fetch_config().parent.absolute(), hub.sha
        self._fetch_licenses(hub)
        return hub.config == ADAPTER_CONFIG

    def _locate_base(self, adapter: SavedAdapter) -> None:
        base, revision = adapter.base
        try:
            if self._locate(base, None if Path(base).expanduser().is_dir() else revision):
                raise ModelError(f"{base} is an adapter too.")
        except ModelError as error:
            raise ModelError(
                f"{adapter.name} is an adapter, and its base does not load: {first_line(error)}\n"
                f"Correct base_model_name_or_path in {adapter.files[0]}."
            ) from None

    def _fetch_licenses(self, hub: HubCommit) -> None:
        """Download the licence files. Training does not read them, so a failure is only a warning."""
        try:
            hub.fetch_all(file_names.matching(LICENSE_FILES, hub.listing))
            self._has_licenses = hub.outage is None
        except ModelError as error:
            warnings.warn(f"{first_line(error)} An export lacks it as long as that lasts.", stacklevel=1)

    def _find(self, name: str) -> Path | None:
        found = self._hub.fetch(name) if self._hub else (self.folder / name).is_file()
        return self.folder / name if found else None

    def _find_weights(self, names: Sequence[str]) -> list[Path | None]:
        return self._hub.fetch_all(names, weights=True) if self._hub else list(map(self._find, names))

    def _load(self, auto: Any, what: str, folder: Path | None = None, **options: Any) -> Any:
        try:
            return auto.from_pretrained(
                folder or self.folder, trust_remote_code=self.trust_remote_code, **options
            )
        except Exception as error:  # Each family's classes raise their own.
            if "trust_remote_code" in str(error):
                raise ModelError(
                    f"{self.name} runs code of its own.\n"
                    "If you trust its authors, add model.trust_remote_code=true to the command."
                ) from None
            raise self._incomplete(
                f"the {what} of {self.name} does not load: {first_line(error)}",
                "Check its files, and that this version of transformers knows the model",
            ) from None

    def _incomplete(self, cause: str, fix: str) -> ModelError:
        """Return the error for a file that seems to be missing, which in an outage may just not be cached."""
        if self._hub and self._hub.outage:
            fix = f"Only cached files were used, since {self._hub.outage}. Run once with access to the Hub"
        return ModelError(f"{cause}\n{fix}.")


def stated_defaults(folder: Path) -> PromptDefaults:
    """Return the system prompt and the template variables that the files in a folder hold."""
    try:
        found = next(filter(None, (PromptDefaults.split(text)[0] for text in templates_in(folder))), None)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(
            f"the chat template in {folder} cannot be read ({error}).\nCopy the model again."
        ) from None
    return found or PromptDefaults(read_system_prompt(folder / CARD))


def _check_folder(name: str, folder: Path, revision: str | None) -> bool:
    """Refuse a folder that is no model and no adapter, and return whether it is an adapter."""
    if revision is not None:
        raise ModelError(f"model.revision is set, and {name} is a folder.\nRemove it.")
    has_weights = any((folder / file).is_file() for file in file_names.WEIGHT_FILES)
    if (folder / ADAPTER_CONFIG).is_file() and not has_weights:
        return True
    if not (folder / CONFIG).is_file():
        fix = "Name a whole model in transformers' format"
        if (folder / "model" / CONFIG).is_file():
            fix = f"Use {folder / 'model'}"
        raise ModelError(f"{name} has no config.json.\n{fix}.")
    return False


def _sha256(file: Path) -> str:
    # The Hub's cache links to a blob that is named by its hash, and that may be a link in turn.
    blob = file
    while blob.is_symlink():
        blob = blob.parent / blob.readlink()
        if blob.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", blob.name):
            return blob.name
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
