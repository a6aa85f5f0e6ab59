"""A model's files, in a folder or on the Hub. Weights are fetched last, and only when asked for."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from huggingface_hub.utils.tqdm import tqdm
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from hp_models.errors import ModelError, first_line

# All that a server needs beside the weights.
SERVED_FILES = (
    "config.json",
    "generation_config.json",
    "*processor_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "tekken.json",
    "*.model",
    "*.tiktoken",
    "chat_template.*",
    "additional_chat_templates/*",
    "*.py",
    "LICENSE*",
    "NOTICE*",
)
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class ModelSource:
    """`revision` is the Hub commit in use, or None for a folder."""

    def __init__(
        self, name_or_path: str, *, revision: str | None = None, trust_remote_code: bool = False
    ) -> None:
        self.name, self.trust_remote_code = name_or_path, trust_remote_code
        self.folder, self.revision = Path(name_or_path).expanduser(), None
        if not self.folder.is_dir():
            self.folder = _fetch_small_files(name_or_path, revision)
            self.revision = self.folder.name
        elif revision is not None:
            raise ModelError(f"model.revision is set, and {name_or_path} is a folder.\nRemove it.")
        if not (self.folder / "config.json").is_file():
            inner = self.folder / "model"
            fix = (
                f"Use {inner}"
                if (inner / "config.json").is_file()
                else "Name a whole model in transformers' format"
            )
            raise ModelError(f"{name_or_path} has no config.json.\n{fix}.")
        self.config: PreTrainedConfig = self._load(AutoConfig, "config")
        settings = self.read_json("config.json")
        for holder in (settings, settings.get("text_config") or {}):
            if quantization := holder.get("quantization_config") or holder.get("quantization"):
                method = quantization.get("quant_method") or (
                    "bitsandbytes" if "load_in_4bit" in quantization else "?"
                )
                raise ModelError(
                    f"{name_or_path} is quantized ({method}), and training needs exact weights.\n"
                    "Use the model that it was made from, or a dequantized copy."
                )

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """As the source has it. Change a copy, so that the export can tell what changed."""
        tokenizer: PreTrainedTokenizerBase = self._load(AutoTokenizer, "tokenizer")
        # With no files, some tokenizer classes come up with nothing but their special tokens.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise ModelError(
                f"{self.name} has no tokenizer files.\nSave the model's tokenizer into that folder."
            )
        return tokenizer

    @property
    def stop_token_ids(self) -> tuple[int, ...]:
        """What `generate` stops on."""
        if (self.folder / "generation_config.json").is_file():
            stops = self.read_json("generation_config.json").get("eos_token_id")
        else:
            stops = self.config.get_text_config().to_dict().get("eos_token_id")
        return (stops,) if isinstance(stops, int) else tuple(stops or ())

    @cached_property
    def weight_files(self) -> list[Path]:
        for name in _WEIGHT_FILES:
            if file := self._file(name):
                if file.suffix != ".json":
                    return [file]
                shards = sorted(set(self.read_json(name).get("weight_map", {}).values()))
                with ThreadPoolExecutor(4) as pool:
                    files = dict(zip(shards, pool.map(self._file, shards), strict=True))
                if missing := [shard for shard, found in files.items() if found is None]:
                    raise ModelError(
                        f"{self.name} lacks {missing[0]}, which {name} lists.\nCopy the model again."
                    )
                return [found for found in files.values() if found]
        raise ModelError(
            f"{self.name} has no model.safetensors or pytorch_model.bin.\n"
            "Name a model with weights, or set model.from_scratch=true."
        )

    def weights_digest(self) -> str:
        """The same for the same files, wherever they lie."""
        with ThreadPoolExecutor(8) as pool:
            return hashlib.sha256("".join(pool.map(_sha256, self.weight_files)).encode()).hexdigest()

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / name).read_text(encoding="utf-8")))
        except (OSError, ValueError, TypeError) as error:
            raise ModelError(
                f"{self.folder / name} cannot be read ({error}).\nCopy the model again."
            ) from None

    def _load(self, auto: Any, what: str) -> Any:
        try:
            return auto.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)
        except Exception as error:  # each family's classes raise their own
            if "trust_remote_code" in str(error):
                raise ModelError(
                    f"{self.name} runs code of its own.\n"
                    "If you trust its authors, set model.trust_remote_code=true."
                ) from None
            raise ModelError(
                f"the {what} of {self.name} does not load: {first_line(error)}\n"
                "Check its files, and that this version of transformers knows the model."
            ) from None

    def _file(self, name: str) -> Path | None:
        if (self.folder / name).is_file():
            return self.folder / name
        if self.revision is None:
            return None
        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        except Exception as error:  # the Hub's, the network's or the disk's
            if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
                return None
            raise ModelError(
                f"{name} of {self.name} cannot be downloaded ({first_line(error)}).\n"
                "Check the network and the disk."
            ) from None


class _NoBar(tqdm):
    """For a few small files, which are mostly there already."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]


def _fetch_small_files(name: str, revision: str | None) -> Path:
    if Path(name).is_file() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise ModelError(
            f"{name}: no such model folder.\nGive a folder that holds config.json, or a name on the Hub."
        )
    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=[*SERVED_FILES, "*.index.json"], tqdm_class=_NoBar
            )
        )
    except Exception as error:  # the Hub's, the network's or the disk's
        at = f" at revision {revision}" if revision else ""
        raise ModelError(
            f"{name} is no folder, and cannot be had from the Hub{at} ({type(error).__name__}).\n"
            "Check the name and the network. A gated or private model needs `hf auth login`."
        ) from None


def _sha256(file: Path) -> str:
    blob = file.resolve()
    # The Hub's cache names a large file by its hash.
    if blob.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", blob.name):
        return blob.name
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
