"""Writes metrics to an Apache Iceberg table, in which many runs can be queried together."""

import re
import time
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from typing import Any

from hp_monitor.sinks import Metrics

_VERSION = {"hp.format_version": "1"}
_SECONDS_PER_COMMIT, _TRIES = 120, 5
_BATCH = "hp.batch"  # the snapshot property that names the rows that a commit added


class IcebergTable:
    """A sink that appends to the table iceberg://CATALOG/NAMESPACE.TABLE, which it makes if needed.

    The run's rows from `first_step` on are deleted, and earlier steps that it lacks come from `history`. It
    needs the extra `iceberg`.
    """

    def __init__(
        self,
        address: str,
        *,
        run_id: str,
        run_name: str = "",
        first_step: int = 0,
        history: Mapping[int, Metrics] | None = None,
    ) -> None:
        import pyarrow as pa
        from pyiceberg.catalog import load_catalog

        if not (match := re.fullmatch(r"iceberg://([^/?]+)/(([^/?]+)\.[^/?]+)", address)) or "'" in run_id:
            raise ValueError(
                f"{address} is not iceberg://CATALOG/NAMESPACE.TABLE, or the run's id holds a quote"
            )
        columns = {"run_id": pa.string(), "run_name": pa.string(), "step": pa.int64(), "name": pa.string()}
        self._schema = pa.schema(columns | {"value": pa.float64(), "written": pa.timestamp("us", "UTC")})
        catalog = load_catalog(match[1])
        catalog.create_namespace_if_not_exists(match[3])
        self._table = catalog.create_table_if_not_exists(match[2], self._schema, properties=_VERSION)
        if not _VERSION.items() <= self._table.properties.items():
            raise ValueError(f"{address} is not a table of hp's metrics in format version 1")
        self._run, self._rows, self._since = (run_id, run_name), list[tuple[Any, ...]](), time.monotonic()
        self._batches: dict[str, list[tuple[Any, ...]]] = {}  # not known to be in the table, by id
        self._pending: Future[None] | None = None
        own = f"run_id = '{run_id}'"
        known = set(self._table.scan(own, ("step",)).to_arrow()["step"].unique().to_pylist())
        if max(known, default=-1) >= first_step:
            self._commit(lambda: self._table.delete(f"{own} and step >= {first_step}"))
        for step, metrics in (history or {}).items():
            if step < first_step and step not in known:
                self._add(step, metrics)

    def write(self, step: int, metrics: Metrics) -> None:
        """Add a step's rows. They are committed on a thread, whose failure a later call raises."""
        self._add(step, metrics)
        if self._pending and self._pending.done():
            pending, self._pending = self._pending, None
            pending.result()
        if not self._pending and time.monotonic() - self._since > _SECONDS_PER_COMMIT:
            self._end_batch()
            thread = ThreadPoolExecutor(1)
            self._pending = thread.submit(self._append_batches)
            thread.shutdown(wait=False)

    def close(self) -> None:
        """Commit the rows so far. If that fails, they wait for the next commit."""
        pending, self._pending = self._pending, None
        if pending:
            pending.exception()  # What it has left is tried again here.
        self._end_batch()
        self._append_batches()

    def _end_batch(self) -> None:
        self._since = time.monotonic()
        if self._rows:
            self._batches[uuid.uuid4().hex], self._rows = self._rows, []

    def _append_batches(self) -> None:
        for batch in list(self._batches):
            self._commit(partial(self._append, batch))
            del self._batches[batch]

    def _append(self, batch: str) -> None:
        import pyarrow as pa

        # A commit whose answer was lost may have landed.
        if not any(one.summary and one.summary[_BATCH] == batch for one in self._table.snapshots()):
            rows = pa.table(list(map(list, zip(*self._batches[batch], strict=True))), schema=self._schema)
            self._table.append(rows, snapshot_properties={_BATCH: batch})

    def _add(self, step: int, metrics: Metrics) -> None:
        now = datetime.now(UTC)
        self._rows += [(*self._run, step, name, float(value), now) for name, value in metrics.items()]

    def _commit(self, change: Callable[[], None]) -> None:
        from pyiceberg.exceptions import CommitFailedException

        for left in reversed(range(_TRIES)):
            try:
                self._table.refresh()
                return change()
            except CommitFailedException:  # another run has committed in between
                if not left:
                    raise
