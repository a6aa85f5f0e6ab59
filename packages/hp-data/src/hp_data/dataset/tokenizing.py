"""Tokenizes a source's rows in chunks, on every core, and keeps their order."""

import gc
import hashlib
import json
import multiprocessing
import os
import signal
import sys
import threading
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import astuple, dataclass, field, replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from hp_data.config import DataConfig
from hp_data.dataset.prompts import PROMPT, Digests, digests_of
from hp_data.encoding.encoder import Encoded, Flag
from hp_data.encoding.post_training import encoder_for
from hp_data.encoding.prompt_settings import PromptSettings
from hp_data.errors import DataError, RecordError, bad_record
from hp_data.parsing.reading import parser_for, source_rows
from hp_data.schema import Origin, Sample
from hp_data.sources.locate import LocatedSource
from hp_data.sources.rows import Row

_ROWS_PER_CHUNK = 256
_ROWS_WITH_MEDIA = 16
_CHARACTERS_PER_CHUNK = 1 << 19
_CHUNKS_WORTH_A_POOL = 8
_MAX_WORKERS = 32

# There is one entry for each record read, whether it was kept or not.
RECORD = np.dtype(
    [
        ("part", "<i4"),
        ("line", "<i8"),
        ("row", "<i8"),
        ("flags", "<u2"),
        ("samples", "<i4"),
        ("length", "<i4"),
        ("tokens", "<i8"),
        ("supervised", "<i8"),
        ("weight", "<f8"),
        ("hash", "<u8"),
        ("prompts", "<i4"),
        ("content", "<u8"),
        ("copy", "<u8"),
    ]
)
ARRAYS = {
    "records": RECORD,
    "lengths": np.dtype("<i4"),
    "prompts": PROMPT,  # those of the records that gave samples
    "uses": np.dtype("u1"),  # one for each prompt
    "tokens": np.dtype("<i4"),
    "weights": np.dtype("<f4"),
    # These three are empty without a media reader.
    "media": np.dtype("u1"),  # each sample's attachments, as JSON
    "media_sizes": np.dtype("<i8"),
    "media_files": np.dtype("u1"),  # a line of JSON for each: its path and its stamp
}

Chunk = tuple[int, Origin, list[Row]]  # a part's index and origin, and its rows


@dataclass
class Statistics:
    """The totals of some rows: one chunk, or a whole source. An index counts from the first of them."""

    rows: int = 0
    shapes: Counter[str] = field(default_factory=Counter)
    unused_columns: set[str] = field(default_factory=set)
    absent_columns: Counter[str] = field(default_factory=Counter)
    end_tokens: set[int] = field(default_factory=set)
    learned_tokens: set[int] = field(default_factory=set)  # the added tokens among the targets
    largest_token: int = 0
    prompt_settings: PromptSettings = field(default_factory=PromptSettings)
    problems: list[str] = field(default_factory=list)  # one for each broken record
    media: Counter[tuple[str, int]] = field(default_factory=Counter)  # by kind and slots
    off_prompt: str = ""  # how the first answer that does not follow its served prompt differs from it
    warnings: dict[str, list[int]] = field(default_factory=dict)  # each one's count, and its first index
    remarks: dict[str, int] = field(default_factory=dict)  # about whole files, each with its first index

    def add(self, later: "Statistics") -> None:
        """Add the totals of the rows that follow these."""
        self.shapes += later.shapes
        self.unused_columns |= later.unused_columns
        self.absent_columns += later.absent_columns
        self.end_tokens |= later.end_tokens
        self.learned_tokens |= later.learned_tokens
        self.largest_token = max(self.largest_token, later.largest_token)
        self.prompt_settings.add(later.prompt_settings)
        self.problems += later.problems
        self.media += later.media
        self.off_prompt = self.off_prompt or later.off_prompt
        for warning, (count, first) in later.warnings.items():
            self.warnings.setdefault(warning, [0, self.rows + first])[0] += count
        self.remarks = {remark: self.rows + first for remark, first in later.remarks.items()} | self.remarks
        self.rows += later.rows


