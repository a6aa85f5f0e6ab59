"""The reference's log-probabilities on disk, by the content of the model and of each sample."""

import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hp_base import TrainingError, cache_root, digest, private_cache
from hp_data import Sample
from hp_trainer.trainer.checks import digest_of

_COMPUTED_BY = ("hp-kernels", "hp-losses", "hp-models", "hp-trainer", "torch", "transformers")
_SECONDS_FOR_A_LOCK = 600


class LogprobCache:
    """One SQLite file for each `model`, which describes all that decides its values. Runs may share it."""

    def __init__(self, model: Mapping[str, Any]) -> None:
        self._file = (
            cache_root() / "reference" / f"{digest([model, list(map(version, _COMPUTED_BY))])}.sqlite"
        )
        with self._opened() as database:
            try:
                sound = database.execute("PRAGMA quick_check").fetchone() == ("ok",)
            except sqlite3.OperationalError:
                raise
            except sqlite3.DatabaseError:
                sound = False
        if not sound:
            self._file.unlink()
        with self._opened() as database:
            database.execute("CREATE TABLE IF NOT EXISTS logprobs (sample BLOB PRIMARY KEY, crc, data)")

    def read(self, samples: Sequence[Sample]) -> list[NDArray[np.float32] | None]:
        """Return each sample's values, or None where they are missing or damaged."""
        with self._opened() as database:
            query = "SELECT crc, data FROM logprobs WHERE sample = ?"
            rows = [database.execute(query, [_key(sample)]).fetchone() for sample in samples]
        return [
            np.frombuffer(row[1], "<f4").copy() if row and zlib.crc32(row[1]) == row[0] else None
            for row in rows
        ]

    def write(self, samples: Sequence[Sample], values: Sequence[NDArray[np.float32]]) -> None:
        """Store the values of all these samples, or after a kill of none."""
        data = (own.astype("<f4").tobytes() for own in values)
        rows = [(_key(sample), zlib.crc32(own), own) for sample, own in zip(samples, data, strict=True)]
        with self._opened() as database:
            database.executemany("INSERT OR REPLACE INTO logprobs VALUES (?, ?, ?)", rows)

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            private_cache(self._file.parent.name)
            with closing(sqlite3.connect(self._file, _SECONDS_FOR_A_LOCK)) as database, database:
                yield database
        except (OSError, sqlite3.Error) as error:
            raise TrainingError(
                f"the reference's cache {self._file} cannot be used ({error}).\n"
                "Remove it, or set HP_CACHE to a folder with room."
            ) from None


def _key(sample: Sample) -> bytes:
    return digest_of([replace(sample, source=0)])[:16]
