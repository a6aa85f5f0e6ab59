"""One record at a time, for data that is not in a file."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from hp_data.config import DataConfig
from hp_data.encoding.encoder import Encoder
from hp_data.parsing.shapes import Shapes
from hp_data.schema.records import Origin
from hp_data.schema.samples import Sample


class RecordEncoder:
    """From a record of any shape to its samples, as `load_dataset` makes them. Raises RecordError."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: DataConfig) -> None:
        self._shapes, self._encode = Shapes(config), Encoder(tokenizer, config)

    def __call__(self, record: Mapping[str, Any]) -> list[Sample]:
        return self._encode(self._shapes.record(dict(record), Origin("."))).samples