Tokenized = tuple[dict[str, bytearray], Statistics]  # a chunk's bytes for each file in ARRAYS, and its totals


def hash_of(samples: list[Sample]) -> int:
    """Return a hash of a record's samples. Resuming compares these, so it must never change."""
    digest = hashlib.blake2b(digest_size=8)
    for sample in samples:
        digest.update(len(sample).to_bytes(4, "little"))
        digest.update(sample.input_ids.tobytes() + sample.weights.tobytes())
        for attachment in sample.media:
            digest.update(attachment.digest.encode())
        if sample.label is not None:
            digest.update(bytes([sample.label]))
    return int.from_bytes(digest.digest())


def stamp_of(path: str) -> list[int]:
    """Return a value that changes when the file is written, made or removed."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return []
    return [status.st_size, status.st_mtime_ns]


def too_long(length: int, config: DataConfig) -> str:
    """Return the first line of the error for a record over the limit."""
    limit = "the model's context of " if config.limit_is_context else "data.max_seq_len="
    return f"the record has {length} tokens, over {limit}{config.max_seq_len}."


class _Worker:
    """Tokenizes one chunk of rows for each call."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: DataConfig) -> None:
        self._config, self._skip, self._parser = config, config.on_error == "skip", parser_for(config)
        self._added_tokens = list(tokenizer.added_tokens_decoder)
        # `Corpus` refuses the long records instead, once it knows the length that fits them all.
        deferred = config.too_long == "error" and not self._skip
        self._encoder = encoder_for(tokenizer, replace(config, too_long="drop") if deferred else config)

    def __call__(self, chunk: Chunk) -> Tokenized:
        (part, part_origin, rows), media = chunk, self._config.media
        arrays, totals, entries = {name: bytearray() for name in ARRAYS}, Statistics(len(rows)), []
        for index, row in enumerate(rows):
            encoded, digests, warnings = self._encode(row, row.place_in(part_origin), totals)
            for warning in filter(None, (*warnings, row.warning)):
                totals.warnings.setdefault(warning, [0, index])[0] += 1
            if row.remark:
                totals.remarks.setdefault(row.remark, index)
            samples = encoded.samples
            for sample in samples:
                arrays["lengths"] += len(sample).to_bytes(4, "little")
                arrays["tokens"] += sample.input_ids.tobytes()
                arrays["weights"] += sample.weights.tobytes()
                if media:
                    listed = json.dumps([astuple(attachment) for attachment in sample.media]).encode()
                    arrays["media"] += listed
                    arrays["media_sizes"] += len(listed).to_bytes(8, "little")
                    totals.media.update((attachment.kind, attachment.slots) for attachment in sample.media)
            supervised = sum(int(np.count_nonzero(sample.weights)) for sample in samples)
            weight = sum(float(sample.weights.sum(dtype=np.float64)) for sample in samples)
            sizes = (len(samples), encoded.length, sum(map(len, samples)), supervised, weight)
            hashes = (hash_of(samples), len(digests.prompts), digests.content, digests.copy)
            entries.append((part, row.line, row.number, int(encoded.flags), *sizes, *hashes))
            arrays["prompts"] += np.array(digests.prompts, PROMPT).tobytes()
            arrays["uses"] += bytes(digests.uses)
        arrays["records"] += np.array(entries, RECORD).tobytes()
        for path in media.files_seen() if media else ():
            arrays["media_files"] += json.dumps([path, stamp_of(path)]).encode() + b"\n"
        tokens, weights = (np.frombuffer(arrays[name], ARRAYS[name]) for name in ("tokens", "weights"))
        totals.largest_token = int(tokens.max(initial=0))
        totals.learned_tokens.update(tokens[(weights > 0) & np.isin(tokens, self._added_tokens)].tolist())
        return arrays, totals

    def _encode(self, row: Row, at: Origin, totals: Statistics) -> tuple[Encoded, Digests, tuple[str, ...]]:
        """Return a row's samples, digests and warnings, and count it in `totals`."""
        digests = Digests([], [], 0, 0)
        try:
            record = self._parser.parse(row.value, at, row.noted)
            encoded = self._encoder(record)
            if self._skip and Flag.LOST_TARGETS in encoded.flags and self._config.refuses_long_records:
                raise RecordError(too_long(encoded.length, self._config))
        except RecordError as error:
            if not self._skip:
                raise bad_record(at, str(error)) from None
            totals.problems.append(str(error))
            return Encoded([], Flag.BROKEN), digests, ()
        if encoded.samples:
            digests = digests_of(record, self._config, [one.digest for one in encoded.samples[-1].media])
            totals.prompt_settings.count(record, self._config.system)
        totals.shapes[record.shape] += 1
        totals.unused_columns.update(record.unused_columns)
        if Flag.NAME_UNSEEN in encoded.flags:
            totals.unused_columns.add("messages.name")
        totals.absent_columns.update(record.absent_columns)
        totals.end_tokens |= encoded.end_tokens
        totals.off_prompt = totals.off_prompt or encoded.off_prompt
        return encoded, digests, record.warnings


