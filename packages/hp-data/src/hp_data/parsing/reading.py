"""Reads a source's records without tokenizing them."""

from collections.abc import Iterator
from dataclasses import replace

from hp_data.config import DataConfig
from hp_data.errors import RecordError, bad_record
from hp_data.parsing.shapes import RecordParser
from hp_data.schema.records import Record
from hp_data.sources.locate import locate


def read_records(address: str, config: DataConfig | None = None) -> Iterator[Record]:
    """Yield a source's records in order. A bad one raises DataError, unless `on_error` is `skip`."""
    config = config or DataConfig()
    parser = RecordParser(config)
    with locate(address, evaluation=True) as found:
        for part in found.parts:
            for row in part.rows(parser.known_columns):
                origin = replace(part.origin, line=row.line, row=row.number)
                try:
                    yield parser.parse(row.value, origin)
                except RecordError as error:
                    if config.on_error != "skip":
                        raise bad_record(origin, str(error)) from None
