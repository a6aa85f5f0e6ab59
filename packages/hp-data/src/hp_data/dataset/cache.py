"""Tokenizes a source once for each content, tokenizer and settings, and memory-maps the result."""

import hashlib
import json
import os
import shutil
import sys
import zlib
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from filelock import FileLock
from numpy.typing import NDArray
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from hp_base import cache_root, private_cache, shows_bars
from hp_data.config import DataConfig
from hp_data.dataset.tokenizing import ARRAYS, Statistics, hash_of, stamp_of, tokenize
from hp_data.encoding.encoder import Flag
from hp_data.encoding.prompt_settings import PromptSettings
from hp_data.errors import DataError, as_data_error, listed
from hp_data.parsing.reading import refuse_stray_text
from hp_data.schema import Attachment, Origin, Sample
from hp_data.sources.cache import NO_ROOM, drafting
from hp_data.sources.limits import check_worth_holding
from hp_data.sources.locate import LocatedSource, locate

_LABELS = (Flag.LABELLED_GOOD, Flag.LABELLED_BAD)  # in the order of a pair's samples
_INDEX = ("records", "lengths", "prompts", "uses")  # the arrays that are checked when an entry is opened


class TokenStore:
    """One source's cached tokens. `records` has an entry for each record in file order, dropped ones too.

    `Statistics` describes the totals. A missing, damaged or stale entry raises OSError or ValueError.
    """

    def __init__(self, folder: Path, found: LocatedSource) -> None:
        self._summary_file = folder / "summary"
        checksum, _, text = self._summary_file.read_bytes().partition(b"\n")
        if int(checksum) != zlib.crc32(text):
            raise ValueError(f"{self._summary_file} is damaged")
        summary = json.loads(text)
        self.name, self.left_out = found.name, found.left_out
        self._origins = [part.origin for part in found.parts]
        self.part_names = [origin.file for origin in self._origins]
        self.shapes: dict[str, int] = summary["shapes"]
        self.unused_columns: list[str] = summary["unused_columns"]
        self.end_tokens: list[int] = summary["end_tokens"]
        self.learned_tokens: list[int] = summary["learned_tokens"]
        self.prompt_settings = PromptSettings(**summary["prompt_settings"])
        self.problems: list[str] = summary["problems"]
        self.off_prompt: str = summary["off_prompt"]
        self.warnings: dict[str, list[int]] = summary["warnings"]
        self.remarks: dict[str, int] = summary["remarks"]
        self.largest_token: int = summary["largest_token"]
        arrays = {name: _mapped(folder / name, ARRAYS[name], size) for name, size in summary["bytes"].items()}
        self.records, self.lengths, self.prompts, self.uses = (arrays[name] for name in _INDEX)
        # Tokens and weights are too many to check now; `samples` checks those that it reads.
        if _checksum(arrays[name] for name in _INDEX) != summary["checksum"]:
            raise ValueError(f"{folder} is damaged")
        self._tokens, self._weights = arrays["tokens"], arrays["weights"]
        self._first_sample, self._first_token = _starts(self.records["samples"]), _starts(self.lengths)
        self._media, self._first_byte = arrays["media"], _starts(arrays["media_sizes"])
        self.media: dict[tuple[str, int], int] = {(kind, slots): n for kind, slots, n in summary["media"]}
        with (folder / "media_files").open("rb") as files:
            if any(stamp_of(path) != stamp for path, stamp in map(json.loads, files)):
                raise ValueError("a medium has changed")

    def samples(self, index: int, *, record: int, source: int) -> list[Sample]:
        """Return the samples of the record at `index`, labelled with `record` and `source`."""
        offsets = self._first_token[self._first_sample[index] : self._first_sample[index + 1] + 1]
        ranges = map(slice, offsets[:-1], offsets[1:])
        arrays = ((np.array(self._tokens[at]), np.array(self._weights[at])) for at in ranges)
        samples = [Sample(tokens, weights, record, source) for tokens, weights in arrays]
        flags = Flag(int(self.records["flags"][index]))
        if labels := [flag == Flag.LABELLED_GOOD for flag in _LABELS if flag in flags]:
            samples = [replace(s, label=label) for s, label in zip(samples, labels, strict=False)]
        if len(self._media):
            first = int(self._first_sample[index])
            with suppress(ValueError, TypeError):  # the hash below reports any damage
                samples = [replace(s, media=self._attachments(first + n)) for n, s in enumerate(samples)]
        if hash_of(samples) != int(self.records["hash"][index]):
            with suppress(OSError):
                self._summary_file.unlink()
            raise DataError(
                f"the token cache in {self._summary_file.parent} is damaged.\n"
                "Start again, and it is made anew."
            )
        return samples

    def _attachments(self, sample: int) -> tuple[Attachment, ...]:
        stored = self._media[self._first_byte[sample] : self._first_byte[sample + 1]].tobytes()
        return tuple(Attachment(*fields) for fields in json.loads(stored))

    def origin(self, index: int) -> Origin:
        entry = self.records[index]
        return replace(self._origins[int(entry["part"])], line=int(entry["line"]), row=int(entry["row"]))


