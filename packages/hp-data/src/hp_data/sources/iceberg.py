"""Reads Apache Iceberg tables: `iceberg://CATALOG/NAMESPACE.TABLE?filter=EXPRESSION&snapshot=ID`."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.catalog import load_catalog
from pyiceberg.expressions import AlwaysTrue
from pyiceberg.expressions.visitors import bind
from pyiceberg.io import InputStream
from pyiceberg.io.pyarrow import ArrowScan, expression_to_pyarrow
from pyiceberg.manifest import FileFormat
from pyiceberg.table import DataScan, FileScanTask

from hp_base import first_line
from hp_data.errors import DataError
from hp_data.schema import Origin
from hp_data.sources.readers.arrow_rows import rows_of
from hp_data.sources.rows import ReadOptions, Row

_INDEX = "\ufdd3index"  # Unicode reserves that character, so no column has it.
_ADDRESS = re.compile(r"iceberg://([^/?]+)/([^/?]+\.[^/?]+)(?:\?((?:filter|snapshot)=.*))?", re.S)


class IcebergSnapshot:
    """A table at the snapshot in its address, or else at the current one, read as a part of a source."""

    def __init__(self, address: str) -> None:
        match = _ADDRESS.fullmatch(address)
        if not match:
            raise DataError(
                f"{address} is not a table's address.\n"
                "Write iceberg://CATALOG/NAMESPACE.TABLE, then optionally ?filter=EXPRESSION&snapshot=ID."
            )
        pairs = re.split(r"&(?=(?:filter|snapshot)=)", match[3]) if match[3] else []
        options = {key: unquote(value) for key, _, value in (pair.partition("=") for pair in pairs)}
        self.name = f"iceberg://{match[1]}/{match[2]}"
        self.origin = Origin(self.name)
        self._filter = options.get("filter", "true")
        with self._explained(
            f"Define the catalog in .pyiceberg.yaml or PYICEBERG_CATALOG__{match[1].upper()}__URI"
        ):
            catalog = load_catalog(match[1])
        with self._explained("Check the namespace and the table's name"):
            self._table = catalog.load_table(match[2])
        wanted = options.get("snapshot")
        if wanted is None:
            snapshot = self._table.current_snapshot()
        else:
            snapshot = self._table.snapshot_by_id(int(wanted)) if wanted.isdecimal() else None
        if snapshot is None:
            missing = "no rows yet" if wanted is None else f"no snapshot {wanted}; it may have expired"
            raise DataError(f"{self.name} has {missing}.\nName a table and snapshot that hold data.")
        self._snapshot = snapshot
        self.pinned = (
            address if wanted else f"{address}{'&' if pairs else '?'}snapshot={snapshot.snapshot_id}"
        )

    def identity(self) -> str:
        return json.dumps([str(self._table.metadata.table_uuid), self._snapshot.snapshot_id, self._filter])

    @property
    def size(self) -> int:
        return sum(self.data_files().values())

    @cached_property
    def filtered(self) -> tuple[str, ...]:
        """The columns that the filter names."""
        words = set(re.findall(r"\w+", self._filter))
        return tuple(name for name in self._scan.projection().column_names if name in words)

    def rows(self, options: ReadOptions) -> Iterator[Row]:
        with self._reading():
            yield from self._rows(self._tasks.values())

    def data_files(self) -> dict[str, int]:
        """Return the size of each file that may hold wanted rows, by its path, the oldest first."""
        with self._reading():
            return {path: task.file.file_size_in_bytes for path, task in self._tasks.items()}

    def is_plain(self, path: str) -> bool:
        """Return whether a data file is Parquet without deleted rows, which can be read in pieces."""
        with self._reading():
            task = self._tasks[path]
        return task.file.file_format == FileFormat.PARQUET and not task.delete_files

    def open(self, path: str) -> InputStream:
        return self._table.io.new_input(path).open()

    def file_rows(self, path: str) -> Iterator[Row]:
        return self._rows([self._tasks[path]])

    def as_scanned(self, path: str, stored: pa.RecordBatch) -> tuple[pa.RecordBatch, list[int]]:
        """Return some rows of a plain data file as the table shows them, and which ones pass the filter.

        pyiceberg maps columns only for a whole file, so it gets one that holds just these rows.
        """
        pq.write_table(pa.table(stored), piece := pa.BufferOutputStream(), compression="none")
        io: Any = _OneFile(piece.getvalue())
        reader = ArrowScan(self._table.metadata, io, self._scan.projection(), AlwaysTrue())
        table = reader.to_table([self._tasks[path]]).append_column(_INDEX, pa.array(range(len(stored))))
        table = table.filter(self._passes).combine_chunks()
        batches = table.drop_columns(_INDEX).to_batches()
        return batches[0] if batches else stored.slice(0, 0), table[_INDEX].to_pylist()

    @cached_property
    def _passes(self) -> Any:
        schema = self._scan.projection()
        return expression_to_pyarrow(bind(schema, self._scan.row_filter, case_sensitive=True), schema)

    @cached_property
    def _scan(self) -> DataScan:
        return self._table.scan(row_filter=self._filter, snapshot_id=self._snapshot.snapshot_id)

    @cached_property
    def _tasks(self) -> dict[str, FileScanTask]:
        age = self._ages()
        tasks = sorted(self._scan.plan_files(), key=lambda task: age[task.file.file_path])
        return {task.file.file_path: task for task in tasks}

    def _rows(self, tasks: Iterable[FileScanTask]) -> Iterator[Row]:
        scan = self._scan
        reader = ArrowScan(self._table.metadata, self._table.io, scan.projection(), scan.row_filter)
        for row in rows_of(batch for task in tasks for batch in _batches(reader, task)):
            yield row._replace(noted=self.filtered)

    def _reading(self) -> AbstractContextManager[None]:
        return self._explained(
            f"Check the filter ({self._filter}), and that the table's files can be reached. A column in the "
            "filter must have the same name now as in the snapshot"
        )

    def _ages(self) -> dict[str, tuple[int, int, int]]:
        """Return a sort key for each data file: the oldest commit first, then the order of writing."""
        # Format 1 has no sequence numbers; a commit that has expired is older than those that remain.
        commits = sorted(self._table.snapshots(), key=lambda snapshot: snapshot.timestamp_ms)
        ranks: dict[int | None, int] = {commit.snapshot_id: rank for rank, commit in enumerate(commits)}
        io = self._table.io
        entries = (
            e for manifest in self._snapshot.manifests(io)[::-1] for e in manifest.fetch_manifest_entry(io)
        )
        return {
            entry.data_file.file_path: (entry.sequence_number or 0, ranks.get(entry.snapshot_id, -1), index)
            for index, entry in enumerate(entries)
        }

    @contextmanager
    def _explained(self, fix: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each catalog and file system has its own
            if "equality delete" in str(error).lower():
                fix = "Compact the table, as Spark's rewrite_data_files does, and read the new snapshot"
            raise DataError(f"{self.name}: {first_line(error)}\n{fix}.") from None


class _OneFile:
    """It stands for pyiceberg's FileIO and InputFile, and gives these bytes for any path."""

    def __init__(self, content: pa.Buffer) -> None:
        self._content = content

    def new_input(self, location: str) -> "_OneFile":
        return self

    def open(self) -> pa.BufferReader:
        return pa.BufferReader(self._content)


def _batches(reader: ArrowScan, task: FileScanTask) -> Iterator[pa.RecordBatch]:
    """Yield one file's batches. pyiceberg's public call holds the whole file, so it is the fallback."""
    streaming = getattr(reader, "_record_batches_from_scan_tasks_and_deletes", None)
    if streaming is None or task.delete_files:
        yield from reader.to_record_batches([task])
    else:
        yield from streaming([task], {})
