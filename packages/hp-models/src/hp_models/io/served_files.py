"""Copies the source's config and tokenizer files, and edits them only where training changed them.

Saving them through transformers would rewrite them in a form that older servers misread.
"""

import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from hp_models.architecture.families import Family
from hp_models.io.chat_templates import change_templates, edited, files_with_templates, replace_templates
from hp_models.io.prompt_defaults import PromptDefaults
from hp_models.io.quantized_files import CONFIG_KEYS
from hp_models.io.source import ModelSource

_CHAT = [{"role": role, "content": "a"} for role in ("system", "user", "assistant")]


@dataclass(frozen=True)
class TokenizerEdits:
    """How the trained model's tokenizer differs from the source's, as plain JSON values.

    Attributes:
        chat_template: The new template or templates, or None if they did not change.
        added_tokens: Each new token, as an entry of tokenizer.json's `added_tokens`.
        end_tokens: The ids of the tokens that the model learned to end its answers with.
        processor_files: The new settings in each of the processor's files that changed.
        system_prompt: The one that it was trained with, which the template assumes.
        template_kwargs: The variables that it was trained with, which the template assumes too.
        printed_tokens: The special tokens that it learned to write, and that decoding should not skip.
        private_prompt: Whether only their owner may read the files that hold the system prompt.
        scored_before: For a reward model, the pad token: its score is that of the last other token.
    """

    chat_template: str | dict[str, str] | None
    added_tokens: list[dict[str, Any]]
    eos_token: str | None
    eos_token_id: int | None
    end_tokens: list[int]
    processor_files: dict[str, Any] = field(default_factory=dict)
    system_prompt: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    printed_tokens: list[str] = field(default_factory=list)
    private_prompt: bool = False
    scored_before: int | None = None

    @classmethod
    def between(
        cls, before: PreTrainedTokenizerBase, after: PreTrainedTokenizerBase, end_tokens: Iterable[int] = ()
    ) -> "TokenizerEdits":
        """Return the edits that turn the tokenizer `before` into `after`."""
        known, new_eos = before.added_tokens_decoder, after.eos_token != before.eos_token
        added = [
            {"id": i} | token.__getstate__()
            for i, token in after.added_tokens_decoder.items()
            if i not in known
        ]
        return cls(
            chat_template=after.chat_template if after.chat_template != before.chat_template else None,
            added_tokens=added,
            eos_token=after.eos_token if new_eos else None,
            eos_token_id=after.eos_token_id if new_eos else None,
            end_tokens=sorted({*end_tokens, *([after.eos_token_id] if new_eos else [])}),
            printed_tokens=[
                token.content
                for i, token in after.added_tokens_decoder.items()
                if i in known and known[i].special and not token.special
            ],
        )

    @property
    def min_vocab_size(self) -> int:
        """The vocabulary size that the added tokens need."""
        return max((token["id"] + 1 for token in self.added_tokens), default=0)


def special_text_tokens(tokenizer: PreTrainedTokenizerBase, stops: Collection[int]) -> dict[int, str]:
    """Return the special tokens, by id, that have no role, end no answer, and are not the chat template's."""
    written = str(tokenizer.chat_template)
    for chat in (_CHAT, _CHAT[1:]):  # It may put a role's token together from pieces.
        with suppress(Exception):  # A template can raise anything.
            written += str(tokenizer.apply_chat_template(chat, tokenize=False))
    named = set(map(str, tokenizer.special_tokens_map.values()))
    return {
        number: token.content
        for number, token in tokenizer.added_tokens_decoder.items()
        if token.special and not (number in stops or token.content in named or token.content in written)
    }