def tokenize(
    found: LocatedSource, tokenizer: PreTrainedTokenizerBase, config: DataConfig
) -> Iterator[Tokenized]:
    """Yield the tokenized chunks of all parts, in order."""
    worker = _Worker(tokenizer, config)
    errors: list[DataError] = []
    yield from _in_order(worker, _chunks(found, config, errors))
    # This is raised last, since a bad row before it may be its cause.
    if errors:
        raise errors[0]


def _in_order(worker: _Worker, chunks: Iterator[Chunk]) -> Iterator[Tokenized]:
    """Map `worker` over the chunks, in a process pool if there are enough of them."""
    # The first chunk runs alone, so that a file of the wrong shape is refused at once.
    yield from map(worker, islice(chunks, 1))
    prefetched = list(islice(chunks, _CHUNKS_WORTH_A_POOL))
    # Only forking spares the workers the imports, and the user's script a __main__ guard.
    workers = min(len(os.sched_getaffinity(0)), _MAX_WORKERS) if sys.platform == "linux" else 1
    if len(prefetched) < _CHUNKS_WORTH_A_POOL or workers == 1 or multiprocessing.current_process().daemon:
        yield from map(worker, chain(prefetched, chunks))
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _init_process, (worker,)) as pool:
        running: deque[Future[Tokenized]] = deque()
        for chunk in chain(prefetched, chunks):
            running.append(pool.submit(_run_in_process, chunk))
            if len(running) > 2 * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _chunks(found: LocatedSource, config: DataConfig, errors: list[DataError]) -> Iterator[Chunk]:
    """Yield the rows in chunks. A file that cannot be read further ends them, and adds to `errors`."""
    max_rows = _ROWS_WITH_MEDIA if config.media else _ROWS_PER_CHUNK
    chunk: Chunk | None = None
    size = 0
    try:
        for index, origin, row in source_rows(found, config):
            if chunk and chunk[0] != index:
                yield chunk
            if not chunk or chunk[0] != index:
                chunk, size = (index, origin, []), 0
            chunk[2].append(row)
            size += row.size
            stops = config.on_error != "skip" and isinstance(row.value, RecordError)
            if stops or len(chunk[2]) == max_rows or size >= _CHARACTERS_PER_CHUNK:
                yield chunk
                chunk = None
    except DataError as error:
        errors.append(error)
    if chunk:
        yield chunk


_process_worker: list[_Worker] = []


def _init_process(worker: _Worker) -> None:
    """Prepare a forked process of the pool."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)  # a processor computes, and the parent's thread pool does not survive a fork
    _process_worker.append(worker)
    # An orphan would wait for work forever, and hold the cache's lock.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # The collector writes to every object that it visits, which would copy the parent's pages.
    gc.freeze()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _run_in_process(chunk: Chunk) -> Tokenized:
    return _process_worker[0](chunk)
