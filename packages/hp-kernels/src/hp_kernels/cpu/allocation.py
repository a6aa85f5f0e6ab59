"""Memory for a kernel's result that can be used again once it is freed."""

import math
from collections.abc import Sequence
from itertools import cycle

from torch import Tensor

# glibc fits an aligned block only into a hole some bytes larger. So a result that dies between two kept ones
# would leave a hole that no later layer's can fill, were not each a little smaller than those before it.
_SPARE_BYTES = cycle(range(1 << 15, 0, -128))
_FEW = 1 << 16


def fresh(like: Tensor, shape: Sequence[int]) -> Tensor:
    if (count := math.prod(shape)) < _FEW:
        return like.new_empty(shape)
    return like.new_empty(count + next(_SPARE_BYTES) // like.element_size()).resize_(shape)