def open_store(
    address: str | LocatedSource, tokenizer: PreTrainedTokenizerBase, config: DataConfig, *, evaluation: bool
) -> TokenStore:
    """Open a source's entry in the cache, tokenizing the source first if there is none."""
    root = cache_root() / "tokens"
    with locate(address, evaluation=evaluation, old_rules=config.old_rules) as found:
        refuse_stray_text(found, config)
        if not (config.max_records or config.media or (found.selection and found.selection.stop)):
            check_worth_holding(found.name, sum(getattr(part, "size", 0) for part in found.parts), root.name)
        identities = [part.identity() for part in found.parts]
        # Media is looked for beside each file.
        media_folders = [str(part.origin.folder.absolute()) for part in found.parts] if config.media else []
        source = [*identities, *media_folders, str(found.evaluation), str(found.selection)]
        folder = root / _key(source, tokenizer, config)
        # The first try takes no lock, so that a cache on a read-only disk can be used.
        with suppress(OSError, ValueError):
            return TokenStore(folder, found)
        with as_data_error(OSError, f"the token cache in {root} cannot be written", NO_ROOM):
            private_cache(root.name)
            # Ranks and runs that race wait here for the first.
            with FileLock(folder.with_suffix(".lock")):
                with suppress(FileNotFoundError, ValueError):
                    return TokenStore(folder, found)
                shutil.rmtree(folder, ignore_errors=True)
                with drafting(folder) as draft:
                    _write(draft, found, tokenizer, config)
                    if identities != [part.identity() for part in found.parts]:
                        raise DataError(
                            f"{found.name} changed while it was read.\nStart again once it is written."
                        )
                return TokenStore(folder, found)


def _key(identities: list[str], tokenizer: PreTrainedTokenizerBase, config: DataConfig) -> str:
    """Return a digest of everything that decides the tokens."""
    if isinstance(tokenizer, PreTrainedTokenizerFast):
        # A call drops the padding and truncation that the backend came with, and the key must not move then.
        tokenizer("a")
        vocabulary: object = tokenizer.backend_tokenizer.to_str()
    else:
        vocabulary = [sorted(tokenizer.get_vocab().items()), tokenizer("a b\n")["input_ids"]]
    settings = vars(config) | dict.fromkeys(["eval_fraction", "deduplicate", "shuffle", "seed"])
    if "strftime_now" not in str(tokenizer.chat_template):
        settings["today"] = None
    described = [
        identities,
        vocabulary,
        type(tokenizer),
        tokenizer.special_tokens_map,
        tokenizer.chat_template,
        [vars(tokenizer).get(name) for name in ("split_special_tokens", "sanitize_control_tokens")],
    ]
    digest = hashlib.sha256(json.dumps([described, settings, transformers.__version__], default=str).encode())
    # The code is the format's version: a corrected reader must never meet its old results.
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:32]


def _write(
    folder: Path, found: LocatedSource, tokenizer: PreTrainedTokenizerBase, config: DataConfig
) -> None:
    """Tokenize the source into the files of a cache entry."""
    for name in (*ARRAYS, "summary"):
        (folder / name).touch(0o600)
    total = Statistics()
    progress = tqdm(
        desc="tokenizing", unit=" records", delay=2, leave=False, disable=not shows_bars(sys.stderr)
    )
    with progress, ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in ARRAYS}
        for arrays, statistics in tokenize(found, tokenizer, config):
            for name, data in arrays.items():
                files[name].write(data)
            total.add(statistics)
            progress.update(statistics.rows)
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())
        sizes = {name: file.tell() for name, file in files.items()}
    for role, count in total.absent_columns.items():
        if count == total.shapes.total():
            raise DataError(
                f"{found.name}: data.columns.{role} asks for {config.columns[role]!r}, which no record has.\n"
                f"Correct the name. The columns not used are {listed(sorted(total.unused_columns))}."
            )
    summary = vars(total) | {
        "prompt_settings": vars(total.prompt_settings),
        "media": [(*key, count) for key, count in total.media.items()],
        "bytes": sizes,
        "checksum": _checksum(_mapped(folder / name, ARRAYS[name], sizes[name]) for name in _INDEX),
    }
    text = json.dumps(summary, default=sorted).encode()
    (folder / "summary").write_bytes(b"%d\n%s" % (zlib.crc32(text), text))


def _checksum(arrays: Iterable[NDArray[Any]]) -> list[int]:
    return [zlib.crc32(array.view(np.uint8).data) for array in arrays]


def _starts(counts: NDArray[Any]) -> NDArray[np.int64]:
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=starts[1:])
    return starts


def _mapped(file: Path, dtype: np.dtype[Any], size: int) -> NDArray[Any]:
    if file.stat().st_size != size:
        raise ValueError(f"{file} was cut short")
    return np.asarray(np.memmap(file, dtype, mode="r")) if size else np.empty(0, dtype)
