"""Writes metrics to an Apache Iceberg table, in which many runs can be queried together."""

import re
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

from hp_monitor.sinks import Metrics

_VERSION = {"hp.format_version": "1"}
_SECONDS_PER_COMMIT, _TRIES = 120, 5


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
        own = f"run_id = '{run_id}'"
        known = set(self._table.scan(own, ("step",)).to_arrow()["step"].unique().to_pylist())
        if max(known, default=-1) >= first_step:
            self._commit(lambda: self._table.delete(f"{own} and step >= {first_step}"))
        for step, metrics in (history or {}).items():
            if step < first_step and step not in known:
                self._add(step, metrics)

    def write(self, step: int, metrics: Metrics) -> None:
        self._add(step, metrics)
        if time.monotonic() - self._since > _SECONDS_PER_COMMIT:
            self.close()

    def close(self) -> None:
        """Commit the rows so far. If that fails, they wait for the next commit."""
        import pyarrow as pa

        self._since = time.monotonic()
        if self._rows:
            rows = pa.table(list(map(list, zip(*self._rows, strict=True))), schema=self._schema)
            self._commit(lambda: self._table.append(rows))
            self._rows = []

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
