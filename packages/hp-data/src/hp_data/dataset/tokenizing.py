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
from hp_data.parsing.reading import source_rows
from hp_data.parsing.records import parser_for
from hp_data.schema.records import Origin
from hp_data.schema.samples import Sample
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
class Tokenized:
    """One chunk's bytes for each file in ARRAYS, and its statistics."""

    arrays: dict[str, bytearray] = field(default_factory=lambda: {name: bytearray() for name in ARRAYS})
    shapes: Counter[str] = field(default_factory=Counter)
    unused_columns: set[str] = field(default_factory=set)
    absent_columns: Counter[str] = field(default_factory=Counter)
    end_tokens: set[int] = field(default_factory=set)
    prompt_settings: PromptSettings = field(default_factory=PromptSettings)
    problems: list[str] = field(default_factory=list)  # one for each broken record
    media: Counter[tuple[str, int]] = field(default_factory=Counter)  # by kind and slots
    off_prompt: str = ""  # how the first answer that does not follow its served prompt differs from it
    warnings: list[tuple[str, int]] = field(default_factory=list)  # each with its row's index in the chunk
    remarks: dict[str, int] = field(default_factory=dict)  # about whole files, each with such an index
    rows: int = 0


def hash_of(samples: list[Sample]) -> int:
    """Return a hash of a record's samples. Resuming compares these, so it must never change."""
    digest = hashlib.blake2b(digest_size=8)
    for sample in samples:
        digest.update(
            len(sample).to_bytes(4, "little") + sample.input_ids.tobytes() + sample.weights.tobytes()
        )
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
        self._config, self._skip, self.media = config, config.on_error == "skip", config.media
        # `Corpus` refuses the long records instead, once it knows the length that fits them all.
        deferred = config.too_long == "error" and not self._skip
        self.parser = parser_for(config)
        self._encode = encoder_for(tokenizer, replace(config, too_long="drop") if deferred else config)

    def __call__(self, chunk: Chunk) -> Tokenized:
        part, part_origin, rows = chunk
        done, entries = Tokenized(rows=len(rows)), []
        for index, row in enumerate(rows):
            origin = replace(part_origin, line=row.line, row=row.number)
            digests = Digests([], [], 0, 0)
            try:
                record = self.parser.parse(row.value, origin, row.noted)
                encoded = self._encode(record)
                if self._skip and Flag.LOST_TARGETS in encoded.flags and self._config.refuses_long_records:
                    raise RecordError(too_long(encoded.length, self._config))
                done.shapes[record.shape] += 1
                if encoded.samples:
                    attached = [attachment.digest for attachment in encoded.samples[-1].media]
                    digests = digests_of(record, self._config, attached)
                    done.prompt_settings.count(record, self._config.system)
                done.unused_columns.update(record.unused_columns)
                if Flag.NAME_UNSEEN in encoded.flags:
                    done.unused_columns.add("messages.name")
                done.absent_columns.update(record.absent_columns)
                done.warnings += [(warning, index) for warning in record.warnings]
            except RecordError as error:
                if not self._skip:
                    raise bad_record(origin, str(error)) from None
                encoded = Encoded([], Flag.BROKEN)
                done.problems.append(str(error))
            if row.warning:
                done.warnings.append((row.warning, index))
            if row.remark:
                done.remarks.setdefault(row.remark, index)
            done.end_tokens |= encoded.end_tokens
            done.off_prompt = done.off_prompt or encoded.off_prompt
            tokens, supervised, weight = 0, 0, 0.0
            for sample in encoded.samples:
                done.arrays["lengths"] += len(sample).to_bytes(4, "little")
                done.arrays["tokens"] += sample.input_ids.tobytes()
                done.arrays["weights"] += sample.weights.tobytes()
                if self.media:
                    listed = json.dumps([astuple(attachment) for attachment in sample.media]).encode()
                    done.arrays["media"] += listed
                    done.arrays["media_sizes"] += len(listed).to_bytes(8, "little")
                    done.media.update((attachment.kind, attachment.slots) for attachment in sample.media)
                tokens += len(sample)
                supervised += int(np.count_nonzero(sample.weights))
                weight += float(sample.weights.sum(dtype=np.float64))
            sizes = (len(encoded.samples), encoded.length, tokens, supervised, weight)
            hashes = (hash_of(encoded.samples), len(digests.prompts), digests.content, digests.copy)
            entries.append((part, row.line, row.number, int(encoded.flags), *sizes, *hashes))
            done.arrays["prompts"] += np.array(digests.prompts, PROMPT).tobytes()
            done.arrays["uses"] += bytes(digests.uses)
        done.arrays["records"] += np.array(entries, RECORD).tobytes()
        for path in self.media.files_seen() if self.media else ():
            done.arrays["media_files"] += json.dumps([path, stamp_of(path)]).encode() + b"\n"
        return done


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
    ahead = list(islice(chunks, _CHUNKS_WORTH_A_POOL))
    # Only forking spares the workers the imports, and the user's script a __main__ guard.
    workers = min(len(os.sched_getaffinity(0)), _MAX_WORKERS) if sys.platform == "linux" else 1
    if len(ahead) < _CHUNKS_WORTH_A_POOL or workers == 1 or multiprocessing.current_process().daemon:
        yield from map(worker, chain(ahead, chunks))
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _init_process, (worker,)) as pool:
        running: deque[Future[Tokenized]] = deque()
        for chunk in chain(ahead, chunks):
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
