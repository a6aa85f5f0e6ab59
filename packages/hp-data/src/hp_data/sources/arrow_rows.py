"""Parquet and Arrow, a batch at a time."""

from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from hp_data.errors import DataError
from hp_data.sources.rows import Row

_ROWS_AT_ONCE = 512


def read_arrow(stream: IO[bytes], name: str, magic: bytes) -> Iterator[Row]:
    try:
        if magic.startswith(b"PAR1"):
            parquet = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            batches = parquet.iter_batches(_ROWS_AT_ONCE, use_threads=False)
        elif magic.startswith(b"ARROW1"):
            reader = pa.ipc.open_file(stream)
            batches = (reader.get_batch(index) for index in range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(stream)
        yield from rows_of(batches)
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise DataError(
            f"{name}: the table is damaged or cut short ({error}).\nWrite or copy it again."
        ) from None


def rows_of(batches: Iterable[pa.RecordBatch]) -> Iterator[Row]:
    number = 0
    for batch in batches:
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            for row in batch.slice(start, _ROWS_AT_ONCE).to_pylist(maps_as_pydicts="lossy"):
                number += 1
                yield Row(0, number, {column: _without_nulls(value) for column, value in row.items()})


def _without_nulls(value: Any) -> Any:
    """Arrow gives a struct every key that any row has; the added ones would show in tool calls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return None if value != value else value
