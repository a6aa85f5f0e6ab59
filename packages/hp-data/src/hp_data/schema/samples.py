"""A tokenized training sample."""

from dataclasses import dataclass, replace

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
    label: bool | None = None  # in preference data, whether the answer is the chosen or a good one

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def last_answer_start(self) -> int:
        """Where the last run of targets begins, or the end of a sample that has none."""
        targets = np.flatnonzero(self.weights)
        return int(targets[np.diff(targets, prepend=-1) > 1][-1]) if len(targets) else len(self)

    def head(self, length: int) -> "Sample":
        """Return the sample truncated to its first `length` tokens."""
        return replace(self, input_ids=self.input_ids[:length], weights=self.weights[:length])