def write_served_files(
    source: ModelSource, folder: Path, edits: TokenizerEdits, vocab_size: int, dtype: torch.dtype | None
) -> None:
    """Write all that a server needs beside the weights into `folder`."""
    for file in source.served_files():
        copy = folder / file.relative_to(source.folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        # The mode is the original's, less the umask.
        copy.touch(file.stat().st_mode & 0o666 | 0o600)
        shutil.copyfile(file, copy)
    edits = _with_end_token_as_eos(source, edits)
    with edited(folder / "config.json") as config:
        # The exported weights have the usual file names.
        config.pop("transformers_weights", None)
        text = config.get("text_config") or config
        for key in CONFIG_KEYS:  # They are decoded, too.
            config.pop(key, None)
            text.pop(key, None)
        if vocab_size != (source_size := Family.of(source.config).vocab_size):
            text["vocab_size"] = vocab_size
            loaded = vars(source.config.get_text_config(decoder=True))
            if loaded.get("vocab_size_per_layer_input") == source_size:
                text["vocab_size_per_layer_input"] = vocab_size
        if edits.eos_token_id is not None:
            text["eos_token_id"] = edits.eos_token_id
        if dtype is not None:
            for holder in (config, *(part for part in config.values() if isinstance(part, dict))):
                keys = [key for key in ("dtype", "torch_dtype") if key in holder]
                keys = keys or (["torch_dtype"] if holder is config else [])
                holder |= dict.fromkeys(keys, str(dtype).removeprefix("torch."))
    if missing := [token for token in edits.end_tokens if token not in source.stop_token_ids]:
        with edited(folder / "generation_config.json") as generation:
            if not generation:
                generation |= {
                    key: text[key] for key in ("bos_token_id", "pad_token_id") if text.get(key) is not None
                }
            generation["eos_token_id"] = [*missing, *source.stop_token_ids]
            # With this mark, transformers may take the stop tokens from config.json instead.
            generation.pop("_from_model_config", None)
    for name, content in edits.processor_files.items():
        with edited(folder / Path(name).name) as settings:
            settings |= content
    _edit_tokens(folder, edits)
    # With no tokenizer.json, the lists of special tokens may be all that adds them to the vocabulary.
    if edits.printed_tokens and (folder / "tokenizer.json").exists():
        _unmark_tokens(folder, edits.printed_tokens)
    if edits.chat_template is not None:
        replace_templates(folder, edits.chat_template)
    if defaults := PromptDefaults(edits.system_prompt, edits.template_kwargs):
        change_templates(folder, lambda template: defaults.put_into(template, source.tokenizer))
    else:
        change_templates(folder, lambda template: PromptDefaults.split(template)[1])
    for file in files_with_templates(folder) if edits.private_prompt else ():
        with suppress(OSError):  # Some file systems have no modes.
            file.chmod(0o600)


def _with_end_token_as_eos(source: ModelSource, edits: TokenizerEdits) -> TokenizerEdits:
    """Make a newly learned end token the EOS token, since llama.cpp reads no generation_config.json."""
    learned = [token for token in edits.end_tokens if token not in source.stop_token_ids]
    if edits.eos_token is not None or not learned:
        return edits
    tokenizer = source.tokenizer
    # An ordinary token would be split off otherwise as EOS, and a template may print the present one.
    added = {number: token.content for number, token in tokenizer.added_tokens_decoder.items()}
    added |= {token["id"]: token["content"] for token in edits.added_tokens}
    eos = next((token for token in learned if token in added), None)
    in_use = "eos_token" in str(edits.chat_template or tokenizer.chat_template)
    if eos is None or in_use or tokenizer.eos_token_id in learned:
        return edits
    return replace(edits, eos_token=added[eos], eos_token_id=eos)


def _edit_tokens(folder: Path, edits: TokenizerEdits) -> None:
    if edits.added_tokens:
        with edited(folder / "tokenizer.json", create=False) as tokenizer:
            tokenizer["added_tokens"] = [*tokenizer.get("added_tokens", []), *edits.added_tokens]
        # Beside a SentencePiece model, llama.cpp's converter does not read tokenizer.json.
        needed = (folder / "tokenizer.model").exists() or not (folder / "tokenizer.json").exists()
        with edited(folder / "added_tokens.json", create=needed) as added:
            added |= {token["content"]: token["id"] for token in edits.added_tokens}
        with edited(folder / "tokenizer_config.json") as config:
            for token in edits.added_tokens if "added_tokens_decoder" in config else ():
                entry = {key: value for key, value in token.items() if key != "id"}
                config["added_tokens_decoder"][str(token["id"])] = entry
    if edits.eos_token is not None:
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            with edited(folder / name, create=name == "tokenizer_config.json") as config:
                config["eos_token"] = edits.eos_token


def _unmark_tokens(folder: Path, tokens: Collection[str]) -> None:
    """Make special tokens ordinary added ones, which are tokenized alike and which decoding does not skip."""

    def content(token: Any) -> Any:
        return token["content"] if isinstance(token, dict) else token

    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        with edited(folder / name) as config:
            entries = [*config.get("added_tokens", ()), *config.get("added_tokens_decoder", {}).values()]
            for entry in (entry for entry in entries if entry["content"] in tokens):
                entry["special"] = False
            for key in ("additional_special_tokens", "extra_special_tokens"):
                if isinstance(config.get(key), list):
                    config[key] = [token for token in config[key] if content(token) not in tokens]
