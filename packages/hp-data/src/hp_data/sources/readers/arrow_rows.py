"""Reads Parquet and Arrow, a batch at a time."""

from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from hp_data.errors import RecordError, as_data_error
from hp_data.sources.limits import MAX_RECORD_CHARACTERS, TOO_LARGE, check_unpacked_size
from hp_data.sources.readers.json_rows import parse_json
from hp_data.sources.rows import Row

_ROWS_AT_ONCE, _BYTES_AT_ONCE = 512, 1 << 22


def read_arrow(stream: IO[bytes], name: str, magic: bytes, *, old_rules: bool) -> Iterator[Row]:
    """Yield the rows of a Parquet or Arrow file, whose first bytes are `magic`."""
    errors = (pa.ArrowException, UnicodeDecodeError)
    with as_data_error(errors, f"{name}: the table is damaged or cut short", "Write or copy it again."):
        if magic.startswith(b"PAR1"):
            batches = _parquet(stream, name).iter_batches(_ROWS_AT_ONCE, use_threads=False)
        elif magic.startswith(b"ARROW1"):
            reader = pa.ipc.open_file(stream)
            batches = (reader.get_batch(index) for index in range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(stream)
        yield from rows_of(batches) if old_rules else bounded_rows(batches)


class RowGroup(NamedTuple):
    """One row group of an open Parquet file."""

    file: pq.ParquetFile
    number: int
    first: int  # the file's rows before it
    rows: int
    rows_in_file: int
    row_bytes: int  # unpacked, on average

    def batches(self, after: int) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Yield its part of what follows so many of the file's rows, each with the rows before it."""
        at, size = self.first, min(max(_BYTES_AT_ONCE // self.row_bytes, 1), _ROWS_AT_ONCE)
        if after < at + self.rows:
            for batch in self.file.iter_batches(size, [self.number], use_threads=False):
                if at + len(batch) > after:
                    yield max(at, after), batch.slice(max(after - at, 0))
                at += len(batch)


def row_groups(stream: IO[bytes], name: str, within: range) -> Iterator[RowGroup]:
    """Yield the row groups that begin within these bytes of a Parquet file."""
    parquet, first = _parquet(stream, name), 0
    for number in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(number)
        if rows := group.num_rows:
            column = group.column(0)
            if (column.dictionary_page_offset or column.data_page_offset) in within:
                yield RowGroup(
                    parquet,
                    number,
                    first,
                    rows,
                    parquet.metadata.num_rows,
                    max(group.total_byte_size // rows, 1),
                )
        first += rows


def _parquet(stream: IO[bytes], name: str) -> pq.ParquetFile:
    parquet = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    _check_sizes(parquet.metadata, name)
    return parquet


def _check_sizes(metadata: pq.FileMetaData, name: str) -> None:
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            check_unpacked_size(
                f"{name}: the column {column.path_in_schema}",
                column.total_compressed_size,
                column.total_uncompressed_size,
                "Split its largest cells into several records, or write smaller row groups.",
            )


def bounded_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[Row]:
    """Yield the batches' rows. One with too much text is an error, and is never made Python's strings."""
    numbers = count(1)
    for batch in batches:
        for piece in _pieces(batch):
            rows = rows_of([piece]) if piece is not None else [Row(0, 0, RecordError(TOO_LARGE))]
            yield from (row._replace(number=next(numbers)) for row in rows)


def _pieces(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch | None]:
    """Yield the batch in slices that are within a record's limit, and None for each row that is not."""
    if batch.nbytes <= MAX_RECORD_CHARACTERS or sum(map(_characters, batch.columns)) <= MAX_RECORD_CHARACTERS:
        yield batch
    elif len(batch) == 1:
        yield None
    else:
        yield from _pieces(batch.slice(0, len(batch) // 2))
        yield from _pieces(batch.slice(len(batch) // 2))


def _characters(cells: pa.Array) -> int:
    """Return the length of all text in the cells. Media's bytes have a limit of their own."""
    import pyarrow.compute as pc

    if pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type):
        return int(pc.sum(pc.utf8_length(cells)).as_py() or 0)
    if pa.types.is_struct(cells.type):
        return sum(map(_characters, cells.flatten()))
    return _characters(cells.flatten()) if isinstance(cells.type, pa.ListType | pa.LargeListType) else 0


def rows_of(batches: Iterable[pa.RecordBatch]) -> Iterator[Row]:
    """Yield the rows of record batches, as dicts of Python values."""
    number = 0
    for batch in batches:
        size = batch.nbytes // max(len(batch), 1)
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            columns = map(_values, batch.slice(start, _ROWS_AT_ONCE).columns)
            for cells in zip(*columns, strict=True):
                number += 1
                yield Row(0, number, _named(batch.schema.names, cells), size)


def _named(names: list[str], cells: tuple[Any, ...]) -> dict[str, Any] | RecordError:
    if len(set(names)) < len(names):
        return RecordError(f"two columns have one name: {', '.join(names)}.\nRename one.")
    return dict(zip(names, cells, strict=True))


def _values(column: pa.Array) -> list[Any]:
    """Return a column's cells. One that cannot be read becomes its error, raised only if it is used."""
    try:
        values: list[Any] = column.to_pylist(maps_as_pydicts="lossy")
    except (ValueError, OverflowError, TypeError) as error:
        if len(column) > 1:
            return [_values(column.slice(index, 1))[0] for index in range(len(column))]
        return [RecordError(f"a cell of type {column.type} cannot be read ({error}).\nStore it as text.")]
    plain = _plain(column.type)
    for index, value in enumerate(values):
        try:
            values[index] = plain(value)
        except RecordError as error:
            values[index] = error
    return values


def _plain(kind: pa.DataType) -> Callable[[Any], Any]:
    """Return a function that turns a value of this Arrow type back into the one that was written."""
    if isinstance(kind, pa.JsonType):
        return lambda value: value and parse_json(value, "a JSON cell")
    if pa.types.is_struct(kind):
        # Arrow gives a struct every key that any row has; the added ones would show in tool calls.
        fields = {field.name: _plain(field.type) for field in kind}
        return lambda value: value and {k: fields[k](v) for k, v in value.items() if v is not None}
    if pa.types.is_map(kind):
        item = _plain(kind.item_type)
        return lambda value: value and {k: item(v) for k, v in value.items()}
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        item = _plain(kind.value_type)
        return lambda value: value and list(map(item, value))
    return lambda value: None if value != value else value
