"""The names of a model's files: those that transformers always looks for, and those that its files name."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from transformers import TOKENIZER_MAPPING, PreTrainedConfig

from hp_models._compat import get_class_from_dynamic_module, get_relative_imports, tokenizer_class_from_name

# These are in the order in which from_pretrained prefers them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
CARD = "README.md"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
PROCESSOR_CONFIGS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_OF_TOKENIZERS = (
    *("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "tiktoken.model", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
)
_OF_TEMPLATES = ("chat_template.jinja", "chat_template.json")
# Each pattern has its usual names, which are asked for whether or not the server lists them. A folder may
# hold the user's own files too, so any other file is taken only if the model's config or code names it.
SERVED_FILES: dict[str, tuple[str, ...]] = {
    **{n: (n,) for n in ("generation_config.json", *PROCESSOR_CONFIGS, *_OF_TOKENIZERS, *_OF_TEMPLATES)},
    "audio_tokenizer_config.json": (),
    "tokenizer.model.v[0-9]": (),  # Mistral's own library reads these two.
    "tokenizer.model.v[0-9]m[0-9]": (),
    "additional_chat_templates/*.jinja": tuple(
        f"additional_chat_templates/{name}.jinja" for name in ("tool_use", "rag")
    ),
}
LICENSE_FILES: dict[str, tuple[str, ...]] = {
    **{stem + end: (stem + end,) for stem in ("LICENSE", "NOTICE") for end in ("", ".txt", ".md")},
    **dict.fromkeys(("LICENSE-*", "LICENSE_MODEL*", "LICENSE_CODE*"), ()),
}


def matching(patterns: Mapping[str, tuple[str, ...]], listing: Collection[str]) -> set[str]:
    """Return the patterns' usual names, and the listed names that match a pattern."""
    listed = {n for n in listing for p in patterns if fnmatchcase(n, p) and n.count("/") == p.count("/")}
    return listed.union(*patterns.values())


def remote_code_files(configs: Iterable[Mapping[str, Any]], find: Callable[[str], Path | None]) -> list[Path]:
    """Return the modules that the configs' `auto_map`s name and those that they import, without running any.

    `find(name)` gives a file of the model, or None if it has none of that name.
    """
    # A reference with "--" is to another repository, which transformers fetches by itself.
    references = [ref for config in configs for ref in _class_references(config) if "--" not in ref]
    pending = [f"{reference.rpartition('.')[0]}.py" for reference in references]
    found: dict[str, Path | None] = {}
    while pending:
        if (name := pending.pop()) not in found and stays_inside(name):
            file = found[name] = find(name)
            imports = get_relative_imports(file) if file else []
            pending += [str(PurePosixPath(name).parent / f"{module}.py") for module in imports]
    return [file for file in found.values() if file]


def vocabularies_in_code(modules: Iterable[Path]) -> list[str]:
    """Return the vocabulary files that these modules name. A server may run code that this run did not."""
    pattern = rb"""["']([\w.-]+\.(?:model|tiktoken))["']"""
    return [name.decode() for module in modules for name in re.findall(pattern, module.read_bytes())]


def vocabulary_file_names(
    config: PreTrainedConfig, tokenizer_config: Mapping[str, Any], trusted_folder: Path | None
) -> list[str]:
    """Return the files that any class asks for that AutoTokenizer may choose for this model.

    A class of the model's own is imported only if `trusted_folder` is given, and from there.
    """
    declared = (tokenizer_config.get("tokenizer_class"), config.to_dict().get("tokenizer_class"))
    lookups: list[tuple[Callable[..., Any], Any]] = [(TOKENIZER_MAPPING.__getitem__, [type(config)])]
    lookups += [(tokenizer_class_from_name, [name.removesuffix("Fast")]) for name in declared if name]
    if trusted_folder:
        references = _class_references(tokenizer_config)
        lookups += [(get_class_from_dynamic_module, [ref, trusted_folder]) for ref in references]
    names = list(tokenizer_config.get("fast_tokenizer_files", ()))
    for lookup, arguments in lookups:
        # If a class that cannot be imported is the one that is needed, loading the tokenizer says so.
        with contextlib.suppress(Exception):
            names += lookup(*arguments).vocab_files_names.values()
    return [name for name in dict.fromkeys(names) if name and stays_inside(name)]


def stays_inside(name: str) -> bool:
    """Return whether a name that was read from a file is that of a file inside the same folder."""
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def _class_references(config: Mapping[str, Any]) -> list[str]:
    """Return each "module.Class" that a config names. Tokenizers have a pair, a slow and a fast one."""
    auto_map = config.get("auto_map") or {}
    entries = [*auto_map.values()] if isinstance(auto_map, dict) else [auto_map]
    entries += [pipeline.get("impl") for pipeline in (config.get("custom_pipelines") or {}).values()]
    return [ref for entry in entries for ref in ([entry] if isinstance(entry, str) else entry or ()) if ref]
