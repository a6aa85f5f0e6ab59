"""Output tensors whose memory glibc can use again once they are freed."""

import math
from collections.abc import Sequence
from itertools import cycle

from torch import Tensor

# glibc fits an aligned block only into a hole some bytes larger. So an output that dies between two saved
# ones would leave a hole that no later layer's can fill, were not each a little smaller than the last.
_SPARE_BYTES = cycle(range(1 << 15, 0, -128))
_MIN_PADDED_ELEMENTS = 1 << 16


def new_output(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Return `like.new_empty(shape)`, with a few spare bytes after a large one."""
    if (count := math.prod(shape)) < _MIN_PADDED_ELEMENTS:
        return like.new_empty(shape)
    return like.new_empty(count + next(_SPARE_BYTES) // like.element_size()).resize_(shape)
