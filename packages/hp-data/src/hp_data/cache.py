"""A source's tokens on disk: made once for each content, tokenizer and settings, then memory-mapped."""

import hashlib
import json
import os
import shutil
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from filelock import FileLock
from numpy.typing import NDArray
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from hp_data.config import DataConfig
from hp_data.errors import DataError
from hp_data.records import Origin
from hp_data.samples import Sample
from hp_data.sources.locate import Found, locate
from hp_data.tokenizing import ARRAYS, tokenize


class TokenStore:
    """One source's records, in file order. `records` has an entry for each, dropped ones too."""

    def __init__(self, folder: Path, found: Found) -> None:
        summary = json.loads((folder / "summary.json").read_text(encoding="utf-8"))
        self.part_names, self.left_out = [part.name for part in found.parts], found.left_out
        self.shapes: dict[str, int] = summary["shapes"]
        self.unused_columns: list[str] = summary["unused_columns"]
        self.end_tokens: list[int] = summary["end_tokens"]
        self.problems: list[str] = summary["problems"]
        self.largest_token: int = summary["largest_token"]
        arrays = {
            name: _mapped(folder / name, dtype, summary["bytes"][name]) for name, dtype in ARRAYS.items()
        }
        self.records, self.lengths = arrays["records"], arrays["lengths"]
        self._tokens, self._weights = arrays["tokens"], arrays["weights"]
        self._first_sample = np.concatenate([[0], np.cumsum(self.records["samples"], dtype=np.int64)])
        self._first_token = np.concatenate([[0], np.cumsum(self.lengths, dtype=np.int64)])

    def samples(self, index: int, *, record: int, source: int) -> list[Sample]:
        bounds = self._first_token[self._first_sample[index] : self._first_sample[index + 1] + 1]
        ranges = map(slice, bounds[:-1], bounds[1:])
        return [
            Sample(np.array(self._tokens[at]), np.array(self._weights[at]), record, source) for at in ranges
        ]

    def origin(self, index: int) -> Origin:
        entry = self.records[index]
        return Origin(self.part_names[entry["part"]], int(entry["line"]), int(entry["row"]))


def open_store(
    address: str, tokenizer: PreTrainedTokenizerBase, config: DataConfig, *, evaluation: bool
) -> TokenStore:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hp"
    root = Path(os.environ.get("HP_CACHE") or base) / "tokens"
    with locate(address, evaluation=evaluation) as found:
        identities = [part.identity() for part in found.parts]
        folder = root / _key(identities, tokenizer, config)
        try:
            root.mkdir(parents=True, exist_ok=True)
            # Ranks and runs that race wait here for the first.
            with FileLock(folder.with_suffix(".lock")):
                try:
                    return TokenStore(folder, found)
                except (FileNotFoundError, ValueError):
                    shutil.rmtree(folder, ignore_errors=True)
                draft = folder.with_suffix(".draft")
                try:
                    _write(draft, found, tokenizer, config)
                    if identities != [part.identity() for part in found.parts]:
                        raise DataError(
                            f"{address} changed while it was read.\nStart again once it is written."
                        )
                    draft.rename(folder)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
                return TokenStore(folder, found)
        except OSError as error:
            raise DataError(
                f"the token cache in {root} cannot be written ({error}).\nSet HP_CACHE to a folder with room."
            ) from None


def _key(identities: list[str], tokenizer: PreTrainedTokenizerBase, config: DataConfig) -> str:
    if isinstance(tokenizer, PreTrainedTokenizerFast):
        vocabulary: object = tokenizer.backend_tokenizer.to_str()
    else:
        vocabulary = [sorted(tokenizer.get_vocab().items()), tokenizer("a b\n")["input_ids"]]
    settings = vars(config) | {"eval_fraction": None, "shuffle": None, "seed": None}
    if "strftime_now" not in str(tokenizer.chat_template):
        settings["today"] = None
    described = [
        identities,
        vocabulary,
        type(tokenizer),
        tokenizer.special_tokens_map,
        tokenizer.chat_template,
    ]
    digest = hashlib.sha256(json.dumps([described, settings, transformers.__version__], default=str).encode())
    # The code is the format's version: a corrected reader must never meet its old results.
    for file in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:32]


def _write(folder: Path, found: Found, tokenizer: PreTrainedTokenizerBase, config: DataConfig) -> None:
    folder.mkdir(exist_ok=True)
    shapes, unused, end_tokens, problems, largest = Counter[str](), set[str](), set[int](), list[str](), 0
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in ARRAYS}
        bar = stack.enter_context(
            tqdm(desc="tokenizing", unit=" records", delay=2, leave=False, disable=None)
        )
        for done in tokenize(found.parts, tokenizer, config):
            for name, data in done.arrays.items():
                files[name].write(data)
            shapes += done.shapes
            unused |= done.unused_columns
            end_tokens |= done.end_tokens
            problems += done.problems
            largest = int(np.frombuffer(done.arrays["tokens"], ARRAYS["tokens"]).max(initial=largest))
            bar.update(done.rows)
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())
        sizes = {name: file.tell() for name, file in files.items()}
    summary = {
        "shapes": shapes,
        "unused_columns": sorted(unused),
        "end_tokens": sorted(end_tokens),
        "problems": problems,
        "largest_token": largest,
        "bytes": sizes,
    }
    (folder / "summary.json").write_text(json.dumps(summary), encoding="utf-8")


def _mapped(file: Path, dtype: np.dtype[Any], size: int) -> NDArray[Any]:
    if file.stat().st_size != size:
        raise ValueError(f"{file} was cut short")
    return np.memmap(file, dtype, mode="r") if size else np.empty(0, dtype)
