"""A tokenized training sample."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hp_data.schema.media import Attachment


@dataclass(frozen=True)
class Sample:
    """A tokenized document. `weights[i]` is the loss weight of predicting `input_ids[i]`.

    The tokens with a weight above 0 are its targets. The first weight is always 0.
    """

    input_ids: NDArray[np.int32]
    weights: NDArray[np.float32]
    record: int = 0
    source: int = 0
    media: tuple[Attachment, ...] = ()  # in the order of their tokens

    def __len__(self) -> int:
        return len(self.input_ids)

    def head(self, length: int) -> "Sample":
        """Return the sample truncated to its first `length` tokens."""
        return Sample(self.input_ids[:length], self.weights[:length], self.record, self.source, self.media)
