"""A tokenized training sample."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hp_data.schema.media import Attachment


@dataclass(frozen=True)
class Sample:
    """One document. `weights[i]` is the weight of predicting `input_ids[i]`; the first is always 0."""

    input_ids: NDArray[np.int32]
    weights: NDArray[np.float32]
    record: int = 0
    source: int = 0
    media: tuple[Attachment, ...] = ()  # in the order of their tokens

    def __len__(self) -> int:
        return len(self.input_ids)

    def head(self, length: int) -> "Sample":
        return Sample(self.input_ids[:length], self.weights[:length], self.record, self.source, self.media)
